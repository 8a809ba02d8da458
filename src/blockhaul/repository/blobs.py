"""Blobs: what they are called, how they are referred to, sealed and opened.

Nothing is handed out before both its tag and its hash have been checked.
"""

from typing import Annotated, NewType

import msgspec
import zstandard
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.repository.config import MAX_BLOCK_SIZE
from blockhaul.repository.keyring import Bytes32, PackId
from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import DamageError

BlobId = NewType("BlobId", Bytes32)

RAW = b"\x00"
ZSTD = b"\x01"
_HEADER_SIZE = 1 + 12  # the codec and the nonce
BLOB_OVERHEAD = _HEADER_SIZE + 16
MAX_BLOB_SIZE = MAX_BLOCK_SIZE + BLOB_OVERHEAD
MAX_PACK_BLOBS = 1 << 16

Ordinal = Annotated[int, msgspec.Meta(ge=0, lt=MAX_PACK_BLOBS)]
BlobOffset = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
BlobLength = Annotated[int, msgspec.Meta(ge=BLOB_OVERHEAD, le=MAX_BLOB_SIZE)]


class Ref(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What a blob is, and where. The offset and length hold for the pack's generation 0."""

    id: BlobId
    pack: PackId
    ordinal: Ordinal
    offset: BlobOffset
    length: BlobLength

    @property
    def payload_size(self) -> int:
        return self.length - BLOB_OVERHEAD


def hash_blob(key: bytes, plain: Bytes) -> BlobId:
    return BlobId(blake3(plain, key=key).digest())


def blob_nonce(prefix: bytes, ordinal: int) -> bytes:
    return prefix + ordinal.to_bytes(4)


def seal_blob(
    cipher: AESGCM, nonce: bytes, blob_id: BlobId, codec: bytes, payload: Bytes, out: memoryview
) -> None:
    out[:_HEADER_SIZE] = codec + nonce
    cipher.encrypt_into(nonce, payload, blob_id + codec, out[_HEADER_SIZE:])


def decrypt_blob(cipher: AESGCM, blob_id: BlobId, sealed: memoryview, payload: memoryview) -> None:
    header = bytes(sealed[:_HEADER_SIZE])
    try:
        cipher.decrypt_into(header[1:], sealed[_HEADER_SIZE:], blob_id + header[:1], payload)
    except InvalidTag:
        raise DamageError("was altered or swapped") from None


class BlobOpener:
    """Decrypts and decompresses into the caller's buffer. Safe to call from many threads."""

    def __init__(self) -> None:
        self._idle: list[tuple[zstandard.ZstdDecompressor, bytearray]] = []

    def open(self, cipher: AESGCM, blob_id: BlobId, sealed: memoryview, out: memoryview) -> int:
        """Returns the plaintext's length. The caller checks the hash, which depends on the kind."""
        codec = bytes(sealed[:1])
        length = len(sealed) - BLOB_OVERHEAD
        if length > len(out):
            raise DamageError("is longer than its place")
        if codec == RAW:
            decrypt_blob(cipher, blob_id, sealed, out[:length])
            return length
        try:
            decompressor, scratch = self._idle.pop()
        except IndexError:
            decompressor, scratch = zstandard.ZstdDecompressor(), bytearray()
        if len(scratch) < length:
            scratch = bytearray(min(2 * length, len(out)))
        payload = memoryview(scratch)[:length]
        decrypt_blob(cipher, blob_id, sealed, payload)
        if codec != ZSTD:
            raise DamageError(f"has the unknown codec {codec[0]}")
        try:
            length = decompressor.stream_reader(payload).readinto(out)
        except zstandard.ZstdError:
            raise DamageError("does not decompress") from None
        self._idle.append((decompressor, scratch))
        return length

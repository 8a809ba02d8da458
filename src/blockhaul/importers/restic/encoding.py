"""restic's envelopes: encryption, compression and JSON. No output is larger than its limit."""

import hmac
from typing import Annotated, NamedTuple, TypeVar

import msgspec
import zstandard
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.poly1305 import Poly1305

from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import DamageError

_NONCE_SIZE = _TAG_SIZE = 16
OVERHEAD = _NONCE_SIZE + _TAG_SIZE
ID_SIZE = 32

HexId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Uint32 = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]
Natural = Annotated[int, msgspec.Meta(ge=0)]

_Record = TypeVar("_Record")


def damaged(what: str, cause: str) -> DamageError:
    return DamageError(f"restic's {what} {cause}; `restic check --read-data` shows what is lost")


class Key(NamedTuple):
    cipher: bytes
    mac_k: bytes
    mac_r: bytes

    def __repr__(self) -> str:
        return "Key(...)"

    def decrypt(self, sealed: bytes | memoryview, what: str) -> bytes:
        """AES-256-CTR under Poly1305-AES."""
        if len(sealed) < OVERHEAD:
            raise damaged(what, "is cut short")
        view = memoryview(sealed)
        nonce, body = bytes(view[:_NONCE_SIZE]), view[_NONCE_SIZE:-_TAG_SIZE]
        pad = Cipher(algorithms.AES(self.mac_k), modes.ECB()).encryptor().update(nonce)
        tag = Poly1305.generate_tag(self.mac_r + pad, body)
        if not hmac.compare_digest(tag, view[-_TAG_SIZE:]):
            raise damaged(what, "fails authentication")
        return Cipher(algorithms.AES(self.cipher), modes.CTR(nonce)).decryptor().update(body)


def decompress(data: bytes, limit: int, what: str) -> bytes:
    parts = []
    room = limit + 1
    try:
        # A stream, because the one-shot call believes the size in the frame's header.
        reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
        while room and (part := reader.read(min(room, 8 * MIB))):
            parts.append(part)
            room -= len(part)
    except zstandard.ZstdError as error:
        raise damaged(what, f"does not decompress ({error})") from None
    if not room:
        raise damaged(what, f"expands to more than {limit} bytes")
    return b"".join(parts)


def parse(data: bytes, kind: type[_Record], what: str) -> _Record:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise damaged(what, f"is malformed ({error})") from None

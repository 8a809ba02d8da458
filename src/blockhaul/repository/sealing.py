"""How objects other than blobs are encoded, and bound to their repository and their name."""

import os
from typing import TypeVar

import msgspec
from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import DamageError

Record = TypeVar("Record")

_SALT_SIZE = 16
SEAL_OVERHEAD = _SALT_SIZE + 16
_NONCE = bytes(12)  # every message has a key of its own

_MAGIC = b"blockhaul\n"
_CHECKSUM_SIZE = 32


def derive(purpose: str, material: bytes) -> bytes:
    return blake3(material, derive_key_context=f"blockhaul 1 {purpose}").digest()


class Sealer:
    def __init__(self, key: bytes, repository_id: bytes) -> None:
        self._key = key
        self._repository_id = repository_id

    def seal(self, name: str, plain: Bytes) -> bytes:
        salt = os.urandom(_SALT_SIZE)
        return salt + self._cipher(salt).encrypt(_NONCE, plain, self._binding(name))

    def open(self, name: str, sealed: Bytes) -> bytes:
        cipher = self._cipher(bytes(sealed[:_SALT_SIZE]))
        try:
            return cipher.decrypt(_NONCE, sealed[_SALT_SIZE:], self._binding(name))
        except InvalidTag:
            raise DamageError(f"{name} was altered, cut short or swapped") from None

    def seal_record(self, name: str, record: object) -> bytes:
        return self.seal(name, msgspec.msgpack.encode(record))

    def open_record(self, name: str, sealed: Bytes, kind: type[Record]) -> Record:
        return decode(name, self.open(name, sealed), kind)

    def _cipher(self, salt: bytes) -> AESGCM:
        return AESGCM(derive("object key", self._key + salt))

    def _binding(self, name: str) -> bytes:
        return self._repository_id + name.encode()


def decode(name: str, encoded: Bytes, kind: type[Record]) -> Record:
    try:
        return msgspec.msgpack.decode(encoded, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DamageError(f"{name} is malformed ({error})") from None


def enclose(record: object) -> bytes:
    """For what is read before any key is known. The checksum tells damage from a wrong secret."""
    body = _MAGIC + msgspec.msgpack.encode(record)
    return body + blake3(body).digest()


def disclose(name: str, stored: bytes, kind: type[Record]) -> Record:
    body, checksum = stored[:-_CHECKSUM_SIZE], stored[-_CHECKSUM_SIZE:]
    if not body.startswith(_MAGIC) or blake3(body).digest() != checksum:
        raise DamageError(f"{name} was altered or cut short, or is not blockhaul's")
    return decode(name, body[len(_MAGIC) :], kind)

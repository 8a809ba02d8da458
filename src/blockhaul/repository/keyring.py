"""The keys of a repository. Without the private data key, no block can be read."""

import os
from typing import Annotated, NewType, Self

import msgspec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.repository.sealing import derive
from blockhaul.runtime.errors import DamageError, WriteOnlyError

Bytes32 = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]
PackId = NewType("PackId", Bytes32)

DATA = "data"
META = "meta"


class Keyring(msgspec.Struct, frozen=True):
    id_key: Bytes32
    metadata_key: Bytes32
    data_public: Bytes32
    data_private: Bytes32 | None

    def __repr__(self) -> str:
        return "Keyring(...)"

    @classmethod
    def generate(cls) -> Self:
        private = X25519PrivateKey.generate()
        public = private.public_key().public_bytes_raw()
        return cls(os.urandom(32), os.urandom(32), public, private.private_bytes_raw())

    @property
    def write_only(self) -> bool:
        return self.data_private is None

    def without_reading(self) -> Self:
        return msgspec.structs.replace(self, data_private=None)

    def require_reading(self, purpose: str) -> bytes:
        if self.data_private is None:
            raise WriteOnlyError(f"this key is write-only and cannot {purpose}; use a full key")
        return self.data_private

    def hash_key(self, kind: str) -> bytes:
        return derive(f"{kind} id", self.id_key)

    def new_pack(self, area: str) -> tuple[PackId, bytes]:
        """Its id and its key."""
        if area == META:
            pack = PackId(os.urandom(32))
            return pack, self._meta_key(pack)
        ephemeral = X25519PrivateKey.generate()
        pack = PackId(ephemeral.public_key().public_bytes_raw())
        try:
            shared = ephemeral.exchange(X25519PublicKey.from_public_bytes(self.data_public))
        except ValueError:
            raise DamageError("this key's public half is not valid; use another key") from None
        return pack, self._data_key(pack, shared)

    def pack_cipher(self, area: str, pack: PackId) -> AESGCM:
        if area == META:
            return AESGCM(self._meta_key(pack))
        private = X25519PrivateKey.from_private_bytes(self.require_reading("read data"))
        try:
            shared = private.exchange(X25519PublicKey.from_public_bytes(pack))
        except ValueError:
            raise DamageError(f"{pack.hex()} is not the id of a data pack") from None
        return AESGCM(self._data_key(pack, shared))

    def _meta_key(self, pack: PackId) -> bytes:
        return derive("meta pack key", self.metadata_key + pack)

    def _data_key(self, pack: PackId, shared: bytes) -> bytes:
        return derive("data pack key", self.metadata_key + pack + shared)

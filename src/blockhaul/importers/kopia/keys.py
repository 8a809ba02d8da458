"""Kopia's keyed hashes and its ciphers."""

import hashlib
import hmac
from collections.abc import Callable

from blake3 import blake3
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM, ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from blockhaul.importers.kopia.blobs import DESCRIPTION
from blockhaul.importers.kopia.ecc import Ecc
from blockhaul.importers.kopia.parsing import damaged, unsupported

NONCE_SIZE = 12
SEAL_SIZE = NONCE_SIZE + 16

_Hash = Callable[[bytes, bytes], bytes]


def _hmac(name: str) -> _Hash:
    return lambda key, data: hmac.digest(key, data, name)


def _blake2s(size: int) -> _Hash:
    return lambda key, data: hashlib.blake2s(data, key=key, digest_size=size).digest()


def _blake2b(key: bytes, data: bytes) -> bytes:
    return hashlib.blake2b(data, key=key, digest_size=32).digest()


def _blake3(key: bytes, data: bytes) -> bytes:
    if len(key) < 32:
        key = blake3(key, derive_key_context="kopia blake3 derived key v1").digest()
    return blake3(data, key=key[:32]).digest()


# Each function, and how many of its bytes are kept.
_HASHES: dict[str, tuple[_Hash, int]] = {
    "BLAKE2B-256": (_blake2b, 32),
    "BLAKE2B-256-128": (_blake2b, 16),
    "BLAKE2S-128": (_blake2s(16), 16),
    "BLAKE2S-256": (_blake2s(32), 32),
    "BLAKE3-256": (_blake3, 32),
    "BLAKE3-256-128": (_blake3, 16),
    "HMAC-SHA224": (_hmac("sha224"), 28),
    "HMAC-SHA256": (_hmac("sha256"), 32),
    "HMAC-SHA256-128": (_hmac("sha256"), 16),
    "HMAC-SHA3-224": (_hmac("sha3_224"), 28),
    "HMAC-SHA3-256": (_hmac("sha3_256"), 32),
}
_CIPHERS: dict[str, Callable[[bytes], AESGCM | ChaCha20Poly1305]] = {
    "AES256-GCM-HMAC-SHA256": AESGCM,
    "CHACHA20-POLY1305-HMAC-SHA256": ChaCha20Poly1305,
}


def derive(key: bytes, salt: bytes, purpose: bytes) -> bytes:
    return HKDF(SHA256(), 32, salt, purpose).derive(key)


class Keys:
    def __init__(
        self, hash_name: str, secret: bytes, cipher: str, master_key: bytes, ecc: Ecc | None
    ) -> None:
        if hash_name not in _HASHES:
            raise unsupported(f"hash {hash_name!r}")
        if cipher not in _CIPHERS:
            raise unsupported(f"cipher {cipher!r}")
        self._hash, self.hash_size = _HASHES[hash_name]
        self._secret = secret
        self._cipher = _CIPHERS[cipher]
        self._key = derive(master_key, b"encryption", b"")
        self._ecc = ecc
        try:
            self.hash(b"")
        except ValueError:
            raise damaged(DESCRIPTION, f"its secret does not fit {hash_name}") from None

    def hash(self, data: bytes) -> bytes:
        return self._hash(self._secret, data)[: self.hash_size]

    def decrypt(self, sealed: memoryview, digest: bytes, what: str) -> bytes:
        """Each item has its own key, made from the end of its hash."""
        if self._ecc:
            sealed = self._ecc.strip(sealed)
        if len(sealed) < SEAL_SIZE:
            raise damaged(what, "it is cut short")
        label = digest[-16:]
        cipher = self._cipher(hmac.digest(self._key, label, "sha256"))
        try:
            return cipher.decrypt(sealed[:NONCE_SIZE], sealed[NONCE_SIZE:], label)
        except InvalidTag:
            hint = " (Kopia may mend it from its parity, which blockhaul skips)" * bool(self._ecc)
            raise damaged(what, f"it does not decrypt{hint}") from None

"""Opens `kopia.repository` with the password, and refuses what the reader does not know."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.importers.kopia.blobs import DESCRIPTION
from blockhaul.importers.kopia.ecc import Ecc
from blockhaul.importers.kopia.keys import NONCE_SIZE, SEAL_SIZE, Keys, derive
from blockhaul.importers.kopia.parsing import damaged, parse, unsupported
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import WrongSecretError

# Kopia offers these costs and no others, so a repository cannot choose how long we work.
_DERIVATIONS: dict[str, Callable[[bytes, bytes], bytes]] = {
    "scrypt-65536-8-1": lambda password, salt: hashlib.scrypt(
        password, salt=salt, n=65536, r=8, p=1, maxmem=128 * MIB, dklen=32
    ),
    "pbkdf2-sha256-600000": lambda password, salt: hashlib.pbkdf2_hmac(
        "sha256", password, salt, 600_000
    ),
}
_FEATURES = ("index-v1", "index-v2")


class _Description(msgspec.Struct, frozen=True, rename="camel"):
    unique_id: bytes = msgspec.field(name="uniqueID")
    key_algo: str
    encryption: str
    encrypted_block_format: bytes = b""


class _Epochs(msgspec.Struct, frozen=True, rename="pascal"):
    enabled: bool = False


class _Fallback(msgspec.Struct, frozen=True):
    warn: bool = False


class _Feature(msgspec.Struct, frozen=True, rename="camel"):
    feature: str
    if_not_understood: _Fallback = _Fallback()


class _Format(msgspec.Struct, frozen=True, rename="camel"):
    version: int
    hash: str
    encryption: str
    secret: bytes = b""
    master_key: bytes = b""
    ecc: str = ""
    ecc_overhead_percent: int = 0
    epoch_parameters: _Epochs = _Epochs()
    upgrade_lock: object = None
    required_features: tuple[_Feature, ...] = ()


class _Secrets(msgspec.Struct, frozen=True):
    format: _Format


@dataclass(frozen=True)
class Config:
    id: str
    keys: Keys
    has_epochs: bool


def unlock(data: bytes, password: Callable[[], str]) -> Config:
    description = parse(data, _Description, DESCRIPTION)
    form = parse(_decrypt(description, password), _Secrets, DESCRIPTION).format
    if not 1 <= form.version <= 3:
        raise unsupported(f"format version {form.version}")
    if form.upgrade_lock is not None:
        raise unsupported("repository while an upgrade of its format is unfinished")
    for required in form.required_features:
        if required.feature not in _FEATURES and not required.if_not_understood.warn:
            raise unsupported(f"feature {required.feature!r}")
    has_ecc = form.ecc and form.ecc_overhead_percent > 0
    ecc = Ecc(form.ecc, form.ecc_overhead_percent) if has_ecc else None
    keys = Keys(form.hash, form.secret, form.encryption, form.master_key, ecc)
    return Config(description.unique_id.hex(), keys, form.epoch_parameters.enabled)


def _decrypt(description: _Description, password: Callable[[], str]) -> bytes:
    salt, sealed = description.unique_id, description.encrypted_block_format
    if description.key_algo not in _DERIVATIONS:
        raise unsupported(f"key derivation {description.key_algo!r}")
    if description.encryption != "AES256_GCM":
        raise unsupported(f"encryption {description.encryption!r} of {DESCRIPTION}")
    if len(sealed) < SEAL_SIZE:
        raise damaged(DESCRIPTION, "it holds no keys")
    key = _DERIVATIONS[description.key_algo](password().encode(errors="surrogateescape"), salt)
    try:
        return AESGCM(derive(key, salt, b"AES")).decrypt(
            sealed[:NONCE_SIZE], sealed[NONCE_SIZE:], derive(key, salt, b"CHECKSUM")
        )
    except InvalidTag:
        raise WrongSecretError(
            "the password does not open the Kopia repository; give the one that Kopia uses "
            "(Velero keeps it in the Secret velero-repo-credentials)"
        ) from None

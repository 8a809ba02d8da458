"""The `config` object. Its outer part is plain, so a newer format is refused before a prompt."""

from typing import Annotated

import msgspec

from blockhaul.repository.keyring import Bytes32
from blockhaul.repository.sealing import Sealer, disclose, enclose
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.errors import DamageError, NewerFormatError, UsageError
from blockhaul.stores.base import LockMode

CONFIG = "config"
FORMAT_VERSION = 1
STORAGE_CLASS, OBJECT_LOCK = "storage-class", "object-lock"
KNOWN_FEATURES = frozenset({STORAGE_CLASS, OBJECT_LOCK})

DEFAULT_BLOCK_SIZE = 256 * KIB
MIN_BLOCK_SIZE = 16 * KIB
MAX_BLOCK_SIZE = 4 * MIB
LONGEST_LOCK = 36500 * 86400
BlockSize = Annotated[int, msgspec.Meta(ge=MIN_BLOCK_SIZE, le=MAX_BLOCK_SIZE)]


class _Version(msgspec.Struct):
    version: int


class SealedConfig(msgspec.Struct, frozen=True):
    version: int
    repository: Bytes32
    sealed: bytes


class ObjectLock(msgspec.Struct, frozen=True):
    mode: LockMode
    seconds: Annotated[int, msgspec.Meta(ge=1, le=LONGEST_LOCK)]


class Config(msgspec.Struct, frozen=True):
    version: int
    repository: Bytes32
    features: list[str]
    block_size: BlockSize
    storage_class: str | None = None  # of the data packs, if it is not the store's default
    object_lock: ObjectLock | None = None


def check_block_size(size: int) -> None:
    if not MIN_BLOCK_SIZE <= size <= MAX_BLOCK_SIZE or size.bit_count() != 1:
        raise UsageError(f"the block size must be a power of two from 16K to 4M, not {size} bytes")


def encode_config(config: Config, sealer: Sealer) -> bytes:
    sealed = sealer.seal_record(CONFIG, config)
    return enclose(SealedConfig(config.version, config.repository, sealed))


def decode_config(stored: bytes) -> SealedConfig:
    version = disclose(CONFIG, stored, _Version).version
    if version > FORMAT_VERSION:
        raise NewerFormatError(
            f"the repository has format version {version}, and this blockhaul reads up to "
            f"{FORMAT_VERSION}; upgrade blockhaul"
        )
    return disclose(CONFIG, stored, SealedConfig)


def open_config(outer: SealedConfig, sealer: Sealer) -> Config:
    config = sealer.open_record(CONFIG, outer.sealed, Config)
    if (config.version, config.repository) != (outer.version, outer.repository):
        raise DamageError(f"{CONFIG} was altered")
    if unknown := sorted(set(config.features) - KNOWN_FEATURES):
        raise NewerFormatError(
            f"the repository needs features that this blockhaul lacks ({', '.join(unknown)}); "
            "upgrade blockhaul"
        )
    return config

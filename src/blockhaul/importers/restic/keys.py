"""From a password to the master key. Key files are not authenticated, so their cost is bounded."""

from collections.abc import Callable
from typing import Annotated

import msgspec
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from blockhaul.importers.base import UnsupportedError
from blockhaul.importers.restic.encoding import HexId, Key, damaged, parse
from blockhaul.importers.restic.files import LAYOUTS, Files, Layout, check_name, get, list_objects
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import (
    BlockhaulError,
    DamageError,
    NoRepositoryError,
    WrongSecretError,
)
from blockhaul.stores.base import Store

_MAX_MEMORY = 1024 * MIB
_MAX_WORK = 1 << 25  # N * r * p: some thirty times what restic chooses

_Positive = Annotated[int, msgspec.Meta(gt=0)]
_Bytes16 = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]


class _KeyFile(msgspec.Struct, frozen=True):
    kdf: str
    n: _Positive = msgspec.field(name="N")
    r: _Positive
    p: _Positive
    salt: bytes
    data: bytes


class _MacKey(msgspec.Struct, frozen=True):
    k: _Bytes16
    r: _Bytes16


class _MasterKey(msgspec.Struct, frozen=True):
    mac: _MacKey
    encrypt: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]


class _Version(msgspec.Struct, frozen=True):
    version: int


class _Config(msgspec.Struct, frozen=True):
    id: HexId


def unlock(store: Store, password: Callable[[], str]) -> Files:
    layout, names = _find_keys(store)
    config = get(store, "config")
    secret = password().encode(errors="surrogateescape")
    unusable: list[BlockhaulError] = []
    config_damage = None
    for name in names:
        try:
            key = _open_key(store, name, secret)
        except (DamageError, UnsupportedError) as error:
            unusable.append(error)
            continue
        if key is None:
            continue
        try:
            plain = key.decrypt(config, "config")
        except DamageError as error:  # or the key file strayed from another repository
            config_damage = error
            continue
        return Files(store, layout, key, _repository_id(plain))
    if config_damage:
        raise config_damage
    if len(unusable) == len(names):
        raise unusable[0]
    note = f". One key could not be tried: {unusable[0]}" if unusable else ""
    raise WrongSecretError(
        f"the password opens no key of the restic repository at {store.location}; "
        f"give the one that restic takes{note}"
    )


def _find_keys(store: Store) -> tuple[Layout, list[str]]:
    for layout in LAYOUTS:
        if keys := list_objects(store, layout.keys):
            return layout, [info.name for info in keys]
    for layout in LAYOUTS:
        if list_objects(store, layout.snapshots):
            raise DamageError(f"restic's {layout.keys} holds no key; put one back from a copy")
    raise NoRepositoryError(
        f"there is no restic repository at {store.location}; name the place that holds its `config`"
    )


def _open_key(store: Store, name: str, secret: bytes) -> Key | None:
    """None if the key is whole and belongs to another password."""
    data = get(store, name)
    check_name(name, data)
    file = parse(data, _KeyFile, name)
    derived = _derive(file, name, secret)
    try:
        plain = Key(derived[:32], derived[32:48], derived[48:]).decrypt(file.data, name)
    except DamageError:
        return None
    master = parse(plain, _MasterKey, name)
    return Key(master.encrypt, master.mac.k, master.mac.r)


def _derive(file: _KeyFile, name: str, secret: bytes) -> bytes:
    advice = "make another key with `restic key add`"
    if file.kdf != "scrypt":
        raise UnsupportedError(f"restic's {name} is derived with {file.kdf[:40]!r}; {advice}")
    costly = UnsupportedError(
        f"restic's {name} asks too much of scrypt (N={file.n}, r={file.r}, p={file.p}); {advice}"
    )
    if 128 * file.r * (file.n + file.p) > _MAX_MEMORY or file.n * file.r * file.p > _MAX_WORK:
        raise costly
    try:
        return Scrypt(file.salt, 64, file.n, file.r, file.p).derive(secret)
    except ValueError as error:
        raise damaged(name, f"is malformed ({error})") from None
    except MemoryError:
        raise costly from None


def _repository_id(config: bytes) -> str:
    version = parse(config, _Version, "config").version
    if version not in (1, 2):
        raise UnsupportedError(
            f"the restic repository has version {version}, and blockhaul reads 1 and 2; "
            "look for a newer blockhaul"
        )
    return parse(config, _Config, "config").id

"""The `keys/` objects: each is the keyring, wrapped by one secret."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import Annotated

import msgspec

from blockhaul.repository.keyring import Bytes32, Keyring
from blockhaul.repository.sealing import Sealer, derive, disclose, enclose
from blockhaul.repository.secrets import Password, Secret
from blockhaul.runtime.errors import (
    DamageError,
    ObjectExistsError,
    ObjectMissingError,
    WrongSecretError,
)
from blockhaul.runtime.text import host_name
from blockhaul.stores.base import Store

KEYS = "keys/"
MAX_KEYS = 1000
REMOVED = ".removed"  # ends the name of the note that a key is removed, while its object is locked
_NAME = re.compile(r"keys/([0-9a-f]{16})")


class Stretching(msgspec.Struct, frozen=True):
    """Argon2id's costs. The bounds keep a planted key from exhausting the machine."""

    memory_kib: Annotated[int, msgspec.Meta(ge=512, le=2 << 20)]
    iterations: Annotated[int, msgspec.Meta(ge=1, le=32)]
    lanes: Annotated[int, msgspec.Meta(ge=1, le=64)]


# The choice of RFC 9106 for machines that are short of memory.
STRETCHING = Stretching(memory_kib=64 << 10, iterations=3, lanes=4)


class KeyInfo(msgspec.Struct, frozen=True):
    time: int
    host: str
    label: str
    write_only: bool


class StoredKey(msgspec.Struct, frozen=True):
    argon2id: Stretching | None  # None for a key file
    salt: Bytes32
    keyring: bytes  # sealed under the secret
    info: bytes  # sealed as metadata, so that any key can list the others


def key_ids(store: Store) -> Iterator[str]:
    names = {found.name for found in store.list(KEYS)}
    in_use = sorted(name for name in names if name + REMOVED not in names)
    return (match[1] for name in in_use if (match := _NAME.fullmatch(name)))


def read_key(store: Store, key_id: str) -> StoredKey:
    return disclose(KEYS + key_id, store.get(KEYS + key_id), StoredKey)


def write_key(
    store: Store, repository_id: bytes, keyring: Keyring, secret: Secret, label: str
) -> str:
    key_id = os.urandom(8).hex()
    name, salt = KEYS + key_id, os.urandom(32)
    stretching = STRETCHING if isinstance(secret, Password) else None
    wrapper = Sealer(_wrapping_key(secret, salt, stretching), repository_id)
    info = KeyInfo(time.time_ns(), host_name(), label, keyring.write_only)
    sealed_info = Sealer(keyring.metadata_key, repository_id).seal_record(name, info)
    stored = StoredKey(stretching, salt, wrapper.seal_record(name, keyring), sealed_info)
    with contextlib.suppress(ObjectExistsError):  # an earlier attempt, whose reply was lost
        store.put(name, enclose(stored), if_absent=True)
    return key_id


def unlock(store: Store, repository_id: bytes, secret: Secret) -> tuple[str, Keyring]:
    """The id of a key that `secret` opens, and its keyring."""
    damage: DamageError | None = None
    ids = list(key_ids(store))
    for key_id in ids[:MAX_KEYS]:
        try:
            key = read_key(store, key_id)
        except ObjectMissingError:  # removed since the listing
            continue
        except DamageError as error:
            damage = error
            continue
        if keyring := try_secret(key_id, key, repository_id, secret):
            return key_id, keyring
    if damage or not ids:
        cause = f"no intact key fits, and {damage}" if damage else "the repository has no keys"
        raise DamageError(f"{cause}; use another key, or put keys/ back from a copy")
    kind = "password" if isinstance(secret, Password) else "key file"
    raise WrongSecretError(f"wrong {kind}: it opens no key of {store.location}; check it and retry")


def try_secret(key_id: str, key: StoredKey, repository_id: bytes, secret: Secret) -> Keyring | None:
    if isinstance(secret, Password) != (key.argon2id is not None):
        return None
    wrapper = Sealer(_wrapping_key(secret, key.salt, key.argon2id), repository_id)
    try:
        return wrapper.open_record(KEYS + key_id, key.keyring, Keyring)
    except DamageError:
        return None


def _wrapping_key(secret: Secret, salt: bytes, stretching: Stretching | None) -> bytes:
    if stretching is None:
        return derive("key file", salt + secret.material)
    # Unlike OpenSSL's, this Argon2 fills its lanes side by side. A key file is spared the import.
    from argon2.low_level import Type, hash_secret_raw

    costs = (stretching.iterations, stretching.memory_kib, stretching.lanes)
    return hash_secret_raw(secret.material, salt, *costs, hash_len=32, type=Type.ID)

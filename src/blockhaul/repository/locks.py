"""Which objects go to a storage class or under Object Lock, and the record of how long locks hold.

A record's date says that all that a snapshot needs is locked until then at least. Whatever is
written after the record was begun gets a later date of its own.
"""

import contextlib
import math
import re
from collections.abc import Callable
from typing import Annotated

import msgspec

from blockhaul.repository.config import CONFIG, LONGEST_LOCK, Config, ObjectLock
from blockhaul.repository.keys import KEYS, REMOVED
from blockhaul.repository.sealing import Sealer
from blockhaul.runtime.errors import (
    DamageError,
    DeniedError,
    ObjectExistsError,
    ObjectMissingError,
    StoreError,
    UsageError,
)
from blockhaul.stores.base import LockMode, Placement, Retention, Store

_LOCKED = (CONFIG, KEYS, "snapshots/", "data/", "meta/", "prunes/")
_MODES: dict[str, LockMode] = {"governance": "GOVERNANCE", "compliance": "COMPLIANCE"}
_RECORDS = "locks/"
_RECORD_NAME = re.compile(r"locks/[0-9]{12}")


class _Record(msgspec.Struct, frozen=True):
    until: Annotated[int, msgspec.Meta(ge=0, lt=10**11)]  # Unix seconds


def parse_lock(seconds: float | None, mode: str | None) -> ObjectLock | None:
    if seconds is None and mode is None:
        return None
    if seconds is None or mode is None:
        raise UsageError(
            "Object Lock takes a duration and a mode; give both, as in "
            "--object-lock 30d --object-lock-mode governance"
        )
    if mode.lower() not in _MODES:
        raise UsageError(f"'{mode}' is no mode of Object Lock; give governance or compliance")
    if not 1 <= seconds <= LONGEST_LOCK:
        raise UsageError("a lock lasts from 1s to 36500d; give a duration such as 30d")
    return ObjectLock(_MODES[mode.lower()], math.ceil(seconds))


def placement_rule(config: Config) -> Callable[[str], Placement]:
    lock = config.object_lock

    def rule(name: str) -> Placement:
        storage_class = config.storage_class if name.startswith("data/") else None
        if lock is None or not name.startswith(_LOCKED) or name.endswith(REMOVED):
            # A pack's id is random. Only its later generations can have rivals.
            is_new_pack = name.startswith(("data/", "meta/")) and name.endswith(".0")
            return Placement(storage_class, is_unique=is_new_pack)
        # An upload that began just before a record was, and lands after, must outlast its date.
        return Placement(storage_class, lock.mode, lock.seconds + min(lock.seconds / 100, 900))

    return rule


def extend_lock(store: Store, name: str, version: str | None, wanted: Retention) -> bool:
    """Returns whether the lock had to change. It is never shortened or weakened."""
    held = store.retention(name, version)
    if held and held.until >= wanted.until:
        return False
    if held and held.mode == "COMPLIANCE" and held.until > store.now():
        wanted = wanted._replace(mode=held.mode)
    try:
        store.retain(name, version, wanted)
    except DeniedError:
        held = store.retention(name, version)  # another prune may have set a later date
        if not held or held.until < wanted.until:
            raise
    return True


def lock_new_repository(store: Store, sealer: Sealer, lock: ObjectLock, key: str) -> None:
    """Lock the config and its first key, or else take them away again."""
    until = int(store.now()) + lock.seconds
    try:
        for name in (CONFIG, key):
            extend_lock(store, name, None, Retention(lock.mode, until))
    except StoreError as error:
        outcome = "the repository exists, and `blockhaul prune` will lock it"
        with contextlib.suppress(StoreError):
            store.delete(CONFIG)
            outcome = "no repository was made"
            store.delete(key)
        raise StoreError(f"{outcome}: {error}") from error
    record_date(store, sealer, until)


def recorded_date(store: Store, sealer: Sealer) -> int | None:
    """The latest that is intact."""
    for name in sorted(_record_names(store), reverse=True):
        with contextlib.suppress(DamageError, ObjectMissingError):
            return sealer.open_record(name, store.get(name), _Record).until
    return None


def record_date(store: Store, sealer: Sealer, until: int) -> None:
    name = f"{_RECORDS}{until:012}"
    with contextlib.suppress(ObjectExistsError):
        store.put(name, sealer.seal_record(name, _Record(until)), if_absent=True)
    for other in _record_names(store):
        if other < name:
            with contextlib.suppress(DeniedError):
                store.delete(other)


def _record_names(store: Store) -> list[str]:
    return [found.name for found in store.list(_RECORDS) if _RECORD_NAME.fullmatch(found.name)]

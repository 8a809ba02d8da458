"""Finds out what a store really does, since "S3-compatible" promises little."""

import contextlib
import os
from collections.abc import Iterator

from blockhaul.runtime.errors import ObjectExistsError, StoreError
from blockhaul.stores.base import Store

PROBE_PREFIX = "probes/"


def probe(store: Store) -> bool:
    """Raise unless objects come back as written. Returns whether put-if-absent works."""
    data = os.urandom(64)
    with probe_object(store, data) as name:
        part = memoryview(bytearray(8))
        if store.get(name) != data:
            raise _unfit(store, "did not return an object as it was written")
        if store.get_into(name, 5, part) != len(part) or part != data[5:13]:
            raise _unfit(store, "did not return the range of an object that was asked for")
        _listed_time(store, name)
        try:
            store.put(name, data, if_absent=True)
        except ObjectExistsError:
            return True
        return False


def store_time(store: Store) -> float:
    """Now, by the clock that dates the store's objects."""
    with probe_object(store, b"") as name:
        return _listed_time(store, name)


@contextlib.contextmanager
def probe_object(store: Store, data: bytes) -> Iterator[str]:
    """The name of a new object, which is deleted afterwards."""
    name = PROBE_PREFIX + os.urandom(8).hex()
    with contextlib.suppress(ObjectExistsError):  # an earlier attempt, whose reply was lost
        store.put(name, data, if_absent=True)
    try:
        yield name
    finally:
        with contextlib.suppress(StoreError):  # credentials for backups need not delete
            store.delete(name)


def _listed_time(store: Store, name: str) -> float:
    for found in store.list(name):
        if found.name == name:
            return found.time
    raise _unfit(store, "did not list an object that was just written")


def _unfit(store: Store, fault: str) -> StoreError:
    return StoreError(f"{store.location} {fault}, so it cannot hold backups; use another store")

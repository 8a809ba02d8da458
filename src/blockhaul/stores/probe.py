"""Finds out what a store really does, since "S3-compatible" promises little."""

import contextlib
import os

from blockhaul.runtime.errors import ObjectExistsError, StoreError
from blockhaul.stores.base import Store

PROBE_PREFIX = "probes/"


def probe(store: Store) -> bool:
    """Raise unless objects come back as written. Returns whether put-if-absent works."""
    name = PROBE_PREFIX + os.urandom(8).hex()
    data = os.urandom(64)
    store.put(name, data)
    try:
        part = memoryview(bytearray(8))
        if store.get(name) != data:
            raise _unfit(store, "did not return an object as it was written")
        if store.get_into(name, 5, part) != len(part) or part != data[5:13]:
            raise _unfit(store, "did not return the range of an object that was asked for")
        if name not in (found.name for found in store.list(name)):
            raise _unfit(store, "did not list an object that was just written")
        try:
            store.put(name, data, if_absent=True)
        except ObjectExistsError:
            return True
        return False
    finally:
        with contextlib.suppress(StoreError):  # credentials for backups need not delete
            store.delete(name)


def _unfit(store: Store, fault: str) -> StoreError:
    return StoreError(f"{store.location} {fault}, so it cannot hold backups; use another store")

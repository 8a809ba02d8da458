"""Opening the store behind the gateway, and finding out whether it will do."""

import contextlib
import logging
import os
from typing import TYPE_CHECKING

from blockhaul.gateway.directory import DirectoryBackend
from blockhaul.runtime.errors import StoreError, UsageError
from blockhaul.runtime.watched import File
from blockhaul.stores.location import DEFAULT_TIMEOUT, open_store
from blockhaul.stores.probe import probe

if TYPE_CHECKING:
    from blockhaul.gateway.bucket import BucketBackend

_log = logging.getLogger(__name__)


def open_backend(location: File) -> "DirectoryBackend | BucketBackend":
    if os.fspath(location).lower().startswith("s3://"):
        from blockhaul.gateway.bucket import BucketBackend  # botocore is slow to import

        return BucketBackend(os.fspath(location), timeout=DEFAULT_TIMEOUT)
    return DirectoryBackend(open_store(location).location)  # which refuses other schemes


def examine_store(location: File) -> None:
    with contextlib.closing(open_backend(location)) as store:
        if not store.lists_in_order:
            raise UsageError(f"{store.location} does not list in order; use another bucket")
        try:
            takes_conditions = probe(store)
        except StoreError as error:
            if not isinstance(store, DirectoryBackend):
                raise
            _log.warning("%s", error)  # a full disk must not stand in the way of a restore or prune
            return
        if not takes_conditions:
            raise StoreError(
                f"{store.location} ignores put-if-absent, so the gateway could not keep an "
                "append-only tenant from overwriting; use another store"
            )

"""Reads restic's repositories, versions 1 and 2. It takes no lock, as that would be a write."""

from collections.abc import Callable

from blockhaul.importers.base import Archive
from blockhaul.importers.restic.archive import ResticArchive
from blockhaul.importers.restic.keys import unlock
from blockhaul.stores.base import Store

__all__ = ["open_restic"]


def open_restic(store: Store, password: Callable[[], str]) -> Archive:
    """`password` is called once, and only if the store holds a restic repository."""
    return ResticArchive(unlock(store, password))

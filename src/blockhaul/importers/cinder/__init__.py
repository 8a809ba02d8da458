"""Reads the backups of Cinder's chunked drivers, without Cinder's database."""

from blockhaul.importers.base import Archive
from blockhaul.importers.cinder.archive import CinderArchive
from blockhaul.importers.cinder.metadata import is_metadata
from blockhaul.runtime.errors import NoRepositoryError
from blockhaul.stores.base import Store

__all__ = ["open_cinder"]


def open_cinder(store: Store) -> Archive:
    """Lists the whole store once: a backup names its parent by id, and not by place."""
    names = sorted(info.name for info in store.list("") if is_metadata(info.name))
    if not names:
        raise NoRepositoryError(
            f"there is no finished Cinder backup at {store.location}; "
            "name the backup driver's directory, share or bucket"
        )
    return CinderArchive(store, names)

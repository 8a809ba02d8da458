"""Reads Kopia's repositories, and so Velero's, without Kopia.

The layers, from the bottom: blobs in a store, contents in packs, objects made of contents, and
the directories and snapshots that name objects.
"""

from collections.abc import Callable

from blockhaul.importers.base import Archive
from blockhaul.importers.kopia.archive import KopiaArchive
from blockhaul.importers.kopia.blobs import find_repository
from blockhaul.importers.kopia.config import unlock
from blockhaul.importers.kopia.contents import Contents
from blockhaul.importers.kopia.index_blobs import load_index
from blockhaul.stores.base import Store


def open_kopia(store: Store, password: Callable[[], str]) -> Archive:
    """Loads the whole index. Asks for the password only once a repository is found."""
    blobs, description = find_repository(store)
    config = unlock(description, password)
    index = load_index(blobs, config.keys, config.has_epochs)
    return KopiaArchive(config.id, Contents(blobs, config.keys, index))

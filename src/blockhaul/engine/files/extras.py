"""Deleting from a directory what a tree does not have. It enters no link and no mount."""

import os
import stat
from collections.abc import Iterator

from blockhaul.engine.files.landing import Landing
from blockhaul.repository.listings import Entry
from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.job import Job
from blockhaul.trees.base import is_within, shown, sort_key
from blockhaul.trees.excludes import WalkRules
from blockhaul.trees.folders import Folders
from blockhaul.trees.local import LocalTree

_LOST_AND_FOUND = b"lost+found"  # fsck needs it


def delete_extras(job: Job, landing: Landing, entries: Iterator[Entry]) -> None:
    """Both sides come in the same order. A directory goes once the walk has left it."""

    def refuse(path: bytes, cause: str) -> None:
        raise VolumeError(f"cannot clear {shown(path)} in the target: {cause}; restore as root")

    def remove_directories(path: bytes) -> None:
        while doomed and not is_within(path, doomed[-1]):
            with landing.naming(directory := doomed.pop()):
                folder, name = folders.parent_of(directory)
                os.rmdir(name, dir_fd=folder)

    entry, doomed = next(entries, None), list[bytes]()
    with Folders(landing.root) as folders:
        for item in LocalTree(landing.root, WalkRules(one_file_system=True)).walk(job, refuse):
            remove_directories(item.path)
            while entry and sort_key(entry.path) < sort_key(item.path):
                entry = next(entries, None)
            wanted = entry if entry and entry.path == item.path else None
            if stat.S_ISDIR(item.mode):
                stays = stat.S_ISDIR(wanted.mode) if wanted else item.path == _LOST_AND_FOUND
                doomed += [] if stays else [item.path]
            elif wanted is None:
                with landing.naming(item.path):
                    folder, name = folders.parent_of(item.path)
                    os.unlink(name, dir_fd=folder)
        remove_directories(b"")

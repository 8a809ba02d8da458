"""Deleting from a directory what a tree does not have. It enters no link or other filesystem."""

import contextlib
import os
import stat
from collections.abc import Generator, Iterator

from blockhaul.engine.files.landing import Landing
from blockhaul.engine.files.selection import Selection
from blockhaul.repository.listings import Entry
from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.job import Job
from blockhaul.trees.base import is_within, shown, sort_key
from blockhaul.trees.excludes import WalkRules
from blockhaul.trees.folders import Folders
from blockhaul.trees.local import LocalTree

_LOST_AND_FOUND = b"lost+found"  # fsck needs it


def delete_extras(job: Job, landing: Landing, selection: Selection) -> None:
    extras = _extras(job, landing.root, selection.entries())
    with Folders(landing.root) as folders, contextlib.closing(extras):
        for path, is_directory in extras:
            if selection.member.problems:
                job.warn(
                    f"the backup of {selection.member.name} could not read all its files, so what "
                    f"it lacks was not deleted, such as {shown(path)}; that may be the only copy"
                )
                return
            with landing.naming(path):
                folder, name = folders.parent_of(path)
                (os.rmdir if is_directory else os.unlink)(name, dir_fd=folder)


def make_room(landing: Landing, path: bytes, needed: int) -> None:
    """A file that is to be replaced goes first, if its successor might not fit beside it."""
    folder, name = landing.maker.parent_of(path)
    disk = os.fstatvfs(folder)
    if disk.f_bavail * disk.f_frsize < needed:
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            os.unlink(name, dir_fd=folder)


def _extras(job: Job, root: int, entries: Iterator[Entry]) -> Generator[tuple[bytes, bool]]:
    """Each path, and whether it is a directory. That follows what is in it."""

    def refuse(path: bytes, cause: str) -> None:
        raise VolumeError(f"cannot clear {shown(path)} in the target: {cause}; restore as root")

    entry, doomed = next(entries, None), list[bytes]()
    for item in LocalTree(root, WalkRules(one_file_system=True)).walk(job, refuse):
        while doomed and not is_within(item.path, doomed[-1]):
            yield doomed.pop(), True
        while entry and sort_key(entry.path) < sort_key(item.path):  # both come in this order
            entry = next(entries, None)
        wanted = entry if entry and entry.path == item.path else None
        if stat.S_ISDIR(item.mode):
            stays = stat.S_ISDIR(wanted.mode) if wanted else item.path == _LOST_AND_FOUND
            doomed += [] if stays else [item.path]
        elif wanted is None:
            yield item.path, False
    yield from ((path, True) for path in reversed(doomed))

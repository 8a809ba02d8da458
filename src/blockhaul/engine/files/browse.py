"""Listing what a tree holds."""

import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from blockhaul.engine.files.selection import find
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.listings import Child
from blockhaul.trees.base import sort_key
from blockhaul.trees.target import Described

Kind = Literal["file", "directory", "symlink", "block device", "character device", "fifo", "socket"]
_KINDS: dict[int, Kind] = {
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
    stat.S_IFBLK: "block device",
    stat.S_IFCHR: "character device",
    stat.S_IFIFO: "fifo",
    stat.S_IFSOCK: "socket",
}


@dataclass(frozen=True)
class File:
    """An entry of a tree, of any kind."""

    path: bytes
    """From the tree's root."""
    kind: Kind
    mode: int
    """As `st_mode`."""
    uid: int
    gid: int
    size: int
    mtime_ns: int
    target: bytes | None
    xattrs: dict[bytes, bytes] = field(hash=False)


def list_files(listing: ListingReader, path: bytes, *, recursive: bool) -> Iterator[File]:
    """What a directory holds, or else the path itself."""
    if not stat.S_ISDIR((found := find(listing, path)).mode):
        return iter([described(found)])
    depth = path.count(b"/") + 1 if path else 0

    def has_a_name_here(child: Child, after: bytes) -> bool:
        """A node that lies wholly within one subdirectory is not read."""
        first, last = sort_key(child.path).split(b"\0"), after.split(b"\0")
        return len(first) <= depth + 1 or first[: depth + 1] != last[: depth + 1]

    entries = listing.entries(path, None if recursive else has_a_name_here)
    return (
        described(entry)
        for entry in entries
        if entry.path != path and (recursive or entry.path.count(b"/") == depth)
    )


def described(entry: Described) -> File:
    kind = _KINDS.get(stat.S_IFMT(entry.mode), "file")
    owned = entry.mode, entry.uid, entry.gid
    return File(
        entry.path, kind, *owned, entry.size, entry.mtime, entry.target or None, entry.xattrs
    )

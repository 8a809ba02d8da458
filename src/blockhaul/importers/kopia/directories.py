"""Turns the entries of Kopia's directories into nodes."""

import stat
from typing import Annotated, Literal, NamedTuple

import msgspec

from blockhaul.importers.base import Node
from blockhaul.importers.kopia.objects import ObjectId, Objects, Size
from blockhaul.importers.kopia.parsing import nanoseconds, parse, unsupported

_TYPES = {"f": stat.S_IFREG, "d": stat.S_IFDIR, "s": stat.S_IFLNK}
_GO_BITS = {1 << 20: stat.S_ISVTX, 1 << 22: stat.S_ISGID, 1 << 23: stat.S_ISUID}
_LONGEST_TARGET = 1 << 17  # Windows allows 32,767 characters

_Owner = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]


class Summary(msgspec.Struct, frozen=True, gc=False):
    size: Size = 0


class DirectoryEntry(msgspec.Struct, frozen=True, gc=False):
    obj: ObjectId = ""
    name: str = ""
    type: str = ""
    mode: Annotated[str, msgspec.Meta(pattern=r"\A[0-7]{1,12}\Z")] = "0"
    size: Size = 0
    mtime: str = ""
    uid: _Owner = 0
    gid: _Owner = 0
    summ: Summary | None = None


class _Directory(msgspec.Struct, frozen=True):
    stream: Literal["kopia:directory"]
    entries: list[DirectoryEntry] | None = None


class Handle(NamedTuple):
    object_id: str
    length: int


def read_directory(objects: Objects, object_id: str) -> list[DirectoryEntry]:
    return parse(objects.whole(object_id), _Directory, f"directory {object_id}").entries or []


def to_node(objects: Objects, entry: DirectoryEntry, size: int | None = None) -> Node:
    """`size` cuts a file short."""
    if entry.type not in _TYPES:
        raise unsupported(f"entry {entry.name!r} of type {entry.type!r}")
    mode = int(entry.mode, 8)
    special = sum(ours for theirs, ours in _GO_BITS.items() if mode & theirs)
    is_file = entry.type == "f"
    size = entry.size if size is None else size
    return Node(
        name=entry.name.encode(),
        mode=_TYPES[entry.type] | special | mode & 0o777,
        size=size if is_file else 0,
        uid=entry.uid,
        gid=entry.gid,
        mtime=nanoseconds(entry.mtime, f"entry {entry.name!r}"),
        target=objects.whole(entry.obj, _LONGEST_TARGET) if entry.type == "s" else b"",
        content_id=f"{entry.obj}:{size}".encode() if is_file else b"",
        handle=Handle(entry.obj, entry.size),
    )

"""Turning a tree blob into nodes.

A directory's handle is the id of its tree, and a file's the ids of its blobs, end to end.
"""

import hashlib
import stat
from collections.abc import Callable

import msgspec

from blockhaul.importers.base import Node, UnsupportedError
from blockhaul.importers.restic import golang
from blockhaul.importers.restic.encoding import HexId, Natural, Uint32, damaged, parse

_TYPES = {
    "file": stat.S_IFREG,
    "dir": stat.S_IFDIR,
    "symlink": stat.S_IFLNK,
    "dev": stat.S_IFBLK,
    "chardev": stat.S_IFCHR,
    "fifo": stat.S_IFIFO,
    "socket": stat.S_IFSOCK,
}


class _Attribute(msgspec.Struct, frozen=True, gc=False):
    name: str
    value: bytes | None = None


class _Entry(msgspec.Struct, frozen=True, gc=False):
    name: str
    type: str
    mode: Uint32 = 0
    mtime: str = "1970-01-01T00:00:00Z"
    uid: Uint32 = 0
    gid: Uint32 = 0
    inode: Natural = 0
    device_id: Natural = 0
    size: Natural = 0
    links: Natural = 0
    linktarget: str = ""
    linktarget_raw: bytes | None = None
    extended_attributes: list[_Attribute] | None = None
    device: Natural = 0
    content: list[HexId] | None = None
    subtree: HexId | None = None


class _Tree(msgspec.Struct, frozen=True):
    nodes: list[_Entry] | None


def parse_tree(data: bytes, what: str, measure: Callable[[bytes], int | None]) -> list[Node]:
    """`measure` gives the size of a file's blobs, or None if some are lost."""
    nodes = []
    for entry in parse(data, _Tree, what).nodes or ():
        if entry.type not in _TYPES:
            raise UnsupportedError(
                f"{entry.name!r} in restic's {what} has the type {entry.type!r}; "
                "leave it out with `restic rewrite --exclude`"
            )
        try:
            nodes.append(_node(entry, measure))
        except ValueError as error:
            raise damaged(what, f"has a malformed entry {entry.name!r} ({error})") from None
    return nodes


def _node(entry: _Entry, measure: Callable[[bytes], int | None]) -> Node:
    if max(entry.size, entry.device, entry.inode, entry.device_id) >> 64:
        raise ValueError("a number exceeds 64 bits")
    kind = _TYPES[entry.type]
    size, content_id, handle = 0, b"", None
    if kind == stat.S_IFREG:
        handle = bytes.fromhex("".join(entry.content or ()))
        content_id = hashlib.sha256(handle).digest()
        # The recorded size can be that of a file which changed while restic read it.
        measured = measure(handle)
        size = entry.size if measured is None else measured
    elif kind == stat.S_IFDIR and entry.subtree:
        handle = bytes.fromhex(entry.subtree)
    is_linked = entry.links > 1 and entry.inode and kind != stat.S_IFDIR
    return Node(
        name=golang.unquote(entry.name),
        mode=kind | golang.permissions(entry.mode),
        size=size,
        uid=entry.uid,
        gid=entry.gid,
        mtime=golang.nanoseconds(entry.mtime),
        target=entry.linktarget_raw or entry.linktarget.encode(),
        device=entry.device,
        xattrs={item.name.encode(): item.value or b"" for item in entry.extended_attributes or ()},
        inode=(entry.device_id, entry.inode) if is_linked else None,
        content_id=content_id,
        handle=handle,
    )

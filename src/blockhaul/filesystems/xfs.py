"""XFS, through libfsxfs. Every checksum that is met is verified."""

import os
import stat
import struct
from collections.abc import Iterator
from functools import partial
from typing import Any

from blockhaul.filesystems import acls
from blockhaul.filesystems.base import Filesystem, Node, Note, damaged, unsupported
from blockhaul.filesystems.library import Window, extents_of, load, mapped_content
from blockhaul.filesystems.mapped import blocks_of, read_at
from blockhaul.filesystems.signatures import XFS
from blockhaul.filesystems.xfs_blocks import (
    block_entries,
    link_part,
    short_entries,
    verify,
    verify_tree_block,
)
from blockhaul.filesystems.xfs_superblock import Superblock
from blockhaul.trees.base import Item, Xattrs
from blockhaul.volumes.base import Volume

_LOCAL = 1  # the fork holds the data itself
_REALTIME = 0x1
_BIG_TIME, _WIDE_COUNTS = 0x8, 0x10
_MOST_TARGET = 1024
_MOST_BLOCKS = 1 << 32  # of a hole, in the library
_ACLS = dict(zip((b"trusted.SGI_ACL_FILE", b"trusted.SGI_ACL_DEFAULT"), acls.ACLS, strict=True))


class Xfs(Filesystem):
    def __init__(self, volume: Volume) -> None:
        self._super = Superblock(volume)
        self._volume = self._super.spread
        self._check = verify_tree_block if self._super.has_checksums else None
        self.root = self._super.root
        self._library = load("pyfsxfs", XFS).volume()
        self._window = Window(self._volume)
        self._window.shown = {0: self._super.for_library()}
        with self._window.calling("the superblock"):
            self._library.open_file_object(self._window)

    def node(self, number: int) -> Node:
        raw, lacks = self._inode(number), list[str]()
        entry, mode = self._entry(raw), int.from_bytes(raw[2:4])
        item = Item(b"", mode, entry.owner_identifier, entry.group_identifier, _mtime(raw))
        item.xattrs = self._xattrs(entry, lacks.append)
        node = Node(number, item, entry.number_of_links, lacks=lacks)
        if stat.S_ISREG(mode):
            item.size, node.content = _size(raw), partial(self._content, raw, entry)
        elif stat.S_ISLNK(mode):
            item.target = self._target(raw, entry)
        elif stat.S_ISCHR(mode) or stat.S_ISBLK(mode):
            item.device = os.makedev(*divmod(int.from_bytes(_fork(raw)[:4]), 1 << 18))
        return node

    def children(self, number: int, note: Note) -> Iterator[tuple[bytes, int]]:
        raw, has_types = self._inode(number), self._super.has_types
        if raw[5] == _LOCAL:
            yield from short_entries(_fork(raw)[: _size(raw)], has_types=has_types)
            return
        content = self._content(raw, self._entry(raw))
        for block in blocks_of(content, self._super.directory_block_size):
            yield from block_entries(block, has_types=has_types)

    def _inode(self, number: int) -> bytes:
        raw = read_at(self._volume, number * self._super.inode_size, self._super.inode_size)
        if self._super.has_checksums:
            verify(raw, 100, f"inode {number}")
        is_another = self._super.has_checksums and int.from_bytes(raw[152:160]) != number
        if is_another or not (raw.startswith(b"IN") and any(raw[2:4])):
            raise damaged(f"inode {number} is not in use")
        return raw

    def _entry(self, raw: bytes) -> Any:
        """The library takes no inode number past 2^32, so each is shown in the root's place."""
        shown = bytearray(raw)
        if stat.S_ISDIR(int.from_bytes(raw[2:4])):
            shown[2:4] = stat.S_IFREG.to_bytes(2)  # it does not map a directory's holes
        if _flags(raw) & _WIDE_COUNTS:  # it would go by the filesystem's flag, not by the inode's
            shown[76:82] = raw[28:32] + raw[78:80]
        self._window.shown = {self.root * len(raw): bytes(shown)}
        with self._window.calling("an inode", self._check):
            return self._library.get_file_entry_by_inode(self.root)

    def _content(self, raw: bytes, entry: Any) -> Volume:
        if raw[91] & _REALTIME:
            raise unsupported("its data is on a real-time device")
        if _size(raw) >= _MOST_BLOCKS * self._super.block_size:
            raise unsupported(f"it is a file of {_MOST_BLOCKS:,} blocks or more")
        with self._window.calling("a file's extents"):
            return mapped_content(entry, self._volume, _size(raw))

    def _target(self, raw: bytes, entry: Any) -> bytes:
        if (size := _size(raw)) > _MOST_TARGET:
            raise damaged("a symbolic link is too long")
        if raw[5] == _LOCAL:
            return _fork(raw)[:size]
        if not self._super.has_checksums:
            return read_at(self._content(raw, entry), 0, size)
        with self._window.calling("a symbolic link"):
            extents = [(start, length) for _, length, start, _ in extents_of(entry)]
        target = b"".join(link_part(read_at(self._volume, *extent)) for extent in extents)
        if len(target) != size:
            raise damaged("a symbolic link is cut short")
        return target

    def _xattrs(self, entry: Any, note: Note) -> Xattrs:
        found = {}
        with self._window.calling("a file's xattrs", self._check):
            for index in range(entry.number_of_extended_attributes):
                xattr = entry.get_extended_attribute(index)
                if (name := _name_of(xattr)) is None:
                    note(str(unsupported("it has an xattr whose name is not UTF-8")))
                elif (value := self._value_of(xattr)) is None:
                    refusal = unsupported(f"its xattr {name.decode()} has blocks of its own")
                    if name in _ACLS:  # the mode alone would give the group the mask's rights
                        raise refusal
                    note(str(refusal))
                elif name in _ACLS:
                    found[_ACLS[name]] = acls.from_xfs(value)
                else:
                    found[name] = value
        return found

    def _value_of(self, xattr: Any) -> bytes | None:
        """The library fails on a value outside the leaf, or without checksums, misreads it."""
        try:
            size = xattr.size
        except OSError:
            return None
        stored_name = xattr.name.partition(".")[2].encode()
        if (3 + len(stored_name) + size + 3) & -4 >= self._super.block_size * 3 // 4:
            return None
        return bytes(xattr.read_buffer(size)) if size else b""


def _name_of(xattr: Any) -> bytes | None:
    try:
        space, _, name = str(xattr.name).partition(".")
    except (OSError, UnicodeError):
        return None
    if "\N{REPLACEMENT CHARACTER}" in name:
        return None
    return f"{'security' if space == 'secure' else space}.{name}".encode()


def _flags(raw: bytes) -> int:
    return int.from_bytes(raw[120:128]) if raw[4] == 3 else 0


def _fork(raw: bytes) -> bytes:
    return raw[176 if raw[4] == 3 else 100 :]


def _size(raw: bytes) -> int:
    return int.from_bytes(raw[56:64])


def _mtime(raw: bytes) -> int:
    if _flags(raw) & _BIG_TIME:
        return int.from_bytes(raw[40:48]) - (1 << 31) * 10**9
    seconds, nanoseconds = struct.unpack_from(">iI", raw, 40)
    return int(seconds * 10**9 + nanoseconds)

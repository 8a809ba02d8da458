"""ext2, ext3 and ext4, through libfsext. Every checksum that is met is verified."""

import os
import stat
import struct
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from blockhaul.filesystems.base import Filesystem, Node, Note, blanked, crc32c, damaged, unsupported
from blockhaul.filesystems.ext_blocks import (
    INLINE_DATA,
    XATTR_MAGIC,
    directory_entries,
    indirect_runs,
    is_index,
    xattrs_in,
)
from blockhaul.filesystems.ext_superblock import EXTENTS, OFFSET, WIDE, Superblock
from blockhaul.filesystems.library import Window, load, mapped_content
from blockhaul.filesystems.mapped import BytesVolume, MappedVolume, Run, blocks_of, read_at
from blockhaul.filesystems.signatures import EXT
from blockhaul.trees.base import Item, Xattrs
from blockhaul.volumes.base import Volume

_ENCRYPTED, _INDEXED, _HAS_EXTENTS, _INLINE = 0x800, 0x1000, 0x80000, 0x10000000
_SHOWN_INODE_SIZE = 256
_MOST_INODES = (1 << 31) - 1
_MOST_TARGET = 4095


class _Inode(NamedTuple):
    raw: bytes
    flags: int
    seed: int | None
    entry: Any

    @property
    def pointers(self) -> bytes:
        return self.raw[0x28:0x64]


class Ext(Filesystem):
    root = 2

    def __init__(self, volume: Volume, warn: Note) -> None:
        self._volume = volume
        self._super = Superblock(volume, warn)
        self._block_size = self._super.block_size
        self._library = load("pyfsext", EXT).volume()
        self._window = Window(volume)
        self._table = volume.size // self._block_size + 1
        self._show_one_group()
        with self._window.calling("the superblock"):
            self._library.open_file_object(self._window)

    def _show_one_group(self) -> None:
        """The library would fetch every copy of every group's descriptor, and refuses harmless
        features. So it sees one plain group, whose inodes are shown to it as they are asked for.
        """
        superblock, descriptor = bytearray(1024), bytearray(64)
        struct.pack_into(
            "<II16xI4xI4xI",
            superblock,
            0,
            _MOST_INODES,
            1,
            self._super.block_shift,
            1,
            _MOST_INODES,
        )
        struct.pack_into(
            "<H18xI8xH6xI", superblock, 0x38, 0xEF53, 1, _SHOWN_INODE_SIZE, EXTENTS | WIDE
        )
        struct.pack_into("<H", superblock, 0xFE, len(descriptor))
        struct.pack_into("<I28xI", descriptor, 8, self._table & 0xFFFFFFFF, self._table >> 32)
        self._window.shown = {
            OFFSET: bytes(superblock),
            self._super.first_descriptors: bytes(descriptor),
        }

    def node(self, number: int) -> Node:
        inode, lacks = self._inode(number), list[str]()
        entry, xattrs = inode.entry, self._xattrs(inode, lacks.append)
        xattrs.pop(INLINE_DATA, None)
        item = Item(
            b"", entry.file_mode, entry.owner_identifier, entry.group_identifier, xattrs=xattrs
        )
        item.mtime = entry.get_modification_time_as_integer()
        node = Node(number, item, entry.number_of_links, lacks=lacks)
        if stat.S_ISREG(item.mode):
            item.size, node.content = _size(inode), partial(self._content, inode)
        elif stat.S_ISLNK(item.mode):
            item.target = self._target(inode)
        elif stat.S_ISCHR(item.mode) or stat.S_ISBLK(item.mode):
            old, new = struct.unpack_from("<II", inode.pointers)
            both = old or new
            item.device = os.makedev(both >> 8 & 0xFFF, both & 0xFF | both >> 12 & 0xFFF00)
        return node

    def children(self, number: int, note: Note) -> Iterator[tuple[bytes, int]]:
        inode = _in_clear(self._inode(number))
        if inode.flags & _INLINE:
            yield from directory_entries(inode.pointers[4:])
            yield from directory_entries(self._inline_rest(inode))
            return
        for block in blocks_of(self._content(inode), self._block_size):
            if inode.flags & _INDEXED and is_index(block):
                continue
            if inode.seed is not None and crc32c(inode.seed, block[:-12] + block[-4:]):
                raise damaged("a directory fails its checksum")
            yield from directory_entries(block)

    def _inode(self, number: int) -> _Inode:
        raw, seed = self._super.read_inode(number), self._super.seed
        if seed is not None:
            seed = crc32c(seed, struct.pack("<I", number) + raw[0x64:0x68])
            stored, covered = raw[0x7C:0x7E], blanked(raw, 0x7C, 2)
            if _fixed_size(raw) >= 0x84:
                stored, covered = stored + raw[0x82:0x84], blanked(covered, 0x82, 2)
            if not struct.pack("<I", crc32c(seed, covered)).startswith(stored):
                raise damaged(f"inode {number} fails its checksum")
        mode, links, flags = struct.unpack_from("<H24xH4xI", raw)
        if not (mode and links):
            raise damaged(f"inode {number} is not in use")
        if number > _MOST_INODES:
            raise unsupported(f"it is inode {number}, past the first {_MOST_INODES:,}")

        # Without its xattrs, and without the flags that the library refuses. It maps only extents.
        shown = bytearray(raw[: min(_fixed_size(raw), 0xA0)].ljust(_SHOWN_INODE_SIZE, b"\0"))
        is_mapped = flags & (_HAS_EXTENTS | _INLINE) == _HAS_EXTENTS
        struct.pack_into("<I", shown, 0x20, _HAS_EXTENTS if is_mapped else _INLINE)
        struct.pack_into("<H", shown, 0x80, 32)
        place = self._table * self._block_size + (number - 1) * _SHOWN_INODE_SIZE
        self._window.shown = {place: bytes(shown)}
        with self._window.calling(f"inode {number}", partial(_check_extents, seed)):
            return _Inode(raw, flags, seed, self._library.get_file_entry_by_inode(number))

    def _content(self, inode: _Inode) -> Volume:
        size = _size(_in_clear(inode))
        if inode.flags & _INLINE:
            data = BytesVolume(inode.pointers + self._inline_rest(inode))
            return MappedVolume(size, [Run(0, data.size, data, 0)])
        if not inode.flags & _HAS_EXTENTS:
            return MappedVolume(
                size, indirect_runs(self._volume, self._block_size, inode.pointers, size)
            )
        with self._window.calling("a file's extents"):
            return mapped_content(inode.entry, self._volume, size)

    def _target(self, inode: _Inode) -> bytes:
        if (size := _size(_in_clear(inode))) > _MOST_TARGET:
            raise damaged("a symbolic link is too long")
        is_short = size < len(inode.pointers) and not inode.flags & _HAS_EXTENTS
        return inode.pointers[:size] if is_short else read_at(self._content(inode), 0, size)

    def _inline_rest(self, inode: _Inode) -> bytes:
        return self._xattrs(inode, lambda _: None).get(INLINE_DATA, b"")

    def _xattrs(self, inode: _Inode, note: Note) -> Xattrs:
        def content(number: int) -> Volume:
            if (holder := self._inode(number)).flags & _INLINE:
                raise damaged("an xattr is impossible")
            return self._content(holder)

        raw, found = inode.raw, {}
        if (area := raw[_fixed_size(raw) :]).startswith(XATTR_MAGIC):
            found = xattrs_in(area[4:], 0, content, note)
        if number := int.from_bytes(raw[0x68:0x6C] + raw[0x76:0x78], "little"):
            block = read_at(self._volume, number * self._block_size, self._block_size)
            covered, seed = struct.pack("<Q", number) + blanked(block, 16, 4), self._super.seed
            is_sound = seed is None or struct.pack("<I", crc32c(seed, covered)) == block[16:20]
            if not (is_sound and block.startswith(XATTR_MAGIC)):
                raise damaged("a block of xattrs fails its checks")
            found |= xattrs_in(block, 32, content, note)
        return found


def _fixed_size(raw: bytes) -> int:
    return 0x80 + int.from_bytes(raw[0x80:0x82], "little")


def _size(inode: _Inode) -> int:
    return int.from_bytes(inode.raw[4:8] + inode.raw[0x6C:0x70], "little")


def _in_clear(inode: _Inode) -> _Inode:
    if inode.flags & _ENCRYPTED:
        raise unsupported("it is encrypted with fscrypt")
    return inode


def _check_extents(seed: int | None, block: bytes) -> None:
    end = 12 + 12 * int.from_bytes(block[4:6], "little")
    if seed is not None and crc32c(seed, block[: end + 4]):
        raise damaged("a block of extents fails its checksum")

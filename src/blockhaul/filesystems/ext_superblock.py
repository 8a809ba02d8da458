"""The superblock of ext2, ext3 or ext4: whether it can be read, and where its inodes are."""

import struct

from blockhaul.filesystems.base import Note, check_fits, crc32c, damaged, needs_replay, unsupported
from blockhaul.filesystems.mapped import read_at
from blockhaul.volumes.base import Volume

OFFSET = 1024
EXTENTS, WIDE = 0x40, 0x80
_RECOVER, _META_BG, _OWN_SEED = 0x4, 0x10, 0x2000
# Also file types, MMP, flex_bg, ea_inode, large_dir, inline_data, encrypt and casefold.
_KNOWN = _META_BG | EXTENTS | WIDE | _OWN_SEED | 0x2 | 0x700 | 0x3C000
_JOURNAL, _SPARSE_SUPER2 = 0x4, 0x200
_SPARSE_SUPER, _CHECKSUMS = 0x1, 0x400
_CLEAN, _ERRORS = 1, 2


class Superblock:
    def __init__(self, volume: Volume, warn: Note) -> None:
        self._volume = volume
        self._raw = raw = read_at(volume, OFFSET, 1024)
        self._compatible, self._features, self._read_only = struct.unpack_from("<3I", raw, 0x5C)
        self.seed: int | None = None
        """Of its checksums, if it has any."""
        if self._read_only & _CHECKSUMS:
            if crc32c(0xFFFFFFFF, raw):
                raise damaged("the superblock fails its checksum")
            from_uuid = crc32c(0xFFFFFFFF, raw[0x68:0x78])
            self.seed = self._field(0x270) if self._features & _OWN_SEED else from_uuid
        if self._features & _RECOVER:
            raise needs_replay("it was mounted when it was backed up, and its journal needs replay")
        if unknown := self._features & ~_KNOWN:
            raise unsupported(f"it has the ext4 features {unknown:#x}")

        is_wide = self._features & WIDE
        self.block_shift = self._field(0x18)
        self.block_size = 1024 << min(self.block_shift, 7)
        self.inode_size = self._field(0x58, 2) if self._field(0x4C) else 128
        self.inode_count = self._field(0)
        self.first_descriptors = max(2 * OFFSET, self.block_size)
        self._per_group = self._field(0x28)
        self._descriptor_size = self._field(0xFE, 2) if is_wide else 32
        sizes = 32 <= self._descriptor_size <= 1024 and 128 <= self.inode_size <= self.block_size
        if not (sizes and self._per_group and self.block_shift < 7):
            raise damaged("the superblock is impossible")
        blocks = self._field(4) | (self._field(0x150) << 32 if is_wide else 0)
        check_fits(volume, blocks * self.block_size)

        state = self._field(0x3A, 2)
        if state & _ERRORS or not (state & _CLEAN or self._compatible & _JOURNAL):
            warn("an ext filesystem is marked as needing e2fsck; check the files that come from it")

    def read_inode(self, number: int) -> bytes:
        if not 0 < number <= self.inode_count:
            raise damaged(f"there is no inode {number}")
        group, index = divmod(number - 1, self._per_group)
        descriptor = read_at(self._volume, self._descriptor_offset(group), self._descriptor_size)
        table = int.from_bytes(descriptor[8:12] + descriptor[40:44], "little")
        offset = table * self.block_size + index * self.inode_size
        return read_at(self._volume, offset, self.inode_size)

    def _descriptor_offset(self, group: int) -> int:
        per_block = self.block_size // self._descriptor_size
        block, index = divmod(group, per_block)
        if not self._features & _META_BG or block < max(1, self._field(0x104)):
            return self.first_descriptors + group * self._descriptor_size
        first = block * per_block  # an even group, and so no power of 3, 5 or 7
        if self._compatible & _SPARSE_SUPER2:
            has_superblock = first in (self._field(0x24C), self._field(0x250))
        else:
            has_superblock = not self._read_only & _SPARSE_SUPER
        place = self._field(0x14) + first * self._field(0x20) + has_superblock
        return place * self.block_size + index * self._descriptor_size

    def _field(self, offset: int, length: int = 4) -> int:
        return int.from_bytes(self._raw[offset : offset + length], "little")

"""The superblock of XFS: whether it can be read, and where its blocks are."""

import struct

from blockhaul.filesystems.base import check_fits, damaged, needs_replay, unsupported
from blockhaul.filesystems.mapped import MappedVolume, Run, part, read_at
from blockhaul.filesystems.xfs_blocks import verify
from blockhaul.filesystems.xfs_log import is_settled
from blockhaul.volumes.base import Volume

_QUOTAS, _DIRECTORIES_V2 = 0x40, 0x2000
_TYPES_V4, _TYPES, _NEEDS_REPAIR = 0x200, 0x1, 0x10
# File types, sparse inodes, meta_uuid, bigtime, nrext64, exchange, parent pointers and metadir.
_KNOWN = 0x1EF
_MOST_GROUPS = 1 << 20


class Superblock:
    def __init__(self, volume: Volume) -> None:
        self._raw = raw = read_at(volume, 0, 512)
        self.block_size, blocks, log_start, self.root = struct.unpack_from(">IQ32xQQ", raw, 4)
        group_blocks, groups, log_blocks = struct.unpack_from(">II4xI", raw, 84)
        version, sector_size, self.inode_size = struct.unpack_from(">3H", raw, 100)
        block_bits, self._group_bits = raw[120], raw[124]
        self.has_checksums = version & 0xF == 5
        if self.has_checksums:
            verify(read_at(volume, 0, max(512, sector_size)), 224, "the superblock")
        if version & 0xF not in (4, 5) or not version & _DIRECTORIES_V2:
            raise unsupported(f"it is XFS of the version {version:#x}")
        features = int.from_bytes(raw[216:220]) if self.has_checksums else 0
        if features & _NEEDS_REPAIR or raw[126]:
            raise damaged("it is marked as unfinished")
        if unknown := features & ~_KNOWN:
            raise unsupported(f"it has the XFS features {unknown:#x}")
        self.has_types = bool(features & _TYPES or int.from_bytes(raw[200:204]) & _TYPES_V4)
        self.directory_block_size = self.block_size << raw[192]
        if not (
            512 <= self.block_size == 1 << block_bits <= self.directory_block_size <= 1 << 16
            and 256 <= self.inode_size <= self.block_size
            and 0 < group_blocks <= 1 << self._group_bits < 1 << 31
            and groups == -(-blocks // group_blocks) <= _MOST_GROUPS
        ):
            raise damaged("the superblock is impossible")
        check_fits(volume, size := blocks << block_bits)

        step, length = self.block_size << self._group_bits, group_blocks << block_bits
        runs = (
            Run(group * step, min(length, size - group * length), volume, group * length)
            for group in range(groups)
        )
        self.spread = MappedVolume(groups * step, runs)
        """With each group padded to a power of two, as block and inode numbers count."""

        if not log_start:
            raise unsupported("its journal is on another device")
        if (log := part(self.spread, log_start << block_bits, log_blocks << block_bits)).size < 512:
            raise damaged("it has no journal")
        if not is_settled(log):
            raise needs_replay("it was mounted when it was backed up, and its journal needs replay")

    def for_library(self) -> bytes:
        """That of the first group of `spread` alone, without features that it need not know."""
        shown = bytearray(self._raw)
        struct.pack_into(">II", shown, 84, 1 << self._group_bits, 1)
        shown[101] &= ~_QUOTAS
        struct.pack_into(">II", shown, 216, 0, 0)
        return bytes(shown)

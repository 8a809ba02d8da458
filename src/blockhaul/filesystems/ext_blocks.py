"""What libfsext reads wrongly: names that are not UTF-8, long xattrs, holes in ext2's maps."""

import struct
from collections.abc import Callable, Iterator

from blockhaul.filesystems import acls
from blockhaul.filesystems.base import Note, damaged
from blockhaul.filesystems.mapped import Run, read_at
from blockhaul.trees.base import Xattrs
from blockhaul.volumes.base import Volume

XATTR_MAGIC = b"\0\0\x02\xea"
INLINE_DATA = b"system.data"
_PREFIXES = {
    1: b"user.",
    2: acls.ACLS[0],
    3: acls.ACLS[1],
    4: b"trusted.",
    6: b"security.",
    7: b"system.",
}
_ENCRYPTION = 9
_MOST_XATTR = 1 << 16


def directory_entries(block: bytes) -> Iterator[tuple[bytes, int]]:
    place = 0
    while place < len(block):
        number, length, name_length = struct.unpack_from("<IHB", block, place)
        length = 1 << 16 if length == 0xFFFF else length
        if length % 4 or not 8 + name_length <= length <= len(block) - place:
            raise damaged("a directory entry is impossible")
        if number and (name := block[place + 8 : place + 8 + name_length]) not in (b".", b".."):
            yield name, number
        place += length


def is_index(block: bytes) -> bool:
    """A block of a directory's hash tree passes for free space, or for `.` and a long `..`."""
    number, length, second_length = struct.unpack_from("<IH10xH", block)
    is_root = (length, second_length, block[20:23]) == (12, len(block) - 12, b"..\0")
    return is_root or (number, length) == (0, min(len(block), 0xFFFF))


def xattrs_in(area: bytes, place: int, content: Callable[[int], Volume], note: Note) -> Xattrs:
    """Their entries start at `place`. A long value is the content of an inode of its own."""
    found = {}
    while any(area[place : place + 4]):
        length, prefix, start, inode, size = struct.unpack_from("<BBHII", area, place)
        name = area[place + 16 : place + 16 + length]
        place += 16 + length + -length % 4
        if size > _MOST_XATTR or (size and not inode and start + size > len(area)):
            raise damaged("an xattr is impossible")
        value = read_at(content(inode), 0, size) if inode else area[start : start + size]
        if prefix in _PREFIXES:
            name = _PREFIXES[prefix] + name
            found[name] = acls.from_ext(value) if name in acls.ACLS else value
        elif prefix != _ENCRYPTION:
            note(f"it has an xattr of the unknown class {prefix}")
    return found


def indirect_runs(volume: Volume, block_size: int, pointers: bytes, size: int) -> Iterator[Run]:
    """Of a file that has no extents, but 12 blocks and then three trees of them."""
    fanout = block_size // 4

    def blocks(pointer: int, depth: int, first: int) -> Iterator[tuple[int, int]]:
        if not pointer or first * block_size >= size:
            return
        if not depth:
            yield first * block_size, pointer * block_size
            return
        below = struct.unpack(f"<{fanout}I", read_at(volume, pointer * block_size, block_size))
        for index, each in enumerate(below):
            yield from blocks(each, depth - 1, first + index * fanout ** (depth - 1))

    run, first = Run(0, 0, volume, 0), 0
    for index, pointer in enumerate(struct.unpack("<15I", pointers)):
        depth = max(0, index - 11)
        for offset, start in blocks(pointer, depth, first):
            if (offset, start) == (run.offset + run.length, run.start + run.length):
                run = Run(run.offset, run.length + block_size, volume, run.start)
            else:
                yield run
                run = Run(offset, block_size, volume, start)
        first += fanout**depth
    yield run

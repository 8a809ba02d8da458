"""What libfsxfs does not do: checksums, names that are not UTF-8, and long symbolic links."""

import struct
from collections.abc import Iterator

from blockhaul.filesystems.base import blanked, crc32c, damaged

_CHECKSUM_BY_MAGIC = {b"BMA3": 64, b"IAB3": 52}
_XATTR_MAGICS = (b"\x3b\xee", b"\x3e\xbe")
_HEADER_BY_MAGIC = {b"XD2B": 16, b"XD2D": 16, b"XDB3": 64, b"XDD3": 64}
_WITH_INDEX = (b"XD2B", b"XDB3")
_LINK_HEADER = 56


def verify(data: bytes, place: int, what: str) -> None:
    checksum = crc32c(0xFFFFFFFF, blanked(data, place, 4)) ^ 0xFFFFFFFF
    if checksum != int.from_bytes(data[place : place + 4], "little"):
        raise damaged(f"{what} fails its checksum")


def verify_tree_block(block: bytes) -> None:
    """The library refuses a block with any other magic."""
    if block[:4] in _CHECKSUM_BY_MAGIC:
        verify(block, _CHECKSUM_BY_MAGIC[block[:4]], "a block of a B-tree")
    elif block[8:10] in _XATTR_MAGICS:
        verify(block, 12, "a block of xattrs")


def short_entries(fork: bytes, *, has_types: bool) -> Iterator[tuple[bytes, int]]:
    """Of a directory that fits in its inode."""
    count, wide = struct.unpack_from("BB", fork)
    number = struct.Struct(">Q" if wide else ">I")
    place = 2 + number.size
    for _ in range(count):
        end = place + 3 + struct.unpack_from("B", fork, place)[0]
        yield fork[place + 3 : end], number.unpack_from(fork, end + has_types)[0]
        place = end + has_types + number.size


def block_entries(block: bytes, *, has_types: bool) -> Iterator[tuple[bytes, int]]:
    if (place := _HEADER_BY_MAGIC.get(block[:4])) is None:
        raise damaged("a directory has a block of something else")
    if place == _HEADER_BY_MAGIC[b"XDD3"]:
        verify(block, 4, "a directory")
    end = len(block)
    if block[:4] in _WITH_INDEX:
        end -= 8 + 8 * int.from_bytes(block[-8:-4])
    while place < end:
        mark, length = struct.unpack_from(">HH", block, place)
        if mark != 0xFFFF:  # or else it is free
            number, name_length = struct.unpack_from(">QB", block, place)
            length = (11 + name_length + has_types + 7) & -8
            if (name := block[place + 9 : place + 9 + name_length]) not in (b".", b".."):
                yield name, number
        # Each ends with its own offset.
        if not length or block[place + length - 2 : place + length] != place.to_bytes(2):
            raise damaged("a directory entry is impossible")
        place += length
    if place != end:
        raise damaged("a directory entry is impossible")


def link_part(extent: bytes) -> bytes:
    """Where there are checksums, each extent of a long symbolic link has a header."""
    verify(extent, 12, "a symbolic link")
    return extent[_LINK_HEADER : _LINK_HEADER + int.from_bytes(extent[8:12])]

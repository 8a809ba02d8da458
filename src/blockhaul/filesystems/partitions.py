"""MBR and GPT partition tables. Partitions are numbered as Linux numbers them."""

import struct
import zlib
from collections.abc import Iterator

from blockhaul.filesystems.base import Note, blanked
from blockhaul.filesystems.mapped import part, peek
from blockhaul.filesystems.signatures import kind_of
from blockhaul.runtime.buffers import MIB
from blockhaul.trees.base import UnreadableError
from blockhaul.volumes.base import Volume

_SECTOR_SIZES = (512, 4096)
_PROTECTIVE = 0xEE
_EXTENDED = (0x05, 0x0F, 0x85)
_MOST_PARTITIONS = 256

_Slot = tuple[int, int, int]
"""A type, a first sector and a count."""


def read_partitions(disk: Volume, warn: Note) -> dict[int, Volume]:
    """Empty if there is no table."""
    slots = _slots(disk, 0)
    if any(kind == _PROTECTIVE for kind, _, _ in slots.values()):
        return _gpt(disk, warn)
    # An MBR does not say how long a sector is.
    for sector in _SECTOR_SIZES:
        found = dict(_mbr(disk, slots, sector))
        if any(map(kind_of, found.values())):
            return found
    return {} if kind_of(disk) else dict(_mbr(disk, slots, _SECTOR_SIZES[0]))


def _slots(disk: Volume, offset: int) -> dict[int, _Slot]:
    """A filesystem's boot sector has the same mark, and code or zeros in place of the slots."""
    sector = peek(disk, offset, 512)
    slots = list(struct.iter_unpack("<B3xB3xII", sector[446:510]))
    if sector[510:] != b"\x55\xaa" or any(slot[0] & 0x7F for slot in slots):
        return {}
    return {number: slot[1:] for number, slot in enumerate(slots, 1) if all(slot[1:])}


def _mbr(disk: Volume, slots: dict[int, _Slot], sector: int) -> Iterator[tuple[int, Volume]]:
    logical = 5
    for number, (kind, first, count) in slots.items():
        if kind not in _EXTENDED:
            yield number, part(disk, first * sector, count * sector)
            continue
        tables = [first]
        for table in tables:
            for inner, start, length in _slots(disk, table * sector).values():
                if inner not in _EXTENDED:
                    yield logical, part(disk, (table + start) * sector, length * sector)
                    logical += 1
                elif first + start not in tables and len(tables) < _MOST_PARTITIONS:
                    tables.append(first + start)


def _gpt(disk: Volume, warn: Note) -> dict[int, Volume]:
    for is_spare in False, True:
        for sector in _SECTOR_SIZES:
            place = disk.size // sector - 1 if is_spare else 1
            if (found := _gpt_at(disk, place, sector)) is not None:
                if is_spare:
                    warn("the disk's first GPT is damaged, so its second is used")
                return found
    raise UnreadableError(
        "both copies of its GPT are damaged; use an older snapshot, or restore all of the disk"
    )


def _gpt_at(disk: Volume, place: int, sector: int) -> dict[int, Volume] | None:
    header = peek(disk, place * sector, 512)
    magic, length, checksum, own = struct.unpack_from("<8s4xII4xQ", header)
    table, count, size, table_checksum = struct.unpack_from("<QIII", header, 72)
    if (magic, own, checksum) != (b"EFI PART", place, zlib.crc32(blanked(header, 16, 4)[:length])):
        return None
    if size < 128 or count * size > MIB:
        return None
    if zlib.crc32(entries := peek(disk, table * sector, count * size)) != table_checksum:
        return None
    found = {}
    for index in range(count):
        kind, first, last = struct.unpack_from("<16s16xQQ", entries, index * size)
        if any(kind):
            found[index + 1] = part(disk, first * sector, (last + 1 - first) * sector)
    return found

"""Where each content lies. It is kept as packed records, as objects would take ten times more.

A content's key is its letter, or a zero, and then its hash.
"""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from blockhaul.importers.kopia.parsing import damaged, unsupported

_HEADER = struct.Struct(">BBHI")
_HEADER_V2 = struct.Struct(">IBI")
_RECORD = struct.Struct("<IIIIi")  # follows the key
_DELETED = 1 << 31  # in the offset
_NOT_COMPRESSED = -1
_LATEST = (1 << 32) - 1
_MANIFEST = ord("m")
_PACK_ID = re.compile(rb"[0-9A-Za-z_-]*")  # so that none leads out of the store

# The key, time, pack number, offset, stored length, and length once decompressed.
_Row = tuple[bytes, int, int, int, int, int]


class Entry(NamedTuple):
    """Of two for one content, the greater counts."""

    time: int
    is_live: bool
    pack: str
    offset: int
    length: int
    expanded_length: int | None  # None if it is not compressed


class Index:
    """Once filled, safe to read from many threads."""

    def __init__(self, hash_size: int) -> None:
        self._key_size = 1 + hash_size
        # By the first two bytes of the hash, which leaves few enough to search through.
        self._buckets: defaultdict[bytes, bytearray] = defaultdict(bytearray)
        self._packs: list[str] = []
        self._pack_numbers: dict[bytes, int] = {}
        self._manifests: set[bytes] = set()

    def add(self, data: bytes, what: str) -> None:
        try:
            for key, time, pack, offset, length, expanded in self._rows(data, what):
                record = _RECORD.pack(min(time, _LATEST), pack, offset, length, expanded)
                self._buckets[key[1:3]] += key + record
                if key[0] == _MANIFEST:
                    self._manifests.add(key)
        except (struct.error, IndexError, ValueError) as error:
            raise damaged(what, error) from None

    def find(self, key: bytes) -> Entry | None:
        """Deleted contents too: snapshots may still use them, and Kopia reads them."""
        if len(key) != self._key_size or not (bucket := self._buckets.get(key[1:3])):
            return None
        entries, at = [], -1
        while (at := bucket.find(key, at + 1)) >= 0:
            if at % (len(key) + _RECORD.size) == 0:
                time, pack, offset, length, expanded = _RECORD.unpack_from(bucket, at + len(key))
                place = self._packs[pack], offset % _DELETED, length
                size = None if expanded == _NOT_COMPRESSED else expanded
                entries.append(Entry(time, offset < _DELETED, *place, size))
        return max(entries, key=lambda entry: entry[:3], default=None)

    def manifests(self) -> list[bytes]:
        """The live ones, in the order in which they are stored."""
        found = ((self.find(key), key) for key in self._manifests)
        return [
            key for *_, key in sorted((e.pack, e.offset, k) for e, k in found if e and e.is_live)
        ]

    def _rows(self, data: bytes, what: str) -> Iterator[_Row]:
        version, key_size, entry_size, count = _HEADER.unpack_from(data)
        if version not in (1, 2):
            raise unsupported(f"index version {version}, which {what} has")
        if not count:
            return iter(())
        if key_size != self._key_size or entry_size < (20 if version == 1 else 16):
            raise ValueError("its records have the wrong size")
        start = _HEADER.size + (_HEADER_V2.size if version == 2 else 0)
        end = start + count * (key_size + entry_size)
        if end > len(data):
            raise ValueError("it is cut short")
        places = range(start, end, key_size + entry_size)
        return self._rows_v1(data, places) if version == 1 else self._rows_v2(data, places, what)

    def _rows_v1(self, data: bytes, places: range) -> Iterator[_Row]:
        layout = struct.Struct(f">{self._key_size}sHIxBIII")
        for at in places:
            key, high, low, name_size, name_at, offset, length = layout.unpack_from(data, at)
            pack = self._number(data, name_size, name_at)
            yield key, high << 32 | low, pack, offset, length, _NOT_COMPRESSED

    def _rows_v2(self, data: bytes, places: range, what: str) -> Iterator[_Row]:
        pack_count, format_count, base_time = _HEADER_V2.unpack_from(data, _HEADER.size)
        formats_at = places.stop + 5 * pack_count
        names = struct.iter_unpack(">BI", data[places.stop : formats_at])
        packs = [self._number(data, size, at) for size, at in names]
        formats = list(struct.iter_unpack(">IxB", data[formats_at : formats_at + 6 * format_count]))
        if any(key_id for _, key_id in formats):
            raise unsupported(f"second encryption key, which {what} uses")
        layout = struct.Struct(f">{self._key_size}sIIBHBHHBBB")
        for at in places:
            # The last three bytes are left out when no record needs them.
            fields = layout.unpack_from(data[at : at + places.step] + b"\0\0\0")
            key, age, offset, full_high, full, high, length, pack, form, pack_high, top = fields
            length |= high << 16 | (top & 15) << 24
            full = full | full_high << 16 | top >> 4 << 24 if formats[form][0] else _NOT_COMPRESSED
            yield key, base_time + age, packs[pack | pack_high << 16], offset, length, full

    def _number(self, data: bytes, size: int, at: int) -> int:
        name = data[at : at + size]
        if (number := self._pack_numbers.get(name)) is None:
            if len(name) != size or not _PACK_ID.fullmatch(name):
                raise ValueError(f"{name!r} is not the id of a pack")
            number = self._pack_numbers[name] = len(self._packs)
            self._packs.append(name.decode())
        return number

"""Whether an XFS log holds anything to replay.

The log is a ring of sectors, each stamped with the number of its lap. Unmounting ends it with a
mark. Freezing or idling does not, but leaves only copies of the superblock after its tail.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterator

from blockhaul.filesystems.mapped import read_at
from blockhaul.volumes.base import Volume

_SECTOR = 512
_MAGIC = b"\xfe\xed\xba\xbe"
_MOST_RECORD = 8 + 512  # sectors
_HEADER_COVERS = 32 << 10
_MOST_IDLE_RECORDS = 16
_START, _COMMIT, _UNMOUNT = 0x1, 0x2, 0x20
_BUFFER_ITEM = (b"\x3c\x12", b"\x12\x3c")  # items are in the byte order of their machine
_TRANSACTION = (b"NART", b"TRAN")

_Operation = tuple[int, bytes]
"""Flags and data."""


def is_settled(log: Volume) -> bool:
    ring = _Ring(log)
    if not (lap := ring.lap_at(0)):
        return not ring.lap_at(ring.count - 1)  # it was never written
    # Positions count sectors from the start of lap 0.
    head = lap * ring.count + bisect_left(
        range(ring.count), True, key=lambda at: ring.lap_at(at) != lap
    )
    before = range(head - 1, head - 1 - _MOST_RECORD, -1)
    last = next((at for at in before if ring.sector(at).startswith(_MAGIC)), None)
    if last is None or (record := ring.record(last)) is None or record[1] != head:
        return False
    if [flags for flags, _ in record[0]] == [_UNMOUNT]:
        return True
    tail_lap, tail = struct.unpack_from(">II", ring.sector(last), 24)
    position = tail_lap * ring.count + tail
    for _ in range(_MOST_IDLE_RECORDS):
        if (record := ring.record(position)) is None or not all(map(_is_idle, record[0])):
            return False
        if (position := record[1]) == head:
            return True
    return False


def _is_idle(operation: _Operation) -> bool:
    """Each change has an item that names it, so data is never met alone."""
    flags, data = operation
    if flags:
        return flags in (_START, _COMMIT, _UNMOUNT)
    is_of_superblock = data[:2] in _BUFFER_ITEM and not any(data[8:16])
    return is_of_superblock or data[:4] in (*_TRANSACTION, b"XFSB")


class _Ring:
    def __init__(self, log: Volume) -> None:
        self._log = log
        self.count = log.size // _SECTOR

    def sector(self, position: int) -> bytes:
        return read_at(self._log, position % self.count * _SECTOR, _SECTOR)

    def lap_at(self, position: int) -> int:
        sector = self.sector(position)
        return int.from_bytes(sector[4:8] if sector.startswith(_MAGIC) else sector[:4])

    def record(self, position: int) -> tuple[list[_Operation], int] | None:
        """Its operations and where the next starts. None if it is torn, or too long to be idle."""
        header = self.sector(position)
        magic, lap, version, length, count = struct.unpack_from(">4sIII24xI", header)
        if (magic, lap) != (_MAGIC, position // self.count) or length > _MOST_RECORD * _SECTOR:
            return None
        buffer_size = int.from_bytes(header[320:324]) if version & 2 else 0
        first = position + max(1, -(-buffer_size // _HEADER_COVERS))
        end = first + -(-length // _SECTOR)
        # The stamps took the place of each sector's first word, which the header keeps.
        words = [header[place : place + 4] for place in range(44, 300, 4)]
        body = b"".join(
            word + self.sector(at)[4:] for word, at in zip(words, range(first, end), strict=False)
        )
        operations = list(_operations(body, count))
        return (operations, end) if len(operations) == count else None


def _operations(body: bytes, count: int) -> Iterator[_Operation]:
    place = 0
    for _ in range(count):
        if place + 12 > len(body):
            return
        length, flags = struct.unpack_from(">IxB", body, place + 4)
        yield flags, body[place + 12 : place + 12 + length]
        place += 12 + length

"""Which grains of a disk have left the snapshot: a bitmap, whose bits are only ever set.

The durable copy gets a bit only after the grain's data is durable. So whatever part of a save a
power cut lets through, it is true. A second copy gets each bit at once and is never synced: it
outlives a killed process, and counts only in the boot that wrote it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from blockhaul.runtime.buffers import KIB
from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.base import Extent, Volume, WritableVolume

GRAIN = 4 * KIB
_PAGE = 4 * KIB  # of the bitmap, held as one number
_BITS = 8 * _PAGE
_FULL = (1 << _BITS) - 1


def map_size(size: int) -> int:
    """Of either copy. Its last page is for the boot's id."""
    return (-(-size // (GRAIN * _BITS)) + 1) * _PAGE


def boot_id() -> bytes:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:
        return b""


class Grains:
    """Safe to call from many threads, and `save` from one at a time."""

    def __init__(self, size: int, durable: WritableVolume, recent: WritableVolume | None) -> None:
        self._durable = durable
        self._recent = recent
        self._label_at = map_size(size) - _PAGE
        self._lock = threading.Lock()
        durable.flush()  # a killed process may have written what it had not synced yet
        self._pages = dict(self._read(durable))
        self._unsaved: set[int] = set()
        if recent is not None:
            self._recover(recent)

    def runs(self, offset: int, length: int) -> Iterator[tuple[Extent, bool]]:
        """The whole range in order, in parts whose grains are all set or all clear."""
        start, end, state = offset, offset + length, False
        for first, is_set in self._changes(offset, length):
            if is_set != state:
                if (edge := first * GRAIN) > start:
                    yield Extent(start, edge - start), state
                    start = edge
                state = is_set
        if start < end:
            yield Extent(start, end - start), state

    def missing(self, offset: int, length: int) -> list[Extent]:
        return [extent for extent, is_set in self.runs(offset, length) if not is_set]

    def count_missing(self, size: int) -> int:
        return sum(extent.length for extent, is_set in self.runs(0, size) if not is_set)

    def add(self, offset: int, length: int) -> None:
        """Set the grains that a range touches. All their data must have been written."""
        for number, low, count in _pages_of(offset, length):
            with self._lock:
                old = self._pages.get(number, 0)
                if (new := old | (1 << count) - 1 << low) == old:
                    continue
                if self._recent is not None:
                    first, end = low // 8, -(-(low + count) // 8)
                    part = new >> 8 * first & (1 << 8 * (end - first)) - 1
                    data = memoryview(part.to_bytes(end - first, "little"))
                    self._recent.write(data, number * _PAGE + first)
                self._pages[number] = _FULL if new == _FULL else new
                self._unsaved.add(number)

    def save(self, flush_data: Callable[[], None]) -> None:
        with self._lock:
            pages = {number: self._pages[number] for number in sorted(self._unsaved)}
            self._unsaved.clear()
        try:
            flush_data()
        except Exception:
            self._disown_recent()
            raise
        for number, bits in pages.items():
            self._durable.write(memoryview(bits.to_bytes(_PAGE, "little")), number * _PAGE)
        if pages:
            self._durable.flush()

    def _changes(self, offset: int, length: int) -> Iterator[tuple[int, bool]]:
        """Grains at which a run may begin, with their state."""
        for number, low, count in _pages_of(offset, length):
            mask = (1 << count) - 1
            bits, first = self._pages.get(number, 0) >> low & mask, number * _BITS + low
            if bits in (0, mask):
                yield first, bool(bits)
                continue
            digits, position = f"{bits:0{count}b}"[::-1], 0
            while position >= 0:
                is_set = digits[position] == "1"
                yield first + position, is_set
                position = digits.find("0" if is_set else "1", position)

    def _read(self, copy: Volume) -> Iterator[tuple[int, int]]:
        page = bytearray(_PAGE)
        for extent in copy.extents(0, self._label_at):
            for number in range(extent.offset // _PAGE, -(-extent.end // _PAGE)):
                copy.read_into(memoryview(page), number * _PAGE)
                if bits := int.from_bytes(page, "little"):
                    yield number, _FULL if bits == _FULL else bits

    def _recover(self, recent: WritableVolume) -> None:
        boot, label = boot_id(), bytearray(_PAGE)
        recent.read_into(memoryview(label), self._label_at)
        if not boot or label.rstrip(b"\0") != boot:
            recent.zero(0, recent.size)
            recent.write(memoryview(boot), self._label_at)
            return
        for number, bits in self._read(recent):
            if bits & ~(old := self._pages.get(number, 0)):
                self._pages[number] = old | bits
                self._unsaved.add(number)

    def _disown_recent(self) -> None:
        """It may name data that was never written back."""
        if self._recent is not None:
            with contextlib.suppress(VolumeError):
                self._recent.write(memoryview(bytes(_PAGE)), self._label_at)


def _pages_of(offset: int, length: int) -> Iterator[tuple[int, int, int]]:
    """The grains that a range touches: a page, the first bit in it, and how many."""
    first, end = offset // GRAIN, -(-(offset + length) // GRAIN) if length else 0
    while first < end:
        number, low = divmod(first, _BITS)
        count = min(end - first, _BITS - low)
        yield number, low, count
        first += count

"""Volumes that are made of parts of others: partitions, logical volumes and files."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from blockhaul.filesystems.base import damaged
from blockhaul.runtime.buffers import fill_zeros
from blockhaul.volumes.base import Extent, Volume


class Run(NamedTuple):
    """`length` bytes at `offset` are those of `source` at `start`."""

    offset: int
    length: int
    source: Volume
    start: int


class MappedVolume(Volume):
    """Runs come in order. What lies between them is a hole, and what lies past `size` is cut."""

    holes_are_certain = True

    def __init__(self, size: int, runs: Iterable[Run]) -> None:
        self.size = size
        self._runs: list[Run] = []
        for run in runs:
            if (length := min(run.length, size - run.offset)) <= 0:
                continue
            if run.start + length > run.source.size:
                raise damaged("data lies past the end of its disk")
            self._runs.append(run._replace(length=length))
        self._ends = [run.offset + run.length for run in self._runs]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        done = 0
        for first, length, source, start in self._within(offset, len(buffer)):
            fill_zeros(buffer[done : first - offset])
            done = first - offset + length
            source.read_into(buffer[first - offset : done], start)
        fill_zeros(buffer[done:])

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        return (Extent(run.offset, run.length) for run in self._within(offset, length))

    def data_size(self) -> int:
        return sum(run.length for run in self._runs)

    def _within(self, offset: int, length: int) -> Iterator[Run]:
        for index in range(bisect_right(self._ends, offset), len(self._runs)):
            run = self._runs[index]
            first, end = max(run.offset, offset), min(self._ends[index], offset + length)
            if first >= end:
                return
            yield Run(first, end - first, run.source, run.start + first - run.offset)


class StripedVolume(Volume):
    def __init__(self, stripes: Sequence[Volume], width: int) -> None:
        self.size = sum(stripe.size for stripe in stripes)
        self._stripes = stripes
        self._width = width

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            chunk, within = divmod(offset, self._width)
            row, column = divmod(chunk, len(self._stripes))
            part = buffer[: self._width - within]
            self._stripes[column].read_into(part, row * self._width + within)
            buffer, offset = buffer[len(part) :], offset + len(part)


class BytesVolume(Volume):
    def __init__(self, data: bytes) -> None:
        self.size = len(data)
        self._data = data

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = self._data[offset : offset + len(buffer)]


def part(volume: Volume, start: int, length: int) -> Volume:
    """As much of the range as exists."""
    length = max(0, min(length, volume.size - start))
    return MappedVolume(length, [Run(0, length, volume, start)])


def read_at(volume: Volume, offset: int, length: int) -> bytes:
    if offset < 0 or offset + length > volume.size:
        raise damaged("metadata lies past the end of its disk")
    volume.read_into(memoryview(data := bytearray(length)), offset)
    return bytes(data)


def peek(volume: Volume, offset: int, length: int) -> bytes:
    """Zeros, if the volume is too small."""
    is_inside = 0 <= offset <= volume.size - length
    return read_at(volume, offset, length) if is_inside else bytes(length)


def blocks_of(volume: Volume, block_size: int) -> Iterator[bytes]:
    """Those that start in no hole."""
    for extent in volume.extents(0, volume.size):
        for offset in range(extent.offset + -extent.offset % block_size, extent.end, block_size):
            yield read_at(volume, offset, block_size)

"""The interface of a volume. Every method is safe to call from many threads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from blockhaul.runtime.buffers import fill_zeros

MAX_VOLUME_SIZE = 1 << 60


class Extent(NamedTuple):
    """A range of bytes."""

    offset: int
    length: int

    @property
    def end(self) -> int:
        return self.offset + self.length


Read = Callable[[memoryview, int], None]


class Volume(ABC):
    """Only `size` and `read_into` are required."""

    size: int

    holes_are_certain: bool = False
    """Whether `extents` and `read_into` cannot disagree, so that even a check may skip holes."""

    least_read: int = 4096
    """A rate limit cuts reads no shorter than this power of two."""

    @abstractmethod
    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill all of `buffer`, which lies within the volume, or raise VolumeError."""

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        """The parts of a range that may hold data, in order. The rest reads as zeros."""
        if length:
            yield Extent(offset, length)

    def data_size(self) -> int:
        """A quick estimate of the bytes that are not holes."""
        return self.size

    def instant_reader(self, offset: int, length: int) -> Read | None:
        """A `read_into` for a range that is in memory, where reading ahead would only cost CPU."""
        return None


class WritableVolume(Volume):
    @abstractmethod
    def write(self, data: memoryview, offset: int) -> None: ...

    @abstractmethod
    def zero(self, offset: int, length: int) -> None:
        """Make a range read as zeros, freeing its space where that can be done."""

    @abstractmethod
    def flush(self) -> None:
        """Return once all that was written is durable."""

    def compare_and_write(self, expected: memoryview, data: memoryview, offset: int) -> bool:
        """Write `data` if the range holds `expected`.

        The caller keeps its own writers out. Storage that others share does this in one step.
        """
        found = bytearray(len(expected))
        self.read_into(memoryview(found), offset)
        if is_equal := found == expected:
            self.write(data, offset)
        return is_equal


class ResizedVolume(Volume):
    """Another volume, cut short or continued with zeros."""

    def __init__(self, inner: Volume, size: int) -> None:
        self._inner = inner
        self.size = size
        self.holes_are_certain = inner.holes_are_certain
        self.least_read = inner.least_read

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if real := self._real_length(offset, len(buffer)):
            self._inner.read_into(buffer[:real], offset)
        fill_zeros(buffer[real:])

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        if real := self._real_length(offset, length):
            yield from self._inner.extents(offset, real)

    def data_size(self) -> int:
        return min(self.size, self._inner.data_size())

    def instant_reader(self, offset: int, length: int) -> Read | None:
        is_real = self._real_length(offset, length) == length
        return self._inner.instant_reader(offset, length) if is_real else None

    def _real_length(self, offset: int, length: int) -> int:
        return max(0, min(length, self._inner.size - offset))

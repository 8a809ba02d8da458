"""Which parts of a volume a tracker has named. Its size is bounded, however many ranges come."""

from collections.abc import Iterator

from blockhaul.api import Extent, UntrackedError

_MOST_CELLS = 1 << 22


class Marks:
    """Ranges are widened to cells: blocks, or on a huge volume several of them."""

    def __init__(self, size: int, block_size: int) -> None:
        self.size = size
        self._cell = block_size
        while size > self._cell * _MOST_CELLS:
            self._cell *= 2
        self._cells = bytearray(-(-size // self._cell))

    def add(self, offset: int, length: int) -> None:
        first, last = self._cells_of(offset, length)
        self._cells[first:last] = b"\1" * (last - first)

    def fit(self, capacity: int) -> None:
        """A PVC may be larger than the snapshot that it was made from. Nothing is known of that."""
        if not 0 < capacity <= self.size:
            # With a header of LUKS in front, for one, every offset would be wrong.
            raise UntrackedError(
                f"the snapshot is said to have {capacity} bytes, and its device has {self.size}"
            )
        self.add(capacity, self.size - capacity)

    def marked(self, offset: int, length: int) -> Iterator[Extent]:
        return self._runs(1, offset, length)

    def unmarked(self, offset: int, length: int) -> Iterator[Extent]:
        return self._runs(0, offset, length)

    def _runs(self, value: int, offset: int, length: int) -> Iterator[Extent]:
        (at, last), end = self._cells_of(offset, length), min(offset + length, self.size)
        while (first := self._cells.find(value, at, last)) >= 0:
            if (at := self._cells.find(1 - value, first, last)) < 0:
                at = last
            start = max(offset, first * self._cell)
            yield Extent(start, min(end, at * self._cell) - start)

    def _cells_of(self, offset: int, length: int) -> tuple[int, int]:
        end = min(offset + length, self.size)
        return (offset // self._cell, -(-end // self._cell)) if offset < end else (0, 0)

"""A snapshot under a volume that takes the writes: an overlay's file, or a restore's target.

A grain is read from above once it is set, and is set only when all of it is there.
"""

from collections.abc import Iterator
from uuid import UUID

from blockhaul.export.grains import GRAIN, Grains
from blockhaul.export.volume_disk import VolumeDisk
from blockhaul.volumes.base import Extent, Read, Volume, WritableVolume


class Layers(WritableVolume):
    """Its caller keeps a change to a grain apart from all other requests for that grain."""

    def __init__(
        self, base: Volume, upper: WritableVolume, grains: Grains, *, upper_names_holes: bool = True
    ) -> None:
        self.size = base.size
        self.holes_are_certain = base.holes_are_certain and upper.holes_are_certain
        self.upper = upper
        self.grains = grains
        self._base = base
        self._upper_names_holes = upper_names_holes

    def read_into(self, buffer: memoryview, offset: int) -> None:
        for (start, length), is_above in self.grains.runs(offset, len(buffer)):
            part = buffer[start - offset :][:length]
            (self.upper if is_above else self._base).read_into(part, start)

    def instant_reader(self, offset: int, length: int) -> Read | None:
        for extent, is_above in self.grains.runs(offset, length):
            if (self.upper if is_above else self._base).instant_reader(*extent) is None:
                return None
        return self.read_into

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        for extent, is_above in self.grains.runs(offset, length):
            if is_above and not self._upper_names_holes:
                yield extent
            else:
                yield from (self.upper if is_above else self._base).extents(*extent)

    def data_size(self) -> int:
        return min(self.size, self._base.data_size() + self.upper.data_size())

    def write(self, data: memoryview, offset: int) -> None:
        if data:
            self._raise_edges(offset, len(data))
            self.upper.write(data, offset)
            self.grains.add(offset, len(data))

    def zero(self, offset: int, length: int) -> None:
        if length:
            self._raise_edges(offset, length)
            self.upper.zero(offset, length)
            self.grains.add(offset, length)

    def flush(self) -> None:
        self.grains.save(self.upper.flush)

    def _raise_edges(self, offset: int, length: int) -> None:
        """Copy up the grains that a change covers only in part."""
        for edge in (offset, offset + length):
            start = edge - edge % GRAIN
            if start < edge < self.size and self.grains.missing(start, 1):
                grain = memoryview(bytearray(min(GRAIN, self.size - start)))
                self._base.read_into(grain, start)
                self.upper.write(grain, start)
                self.grains.add(start, len(grain))


class LayeredDisk(VolumeDisk):
    def __init__(self, layers: Layers, identity: UUID) -> None:
        super().__init__(layers, identity, writable=True, grain=GRAIN)
        self.grains = layers.grains
        self._upper = layers.upper

    def write_at_once(self, data: memoryview, offset: int) -> bool:
        # The snapshot's range may be in memory, and the volume above across a network.
        is_near = self._upper.instant_reader(offset, len(data)) is not None
        return is_near and super().write_at_once(data, offset)

    def fill(self, data: memoryview, offset: int) -> None:
        """Copy up the snapshot's own data, but for the grains that a client has changed."""
        with self._alone(offset, len(data)):
            for start, length in self.grains.missing(offset, len(data)):
                self._upper.write(data[start - offset :][:length], start)
                self.grains.add(start, length)

    def fill_hole(self, offset: int, length: int, *, is_clean: bool) -> None:
        """The same for a hole. `is_clean` if the volume above is known to hold zeros there."""
        with self._alone(offset, length):
            for extent in self.grains.missing(offset, length):
                if not is_clean:
                    self._upper.zero(*extent)
                self.grains.add(*extent)

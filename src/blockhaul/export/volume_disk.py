"""Any volume as a disk. It adds the order among requests, and an atomic compare-and-write."""

import threading
from collections.abc import Iterator
from uuid import UUID, uuid5

from blockhaul.export.disk import Disk
from blockhaul.export.ranges import RangeLock, Turn
from blockhaul.runtime.errors import UsageError, VolumeError
from blockhaul.volumes.base import Extent, Read, Volume, WritableVolume

_NAMESPACE = UUID("6f0b7c52-3d0e-4b8a-9a57-1c2e8d5b40f1")  # hosts remember what follows from it


def identity_of(*names: str) -> UUID:
    return uuid5(_NAMESPACE, ascii(names))


class VolumeDisk(Disk):
    """Changes go to the volume itself, if it is `writable`.

    A change keeps other requests out of each `grain` that it touches. Without `names_holes`, all
    is said to be data: that is for a volume whose `extents` do not follow its changes.
    """

    def __init__(
        self,
        volume: Volume,
        identity: UUID,
        *,
        writable: bool = False,
        grain: int = 1,
        names_holes: bool = True,
    ) -> None:
        self._volume = volume
        self._grain = grain
        self._names_holes = names_holes
        self._output = volume if writable and isinstance(volume, WritableVolume) else None
        if writable and self._output is None:
            raise UsageError("the volume cannot be written; serve it read-only, or with an overlay")
        self._ranges = RangeLock()
        self._flushing = threading.Lock()
        self._flush_failure: str | None = None
        self.size = volume.size
        self.holes_are_certain = volume.holes_are_certain
        self.read_only = not writable
        self.identity = identity

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._check(offset, len(buffer))
        if self.read_only:
            self._volume.read_into(buffer, offset)
            return
        with self._ranges.shared(offset, len(buffer)):
            self._volume.read_into(buffer, offset)

    def instant_reader(self, offset: int, length: int) -> Read | None:
        self._check(offset, length)
        read = self._volume.instant_reader(offset, length)
        return read if read is None or self.read_only else self.read_into

    def read_at_once(self, buffer: memoryview, offset: int) -> bool:
        self._check(offset, len(buffer))
        turn = None if self.read_only else self._ranges.shared(offset, len(buffer))
        if turn and not turn.enter_if_free():
            return False
        try:
            if read := self._volume.instant_reader(offset, len(buffer)):
                read(buffer, offset)
            return read is not None
        finally:
            if turn:
                turn.__exit__()

    def write_at_once(self, data: memoryview, offset: int) -> bool:
        output = self._changing(offset, len(data))
        if not (turn := self._alone(offset, len(data))).enter_if_free():
            return False
        try:
            if is_in_memory := output.instant_reader(offset, len(data)) is not None:
                output.write(data, offset)
            return is_in_memory
        finally:
            turn.__exit__()

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        self._check(offset, length)
        if not self._names_holes:
            return super().extents(offset, length)
        return self._volume.extents(offset, length)

    def data_size(self) -> int:
        return self._volume.data_size()

    def write(self, data: memoryview, offset: int) -> None:
        output = self._changing(offset, len(data))
        with self._alone(offset, len(data)):
            output.write(data, offset)

    def zero(self, offset: int, length: int) -> None:
        output = self._changing(offset, length)
        if length:
            with self._alone(offset, length):
                output.zero(offset, length)

    def compare_and_write(self, expected: memoryview, data: memoryview, offset: int) -> bool:
        output = self._changing(offset, len(data))
        if len(expected) != len(data):
            raise UsageError("what is compared and what is written must have the same length")
        with self._alone(offset, len(data)):
            return output.compare_and_write(expected, data, offset)

    def flush(self) -> None:
        if self._output is None:
            return
        # Linux reports a failed write-back to one flush only, and then forgets the pages.
        with self._flushing:
            if self._flush_failure is not None:
                raise VolumeError(
                    f"writes may have been lost when a flush failed ({self._flush_failure}); "
                    "mend that, and start the export again"
                )
            try:
                self._output.flush()
            except Exception as error:
                self._flush_failure = str(error)
                raise

    def _alone(self, offset: int, length: int) -> Turn:
        before, after = offset % self._grain, -(offset + length) % self._grain
        return self._ranges.alone(offset - before, before + length + after)

    def _changing(self, offset: int, length: int) -> WritableVolume:
        if self._output is None:
            raise VolumeError("the disk is read-only; export it with --writable")
        self._check(offset, length)
        return self._output

    def _check(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise UsageError(f"the disk has {self.size} bytes; stay within them")

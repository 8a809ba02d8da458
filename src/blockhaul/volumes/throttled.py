"""Volumes and files that keep to a job's limits on reading and operations, as they are then."""

from collections.abc import Iterator, Sequence

from blockhaul.runtime.buffers import KIB
from blockhaul.runtime.job import Job
from blockhaul.runtime.limits import portion
from blockhaul.trees.base import Content, Item
from blockhaul.volumes.base import Extent, Read, Volume, WritableVolume

OPERATION_SIZE = 256 * KIB  # a cloud disk counts a longer transfer as several
_SECONDS_AT_ONCE = 0.1


class ThrottledVolume(Volume):
    def __init__(self, inner: Volume, job: Job) -> None:
        self._inner = inner
        self._job = job
        self._limits = job.budget.limits
        self.size = inner.size
        self.holes_are_certain = inner.holes_are_certain

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if not self._is_limited():
            self._inner.read_into(buffer, offset)
            return
        done = 0
        while done < len(buffer):
            least = self._inner.least_read
            most = min(len(buffer) - done, max(self._most_at_once(), least))
            piece = buffer[done:][: self._job.next_portion("read", most, _SECONDS_AT_ONCE, least)]
            self._job.pace("iops", _operations(piece))
            self._inner.read_into(piece, offset + done)
            done += len(piece)

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        return self._inner.extents(offset, length)

    def data_size(self) -> int:
        return self._inner.data_size()

    def instant_reader(self, offset: int, length: int) -> Read | None:
        return None if self._is_limited() else self._inner.instant_reader(offset, length)

    def _is_limited(self) -> bool:
        return bool(self._limits.read or self._limits.iops)

    def _most_at_once(self) -> int:
        return portion(self._limits.iops, _SECONDS_AT_ONCE, 1) * OPERATION_SIZE


class ThrottledTarget(ThrottledVolume, WritableVolume):
    _inner: WritableVolume

    def write(self, data: memoryview, offset: int) -> None:
        done = 0
        while done < len(data):
            piece = data[done:][: self._most_at_once()]
            self._job.pace("iops", _operations(piece))
            self._inner.write(piece, offset + done)
            done += len(piece)

    def zero(self, offset: int, length: int) -> None:
        self._job.pace("iops", 1)
        self._inner.zero(offset, length)

    def flush(self) -> None:
        self._inner.flush()


class ThrottledContent(Content):
    def __init__(self, inner: Content, job: Job) -> None:
        self._inner = inner
        self._job = job
        self.unchanged = inner.unchanged

    def read_into(self, buffer: memoryview) -> int:
        """It pays afterwards, since a file or a pipe may give less than is asked for."""
        limits = self._job.budget.limits
        most = portion(limits.iops, _SECONDS_AT_ONCE, 1) * OPERATION_SIZE
        most = min(most, portion(limits.read, _SECONDS_AT_ONCE, 4 * KIB))
        if count := self._inner.read_into(buffer[:most]):
            self._job.pace("read", count)
            self._job.pace("iops", _operations(buffer[:count]))
        return count

    def skip_hole(self) -> int:
        return self._inner.skip_hole()

    def seek(self, offset: int) -> None:
        self._inner.seek(offset)


def paced_runs(job: Job, files: Sequence[Item]) -> Iterator[tuple[Sequence[Item], int]]:
    """Small files with their size, when the limits allow them: one by one, or else all at once."""
    if not (job.budget.limits.read or job.budget.limits.iops):
        yield files, sum([file.size for file in files])
        return
    for file in files:
        job.pace("read", file.size)
        pace_operations(job, file.size)
        yield [file], file.size


def pace_operations(job: Job, size: int) -> None:
    """An empty file is an operation too."""
    job.pace("iops", max(1, -(-size // OPERATION_SIZE)))


def _operations(transfer: memoryview) -> int:
    return -(-len(transfer) // OPERATION_SIZE)

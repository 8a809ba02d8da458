"""A restore drill: a real restore of every member, to a target that keeps nothing."""

import io
import threading
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, BinaryIO, cast

from blockhaul.api import (
    Budget,
    Extent,
    Member,
    Observer,
    Progress,
    Repository,
    RestoreResult,
    Snapshot,
    WritableVolume,
)
from blockhaul.fleet.protocol import Proof, ProvedMember, Result
from blockhaul.runtime.buffers import fill_zeros


def drill(repository: Repository, snapshot: Snapshot, budget: Budget, observer: Observer) -> Result:
    """Raises DamageError unless every block was downloaded, and matched its tag and its hash."""
    results = [_restore(repository, snapshot, each, budget, observer) for each in snapshot.members]
    members = tuple(ProvedMember(each.name, each.size, each.root) for each in snapshot.members)
    checked = sum(each.bytes_written for each in results)
    return Result(
        bytes_read=checked,
        bytes_downloaded=sum(each.bytes_downloaded for each in results),
        seconds=sum(each.seconds for each in results),
        proof=Proof(snapshot.id, members, checked, datetime.now(UTC)),
    )


def _restore(
    repository: Repository, snapshot: Snapshot, member: Member, budget: Budget, observer: Observer
) -> RestoreResult:
    target: WritableVolume | BinaryIO = cast(BinaryIO, _Drain())
    if member.kind == "volume":  # as a stream, its holes would take time
        blank = _Blank(member.size)
        target, observer = blank, _Following(observer, blank)
    return repository.restore(
        snapshot, target, member=member.name, overwrite=True, budget=budget, observer=observer
    )


class _Drain(io.RawIOBase):
    def write(self, data: Any) -> int:
        return len(data)


class _Blank(WritableVolume):
    """It stays all holes, so a restore finds that it lacks every block."""

    holes_are_certain = True

    def __init__(self, size: int) -> None:
        self.size = size
        self.written = 0
        self._lock = threading.Lock()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        fill_zeros(buffer)

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        return iter(())

    def data_size(self) -> int:
        return 0

    def write(self, data: memoryview, offset: int) -> None:
        with self._lock:
            self.written += len(data)

    def zero(self, offset: int, length: int) -> None:
        pass

    def flush(self) -> None:
        pass


class _Following(Observer):
    """A restore in place counts what it compares, which here is nothing. Nor is a target harmed."""

    def __init__(self, observer: Observer, blank: _Blank) -> None:
        self._observer = observer
        self._blank = blank
        self.cancellation = observer.cancellation

    def progress(self, progress: Progress) -> None:
        self._observer.progress(Progress(progress.phase, self._blank.written, self._blank.size))

    def note(self, message: str) -> None:
        self._observer.note(message)

    def warning(self, message: str) -> None:
        if not message.startswith("the target "):
            self._observer.warning(message)

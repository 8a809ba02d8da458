"""How fast a source reads, from its real data at places all over it, and a sample of that data."""

import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from blockhaul.engine.doctor.timer import Timer
from blockhaul.engine.doctor.tree import TreeReading
from blockhaul.engine.leaves import plan_leaves
from blockhaul.runtime.budget import READ_SIZE, READS_AHEAD
from blockhaul.runtime.buffers import KIB, MIB, allocate, is_zero
from blockhaul.runtime.job import Job
from blockhaul.runtime.limits import Limits, portion
from blockhaul.runtime.pool import Pool
from blockhaul.volumes.base import Extent, Volume
from blockhaul.volumes.source import Source, look_at
from blockhaul.volumes.throttled import OPERATION_SIZE, ThrottledVolume

_STRIPES = 64
_WINDOW = 4 * MIB  # read in order, before the next stripe has its turn
_FIRST_READ_SIZE = 64 * KIB  # doubled while reads are quick, so that a slow source ends in time
_SECONDS_OF_A_READ = 0.1  # under a limit, which then lets it through in one piece
_SAMPLE_SIZE = 16 * MIB

_Piece = tuple[Volume, Extent]


@dataclass(frozen=True)
class SourceReport:
    name: str
    size: int
    data_size: int
    """What a full backup would read: all but the holes."""
    bytes_read: int
    read_rate: float | None
    """Bytes a second. None if there is no data."""
    zero_share: float
    """Of what was read."""
    cached: bool
    """Whether nearly all of it is in the page cache, so that the rate is that of memory."""
    cores_used: float
    """CPU seconds a second, while reading."""
    entries: int = 0
    """Of a directory, as far as it was walked. Its holes count as data, and `cached` is False."""


def measure_source(
    job: Job, source: Source, block_size: int, seconds: float
) -> tuple[SourceReport, list[bytes]]:
    """The report, and blocks that are not zero."""
    with look_at(source, job) as capture:
        volumes = [each.volume for each in capture.volumes]
        size, entries, cached = sum(volume.size for volume in volumes), 0, False
        data_size = _data_size(volumes, seconds / 3)
        job.begin("source", 0)
        reading: _Reading | TreeReading
        if capture.trees:
            reading = TreeReading(job, [each.tree for each in capture.trees], block_size, seconds)
            size, data_size, entries = reading.size, reading.size, reading.entries
        else:
            reading = _Reading(job, volumes, block_size, seconds, skip_cached=True)
            if cached := reading.skipped > 9 * reading.total:
                reading = _Reading(job, volumes, block_size, seconds, skip_cached=False)
    total, ceiling = reading.total, read_ceiling(job.budget.limits)
    report = SourceReport(
        name=source.identity,
        size=size,
        data_size=data_size,
        bytes_read=total,
        # A limit lets the first read through at once.
        read_rate=min(total / reading.seconds, ceiling) if total else None,
        zero_share=reading.zeros / total if total else 0.0,
        cached=cached,
        cores_used=reading.cores,
        entries=entries,
    )
    return report, _joined(reading.sample, block_size)


def read_ceiling(limits: Limits) -> float:
    """The most bytes a second that the limits let a backup read."""
    operation = min(OPERATION_SIZE, portion(limits.read, _SECONDS_OF_A_READ, Volume.least_read))
    return min(limits.read or math.inf, (limits.iops or math.inf) * operation)


def _joined(pieces: Sequence[bytes], block_size: int) -> list[bytes]:
    """Short reads would make the CPU seem slower than it is on whole blocks."""
    blocks: list[bytes] = []
    for piece in pieces:
        if blocks and len(blocks[-1]) + len(piece) <= block_size:
            blocks[-1] += piece
        else:
            blocks.append(piece)
    return blocks


def _data_size(volumes: Sequence[Volume], seconds: float) -> int:
    """Exact, unless listing the extents takes too long."""
    deadline, total = time.perf_counter() + seconds, 0
    for volume in volumes:
        found = 0
        for extent in volume.extents(0, volume.size):
            found += extent.length
            if time.perf_counter() > deadline:
                found = volume.data_size()
                break
        total += min(found, volume.size)
    return total


class _Reading:
    """One pass, with as many reads in flight as a backup has. No byte is read twice."""

    def __init__(
        self,
        job: Job,
        volumes: Sequence[Volume],
        block_size: int,
        seconds: float,
        *,
        skip_cached: bool,
    ) -> None:
        self.total = self.zeros = self.skipped = 0
        self.sample: list[bytes] = []
        self._job, self._block_size, self._skip_cached = job, block_size, skip_cached
        self._limited = {volume: ThrottledVolume(volume, job) for volume in volumes}
        limits, self._quick = job.budget.limits, seconds / 8
        self._read_size = OPERATION_SIZE if limits.iops else _FIRST_READ_SIZE
        self._longest = min(
            portion(limits.read, _SECONDS_OF_A_READ, 1),
            portion(limits.iops, _SECONDS_OF_A_READ, 1) * OPERATION_SIZE,
        )
        # The threads queue for a limit, so the deadline alone would let each commit to a read.
        self._bytes_left = (limits.read or math.inf) * seconds
        self._operations_left = (limits.iops or math.inf) * seconds
        self._seen, self._random = 0, random.Random(0)
        self._counting, self._planning = threading.Lock(), threading.Lock()
        self._pieces = _pieces(volumes, block_size, lambda: self._read_size)
        timer = Timer(job)
        self._deadline = timer.start + seconds
        threads = job.budget.workers * READS_AHEAD
        with Pool(job, threads, "read") as pool:
            pool.run(self._read, range(threads))
        self.seconds, self.cores = timer.read()

    def _read(self, _: int) -> None:
        buffer = allocate(READ_SIZE)
        while piece := self._next():
            volume, (offset, length) = piece
            data, start = buffer[:length], time.perf_counter()
            self._limited[volume].read_into(data, offset)
            if time.perf_counter() - start < self._quick:
                self._read_size = max(self._read_size, min(2 * length, READ_SIZE))
            self._note(data)
            self._job.advance(length)

    def _next(self) -> _Piece | None:
        with self._planning:
            if min(self._bytes_left, self._operations_left) <= 0:
                return None
            while time.perf_counter() < self._deadline or not (self._seen or self.skipped):
                piece = next(self._pieces, None)
                if not (piece and self._skip_cached and piece[0].instant_reader(*piece[1])):
                    self._seen += piece is not None
                    return piece and self._within_limits(*piece)
                self.skipped += piece[1].length
            return None

    def _within_limits(self, volume: Volume, extent: Extent) -> _Piece:
        length = min(extent.length, max(self._longest, volume.least_read))
        self._bytes_left -= length
        self._operations_left -= -(-length // OPERATION_SIZE)
        return volume, Extent(extent.offset, length)

    def _note(self, data: memoryview) -> None:
        size = self._block_size
        blocks = [data[start : start + size] for start in range(0, len(data), size)]
        filled = [block for block in blocks if not is_zero(block)]
        with self._counting:
            self.total += len(data)
            self.zeros += len(data) - sum(map(len, filled))
            if filled:  # each read has the same chance to be in the sample
                block = self._random.choice(filled)
                if len(self.sample) < _SAMPLE_SIZE // size:
                    self.sample.append(bytes(block))
                elif (place := self._random.randrange(self._seen)) < len(self.sample):
                    self.sample[place] = bytes(block)


def _pieces(
    volumes: Sequence[Volume], block_size: int, read_size: Callable[[], int]
) -> Iterator[_Piece]:
    stripes: deque[tuple[Volume, int, int]] = deque()
    for volume in volumes:
        width = max(1, -(-volume.size // (_STRIPES * _WINDOW))) * _WINDOW
        starts = range(0, volume.size, width)
        stripes += ((volume, start, min(start + width, volume.size)) for start in starts)
    random.Random(0).shuffle(stripes)  # a slow source gets to only a few
    while stripes:
        volume, start, end = stripes.popleft()
        first = next(volume.extents(start, end - start), None)
        if first is None or first.offset >= end:
            continue
        start = max(start, first.offset) // block_size * block_size
        stop = min(start + _WINDOW, end)
        window = range(start // block_size, -(-stop // block_size))
        runs = [
            run for leaf in plan_leaves(volume, block_size, [window], None) for run in leaf.reads
        ]
        for run in runs:
            offset, limit = run.start * block_size, min(run.stop * block_size, volume.size)
            while offset < limit:
                length = min(read_size(), limit - offset)
                yield volume, Extent(offset, length)
                offset += length
        if stop < end:
            stripes.append((volume, stop, end))

"""Reading planned leaves on all workers. Each reads ahead, and drops zeros before any hashing."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

from blockhaul.engine.leaves import Leaf
from blockhaul.engine.runs import cut
from blockhaul.runtime.budget import READ_SIZE, READS_AHEAD
from blockhaul.runtime.buffers import KIB, MIB, BufferPool, is_zero, part_of
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.runtime.stopwatch import Stopwatch
from blockhaul.volumes.base import Volume
from blockhaul.volumes.throttled import ThrottledVolume

_Result = TypeVar("_Result")

Blocks = Iterator[tuple[int, memoryview]]
"""Blocks that are not zero, by number. Each view is valid until the next is asked for."""
Pieces = Iterator[tuple[range, memoryview]]
"""Runs of blocks as they were read. Each view is valid until the next is asked for."""

RING_SIZE = READS_AHEAD * READ_SIZE

# A unit is one worker's task. Sparse leaves are grouped, so that their reads overlap and a small
# backup fills one pack, not one for each worker.
_UNIT_SIZE = 32 * MIB
_UNIT_LEAVES = 64
_MOST_READS_AHEAD = 16  # of small ones; large ones fill the ring first
INSTANT_READ_SIZE = 256 * KIB  # stays in the CPU's cache until it is sealed


def scan(
    job: Job,
    volume: Volume,
    block_size: int,
    leaves: Iterable[Leaf],
    work: Callable[[list[Leaf], Blocks], _Result],
) -> contextlib.AbstractContextManager[Iterator[_Result]]:
    """The results of `work` on each unit, in order."""

    def on_blocks(unit: list[Leaf], pieces: Pieces) -> _Result:
        return work(unit, blocks_of(job, pieces, block_size))

    rings = BufferPool(RING_SIZE, job.budget.workers)
    return scan_pieces(job, volume, block_size, leaves, on_blocks, rings)


@contextlib.contextmanager
def scan_pieces(
    job: Job,
    volume: Volume,
    block_size: int,
    leaves: Iterable[Leaf],
    work: Callable[[list[Leaf], Pieces], _Result],
    rings: BufferPool,
    instant_size: int = INSTANT_READ_SIZE,
) -> Iterator[Iterator[_Result]]:
    """As `scan`, with the reads as they come: `instant_size` at a time of what is in memory."""
    workers, volume = job.budget.workers, ThrottledVolume(volume, job)

    def run_unit(unit: list[Leaf]) -> _Result:
        with rings.borrow() as ring, job.span("unit", leaf=unit[0].number):
            runs = (run for leaf in unit for run in leaf.reads)
            pieces = _Reader(volume, block_size, ring, readers).pieces(runs, instant_size)
            return work(unit, _counted(job, pieces))

    with (
        Pool(job, workers * _MOST_READS_AHEAD, "read") as readers,
        Pool(job, workers, "work") as pool,
    ):
        yield pool.map(run_unit, _units(leaves, block_size), ahead=2 * workers + 2)


class _Reader:
    """Reads runs of blocks into a ring, as far ahead of its caller as the ring has room."""

    def __init__(self, volume: Volume, block_size: int, ring: memoryview, threads: Pool) -> None:
        self._volume = volume
        self._block_size = block_size
        self._ring = ring
        self._threads = threads
        self._pending: deque[tuple[range, range, Future[None]]] = deque()  # blocks, place, read

    def pieces(self, runs: Iterable[range], instant_size: int) -> Pieces:
        block_size = self._block_size
        for run in runs:
            if read := self._volume.instant_reader(run.start * block_size, self._length(run)):
                yield from self._drain()
                for piece in cut([run], max(1, instant_size // block_size)):
                    data = self._ring[: self._length(piece)]
                    read(data, piece.start * block_size)
                    yield piece, data
                continue
            for piece in cut([run], max(1, READ_SIZE // block_size)):
                while (place := self._free_place(self._length(piece))) is None:
                    yield self._oldest()
                data, offset = (
                    part_of(self._ring, place.start, len(place)),
                    piece.start * block_size,
                )
                reading = self._threads.submit(self._volume.read_into, data, offset)
                self._pending.append((piece, place, reading))
        yield from self._drain()

    def _length(self, run: range) -> int:
        return min(run.stop * self._block_size, self._volume.size) - run.start * self._block_size

    def _free_place(self, length: int) -> range | None:
        if not self._pending:
            return range(length)
        if len(self._pending) == _MOST_READS_AHEAD:
            return None
        first, end = self._pending[0][1].start, self._pending[-1][1].stop
        gaps = [range(end, first)] if end <= first else [range(end, len(self._ring)), range(first)]
        return next((gap[:length] for gap in gaps if len(gap) >= length), None)

    def _oldest(self) -> tuple[range, memoryview]:
        piece, place, reading = self._pending.popleft()
        reading.result()
        return piece, self._ring[place.start : place.stop]

    def _drain(self) -> Pieces:
        while self._pending:
            yield self._oldest()


def _counted(job: Job, pieces: Pieces) -> Pieces:
    watch, unreported = Stopwatch(job), 0

    def report() -> None:
        watch.report()
        job.count(read=unreported)
        job.advance(unreported)

    for piece in pieces:
        size = len(piece[1])
        watch.lap("read", size)
        unreported += size
        yield piece
        if unreported >= READ_SIZE or watch.is_due:
            report()
            unreported = 0
        watch.skip()
    report()


def blocks_of(job: Job, pieces: Pieces, block_size: int) -> Blocks:
    zeros = 0
    for run, data in pieces:
        if is_zero(data):
            zeros += len(data)
        elif len(run) == 1:
            yield run.start, data
        else:
            for number, start in zip(run, range(0, len(data), block_size), strict=True):
                block = data[start : start + block_size]
                if is_zero(block):
                    zeros += len(block)
                else:
                    yield number, block
    job.count(zero=zeros)


def _units(leaves: Iterable[Leaf], block_size: int) -> Iterator[list[Leaf]]:
    unit, size = [], 0
    for leaf in leaves:
        unit.append(leaf)
        size += sum(map(len, leaf.reads)) * block_size
        if size >= _UNIT_SIZE or len(unit) == _UNIT_LEAVES:
            yield unit
            unit, size = [], 0
    if unit:
        yield unit

"""Reading planned leaves on all workers. Each reads ahead, and drops zeros before any hashing."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from blockhaul.engine.leaves import Leaf
from blockhaul.engine.ring_reader import MOST_READS_AHEAD, RING_SIZE, Reads, RingReader, ZeroStreak
from blockhaul.engine.runs import merged
from blockhaul.runtime.budget import READ_SIZE
from blockhaul.runtime.buffers import MIB, BufferPool, is_zero
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.runtime.stopwatch import Stopwatch
from blockhaul.volumes.base import Volume
from blockhaul.volumes.throttled import ThrottledVolume

_Result = TypeVar("_Result")

Block = tuple[int, memoryview]
Blocks = Iterator[Block]
"""Blocks that are not zero, by number. Each view is valid until the next is asked for."""
Pieces = Iterator[tuple[range, memoryview]]
"""Runs of blocks, not all zero, as they were read. A view is valid until the next is asked for."""

# A unit is one worker's task. Sparse leaves are grouped, so that their reads overlap and a small
# backup fills one pack, not one for each worker.
_UNIT_SIZE = 32 * MIB
_UNIT_OF_ZEROS = 128 * MIB  # these go so quickly that handing a unit over would show
_UNIT_LEAVES = 64


def scan(
    job: Job,
    volume: Volume,
    block_size: int,
    leaves: Iterable[Leaf],
    work: Callable[[list[Leaf], Blocks], _Result],
) -> contextlib.AbstractContextManager[Iterator[_Result]]:
    """The results of `work` on each unit, in order."""

    def on_blocks(unit: list[Leaf], pieces: Pieces) -> _Result:
        return work(unit, (each for piece in pieces for each in blocks_in(job, *piece, block_size)))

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
) -> Iterator[Iterator[_Result]]:
    """As `scan`, with the reads as they come."""
    workers, volume, streak = job.budget.workers, ThrottledVolume(volume, job), ZeroStreak()

    def run_unit(unit: list[Leaf]) -> _Result:
        with rings.borrow() as ring, job.span("unit", leaf=unit[0].number):
            runs = merged(run for leaf in unit for run in leaf.reads)
            reader = RingReader(job, volume, block_size, ring, readers, streak)
            return work(unit, _counted(job, reader.read(runs), reader.length))

    with (
        Pool(job, workers * MOST_READS_AHEAD, "read") as readers,
        Pool(job, workers, "work") as pool,
    ):
        yield pool.map(run_unit, _units(leaves, block_size, streak), ahead=2 * workers + 2)


def _counted(job: Job, reads: Reads, length: Callable[[range], int]) -> Pieces:
    watch, unreported, zeros = Stopwatch(job), 0, 0

    def report() -> None:
        watch.report()
        job.count(read=unreported, zero=zeros)
        job.advance(unreported)

    for run, data in reads:
        size = length(run)
        watch.lap("read", size)
        unreported += size
        if data is None:
            zeros += size
        else:
            yield run, data
            watch.skip()
        if watch.is_due or unreported - zeros >= READ_SIZE:
            report()
            unreported = zeros = 0
            watch.skip()
    report()


def blocks_in(job: Job, run: range, data: memoryview, block_size: int) -> list[Block]:
    """Those of a piece that are not zero."""
    if len(run) == 1:
        return [(run.start, data)]
    views = [data[start : start + block_size] for start in range(0, len(data), block_size)]
    blocks = [block for block in zip(run, views, strict=True) if not is_zero(block[1])]
    if len(blocks) < len(run):
        job.count(zero=len(data) - sum([len(view) for _, view in blocks]))
    return blocks


def _units(leaves: Iterable[Leaf], block_size: int, streak: ZeroStreak) -> Iterator[list[Leaf]]:
    unit, size = [], 0
    for leaf in leaves:
        unit.append(leaf)
        size += sum(map(len, leaf.reads)) * block_size
        if size >= (_UNIT_OF_ZEROS if streak.is_long else _UNIT_SIZE) or len(unit) == _UNIT_LEAVES:
            yield unit
            unit, size = [], 0
    if unit:
        yield unit

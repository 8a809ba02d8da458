"""Reading planned leaves on all workers. Each reads ahead, and drops zeros before any hashing."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from blockhaul.engine.leaves import Leaf
from blockhaul.engine.runs import cut
from blockhaul.runtime.budget import READ_SIZE, READS_AHEAD
from blockhaul.runtime.buffers import MIB, BufferPool, is_zero
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.volumes.base import Volume

_Result = TypeVar("_Result")

Blocks = Iterator[tuple[int, memoryview]]
"""Blocks that are not zero, by number. Each view is valid until the next is asked for."""

# A unit is one worker's task. Sparse leaves are grouped, so that their reads overlap and a small
# backup fills one pack, not one for each worker.
_UNIT_SIZE = 32 * MIB
_UNIT_LEAVES = 64


@contextlib.contextmanager
def scan(
    job: Job,
    volume: Volume,
    block_size: int,
    leaves: Iterable[Leaf],
    work: Callable[[list[Leaf], Blocks], _Result],
) -> Iterator[Iterator[_Result]]:
    """The results of `work` on each unit, in order."""
    workers = job.budget.workers
    read_size = max(READ_SIZE, block_size)
    depth = max(2, READS_AHEAD * READ_SIZE // read_size)
    rings = BufferPool(depth * read_size, workers)

    def read(request: tuple[range, memoryview]) -> tuple[range, memoryview]:
        run, buffer = request
        offset = run.start * block_size
        data = buffer[: min(len(run) * block_size, volume.size - offset)]
        volume.read_into(data, offset)
        return run, data

    def blocks(unit: list[Leaf], ring: memoryview) -> Blocks:
        runs = cut((run for leaf in unit for run in leaf.reads), read_size // block_size)
        requests = ((run, ring[n % depth * read_size :]) for n, run in enumerate(runs))
        waited, total, zeros = 0.0, 0, 0
        asked = time.perf_counter()
        for run, data in readers.map(read, requests, ahead=depth):
            waited += time.perf_counter() - asked
            total += len(data)
            if is_zero(data):
                zeros += len(data)
            else:
                for number, start in zip(run, range(0, len(data), block_size), strict=True):
                    block = data[start : start + block_size]
                    if is_zero(block):
                        zeros += len(block)
                    else:
                        yield number, block
            job.advance(len(data))
            asked = time.perf_counter()
        job.count(read=total, zero=zeros)
        job.spend({"read": waited})

    def run_unit(unit: list[Leaf]) -> _Result:
        with rings.borrow() as ring:
            return work(unit, blocks(unit, ring))

    with Pool(job, workers * depth, "read") as readers, Pool(job, workers, "work") as pool:
        yield pool.map(run_unit, _units(leaves, block_size), ahead=2 * workers + 2)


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

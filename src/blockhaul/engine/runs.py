"""Runs of blocks, as sorted `range`s that do not touch, and their extents in bytes."""

import bisect
import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.base import Extent


def merged(runs: Iterable[range]) -> Iterator[range]:
    """Join runs that come sorted by their starts."""
    current = None
    for run in runs:
        if not run:
            continue
        if current is None:
            current = run
        elif run.start < current.start:
            raise VolumeError("the volume gave its extents out of order, which is a fault in it")
        elif run.start <= current.stop:
            current = range(current.start, max(current.stop, run.stop))
        else:
            yield current
            current = run
    if current:
        yield current


def runs_of(extents: Iterable[Extent], block_size: int) -> Iterator[range]:
    """The blocks that sorted extents touch."""
    return merged(
        range(offset // block_size, -(-(offset + length) // block_size))
        for offset, length in extents
        if length
    )


def extents_of(runs: Iterable[range], block_size: int, size: int) -> Iterator[Extent]:
    for run in merged(runs):
        start, end = run.start * block_size, min(run.stop * block_size, size)
        if start < end:
            yield Extent(start, end - start)


def cut(runs: Iterable[range], step: int) -> Iterator[range]:
    """The same blocks, in pieces that cross no multiple of `step`."""
    for run in runs:
        for boundary in range(run.start - run.start % step, run.stop, step):
            yield range(max(boundary, run.start), min(boundary + step, run.stop))


def runs_from(runs: Sequence[range], start: int) -> list[range]:
    rest = runs[bisect.bisect_right(runs, start, key=lambda run: run.stop) :]
    return [range(max(run.start, start), run.stop) for run in rest]


def coarsened(runs: Sequence[range], most: int) -> Sequence[range]:
    """At most so many runs that cover these, with the narrowest gaps closed."""
    if len(runs) <= most:
        return runs
    starts = range(1, len(runs))
    kept = sorted(heapq.nlargest(most - 1, starts, key=lambda n: runs[n].start - runs[n - 1].stop))
    return [range(runs[a].start, runs[b - 1].stop) for a, b in pairwise([0, *kept, len(runs)])]

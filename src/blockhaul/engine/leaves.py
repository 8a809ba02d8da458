"""Planning a pass over a volume, leaf by leaf. Holes and unchanged ranges cost nothing."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter

from blockhaul.engine.runs import cut, extents_of, runs_of
from blockhaul.repository.map_reader import NODES_AT_ONCE, MapReader
from blockhaul.repository.maps import FANOUT, FANOUT_BITS, LEAF, SLOT_MASK, Children, Node
from blockhaul.runtime.pool import batched
from blockhaul.volumes.base import Extent, Volume


@dataclass
class Leaf:
    """What to do for one leaf of the map."""

    number: int
    reads: list[range] = field(default_factory=list)  # blocks that may hold data
    dirty: int = 0  # a bit for each slot whose old block no longer holds
    old: Node | None = None
    renewed: list[int] = field(default_factory=list)  # blocks to store again though unchanged

    @property
    def old_children(self) -> Children:
        return self.old.children if self.old else {}

    def kept(self) -> Children:
        return {slot: ref for slot, ref in self.old_children.items() if not self.dirty >> slot & 1}


def plan_leaves(
    volume: Volume,
    block_size: int,
    dirty: Sequence[range],
    old_map: MapReader | None,
    *,
    skip_holes: bool = True,
) -> Iterator[Leaf]:
    """In order, the leaves where the volume or the old map has something within `dirty`."""
    extents = extents_of(dirty, block_size, volume.size)
    if skip_holes:
        extents = (data for extent in extents for data in _data_within(volume, extent))
    reads = ((run.start, True, run) for run in cut(runs_of(extents, block_size), FANOUT))
    stale = ((run.start, False, run) for run in _stale_runs(dirty, old_map)) if old_map else ()
    steps = heapq.merge(reads, stale, key=itemgetter(0))

    def leaves() -> Iterator[Leaf]:
        for number, group in groupby(steps, lambda step: step[0] >> FANOUT_BITS):
            leaf = Leaf(number)
            for start, is_read, run in group:
                if is_read:
                    leaf.reads.append(run)
                else:
                    leaf.dirty |= (1 << len(run)) - 1 << (start & SLOT_MASK)
            yield leaf

    for batch in batched(leaves(), NODES_AT_ONCE):
        olds = old_map.nodes(LEAF, [leaf.number for leaf in batch]) if old_map else {}
        for leaf in batch:
            leaf.old = olds.get(leaf.number)
            if leaf.reads or leaf.old:
                yield leaf


def _data_within(volume: Volume, extent: Extent) -> Iterator[Extent]:
    """A volume may answer in whole clusters, which reach past the range and past its own end."""
    for offset, length in volume.extents(*extent):
        start, end = max(offset, extent.offset), min(offset + length, extent.end)
        if start < end:
            yield Extent(start, end - start)


def _stale_runs(dirty: Sequence[range], old_map: MapReader) -> Iterator[range]:
    """`dirty`, cut at the leaves. Of a long run, only the leaves that exist."""
    for run in dirty:
        if len(run) <= FANOUT * FANOUT:
            yield from cut([run], FANOUT)
            continue
        first, end = run.start >> FANOUT_BITS, (run.stop + SLOT_MASK) >> FANOUT_BITS
        for leaf, _ in old_map.walk(LEAF, first, end):
            yield range(max(leaf * FANOUT, run.start), min((leaf + 1) * FANOUT, run.stop))

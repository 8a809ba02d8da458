"""Deciding which blocks an incremental must read. In any doubt it is all of them."""

import bisect
import random
from collections.abc import Iterable, Iterator
from itertools import islice

from blockhaul.engine.compare import compare
from blockhaul.engine.runs import merged, runs_of
from blockhaul.repository.map_reader import MapReader
from blockhaul.repository.maps import FANOUT_BITS, block_count
from blockhaul.repository.repo import Repo
from blockhaul.runtime.errors import UsageError
from blockhaul.volumes.base import Extent, Volume
from blockhaul.volumes.source import UntrackedError

TRACKING_USED = "used"
MAX_CHANGED_EXTENTS = 4_000_000
_SPOTS = 3  # at random where the parent has data, and as many again anywhere
_MOST_NODES_TO_THE_END = 16


def check_changes(changed: Iterable[Extent]) -> list[Extent]:
    extents = []
    for position, (offset, length) in enumerate(changed, 1):
        if position > MAX_CHANGED_EXTENTS:
            raise UsageError(
                f"there are more than {MAX_CHANGED_EXTENTS} changed extents; merge neighbours"
            )
        if any(type(number) is not int or number < 0 for number in (offset, length)):
            raise UsageError(
                f"changed extent {position} has offset {offset!r:.40} and length {length!r:.40}; "
                "both must be whole numbers of bytes, 0 or more"
            )
        extents.append(Extent(offset, length))
    return extents


def dirty_runs(volume: Volume, parent: MapReader, changes: Iterable[Extent]) -> list[range]:
    """The blocks that `changes` and a change of size touch."""
    smaller, larger = sorted([volume.size, parent.member.size])
    extents = sorted([*changes, Extent(smaller, larger - smaller)])
    for extent in extents:
        if min(extent) < 0:
            raise UntrackedError("a changed extent has a negative offset or length")
        if extent.length and extent.end > larger:
            raise UntrackedError(
                f"a changed extent ends at byte {extent.end}, past the volume's {larger} bytes"
            )
    return list(runs_of(extents, parent.block_size))


def check_spots(repo: Repo, volume: Volume, parent: MapReader, dirty: list[range]) -> None:
    """Trackers have bugs too, so a few blocks that are said to be unchanged are compared."""
    block_size, smaller = parent.block_size, min(volume.size, parent.member.size)
    spots = _choose_spots(parent, block_count(smaller, block_size), dirty)
    with compare(repo, volume, parent, spots) as differences:
        wrong = [number for number, _ in differences]
    if wrong:
        raise UntrackedError(
            f"the block at byte {wrong[0] * block_size} has changed, though it was said not to"
        )


def _choose_spots(parent: MapReader, count: int, dirty: list[range]) -> list[range]:
    def is_clean(number: int) -> bool:
        position = bisect.bisect_right(dirty, number, key=lambda run: run.start)
        return number < count and (position == 0 or number not in dirty[position - 1])

    # A random block of a thin volume is nearly always a hole, so some are found through the map.
    with_data = [0]
    for level in range(parent.top_level, 0, -1):
        below = [
            number << FANOUT_BITS | slot
            for number, node in parent.nodes(level, with_data).items()
            for slot in node.children
        ]
        below = below if level > 1 else list(filter(is_clean, below))
        with_data = random.sample(below, min(_SPOTS, len(below)))
    anywhere = list(filter(is_clean, random.sample(range(count), min(count, 16 * _SPOTS))))
    # Trackers are apt to miss a volume that shrank and grew back, and that shows at its end.
    last = count - 1 if is_clean(count - 1) else max(r.start for r in dirty if r.start < count) - 1
    ends = [last, *islice(filter(is_clean, _data_from_the_end(parent)), 1)]
    spots = {*with_data, *anywhere[:_SPOTS], *ends} - {-1}
    return list(merged(range(number, number + 1) for number in sorted(spots)))


def _data_from_the_end(parent: MapReader) -> Iterator[int]:
    """The last blocks that hold data, backwards, for as far as a few requests reach."""
    stack = [(parent.top_level, 0)]
    for _ in range(_MOST_NODES_TO_THE_END):
        while stack and stack[-1][0] == 0:
            yield stack.pop()[1]
        if not stack:
            return
        level, number = stack.pop()
        for node in parent.nodes(level, [number]).values():
            stack += [(level - 1, number << FANOUT_BITS | slot) for slot in node.children]

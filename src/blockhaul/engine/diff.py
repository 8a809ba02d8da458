"""Where two snapshots differ. Subtrees with equal ids are not read, and no block is."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from blockhaul.engine.catalog import Snapshot, describe, find_member, find_snapshot
from blockhaul.engine.runs import extents_of
from blockhaul.repository.map_reader import NODES_AT_ONCE, MapReader, NodeReader
from blockhaul.repository.maps import FANOUT_BITS
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import Member
from blockhaul.runtime.pool import batched
from blockhaul.volumes.base import Extent


@dataclass(frozen=True)
class MemberDiff:
    name: str
    change: Literal["same", "changed", "added", "removed"]
    old_size: int | None
    new_size: int | None
    extents: tuple[Extent, ...]
    """The blocks that differ. A volume counts as zeros past its end."""
    exact: bool
    """False if the block sizes differ: `extents` is then wherever either has data."""

    @property
    def bytes_changed(self) -> int:
        return sum(extent.length for extent in self.extents)


@dataclass(frozen=True)
class Diff:
    old: Snapshot
    new: Snapshot
    members: tuple[MemberDiff, ...]


def diff(repo: Repo, old_wanted: str, new_wanted: str, member: str | None) -> Diff:
    old, new = find_snapshot(repo, old_wanted), find_snapshot(repo, new_wanted)
    olds = {each.name: each for each in old.record.members}
    news = {each.name: each for each in new.record.members}
    if len(olds) == len(news) == 1:  # the same volume, whatever its file was called
        olds = dict(zip(news, olds.values(), strict=True))
    names = list(news | olds)
    if member is not None:
        names = [member if member in olds else find_member(new, member).name]
    nodes = NodeReader(repo)
    members = (_diff_member(nodes, name, olds.get(name), news.get(name)) for name in names)
    return Diff(describe(old), describe(new), tuple(members))


def _diff_member(
    nodes: NodeReader, name: str, old: Member | None, new: Member | None
) -> MemberDiff:
    maps = [MapReader(nodes, member) for member in (old, new) if member]
    size = max(each.member.size for each in maps)
    exact = len({each.block_size for each in maps}) == 1
    if old and new and exact:
        extents = extents_of(differing_runs(maps[0], maps[1]), new.block_size, size)
    else:
        byte_runs = heapq.merge(*map(_data_ranges, maps), key=lambda run: run.start)
        extents = extents_of(byte_runs, 1, size)
    sizes = (old.size if old else None, new.size if new else None)
    if old is None or new is None:
        return MemberDiff(name, "added" if new else "removed", *sizes, tuple(extents), exact)
    same = old.root == new.root
    return MemberDiff(name, "same" if same else "changed", *sizes, tuple(extents), exact)


def differing_runs(old: MapReader, new: MapReader) -> Iterator[range]:
    """For maps of one block size."""
    top = max(old.top_level, new.top_level)
    return (range(number, number + 1) for number in _differing(old, new, top, [0]))


def _data_ranges(volume_map: MapReader) -> Iterator[range]:
    step = volume_map.block_size
    return (range(number * step, (number + 1) * step) for number, _ in volume_map.walk(0))


def _differing(old: MapReader, new: MapReader, level: int, numbers: Iterable[int]) -> Iterator[int]:
    """The blocks that differ below the given nodes, in order."""
    for batch in batched(numbers, NODES_AT_ONCE):
        olds, news = _child_ids(old, level, batch), _child_ids(new, level, batch)
        below = sorted(n for n in olds.keys() | news.keys() if olds.get(n) != news.get(n))
        yield from below if level == 1 else _differing(old, new, level - 1, below)


def _child_ids(volume_map: MapReader, level: int, numbers: list[int]) -> dict[int, object]:
    if level > volume_map.top_level:  # the smaller volume lies wholly under the first node
        return {0: object()} if 0 in numbers else {}
    return {
        number << FANOUT_BITS | slot: ref.id
        for number, node in volume_map.nodes(level, numbers).items()
        for slot, ref in node.children.items()
    }

"""Where two snapshots differ. Subtrees with equal ids are not read, and no block is."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from blockhaul.engine.catalog import Snapshot, describe, find_member, find_snapshot
from blockhaul.engine.files.changes import PathDiff, changed_paths, new_ranges
from blockhaul.engine.runs import extents_of
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.map_reader import NODES_AT_ONCE, MapReader, NodeReader
from blockhaul.repository.maps import FANOUT_BITS
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import STREAM, TREE, Member
from blockhaul.runtime.pool import batched
from blockhaul.volumes.base import Extent

Change = Literal["same", "changed", "added", "removed"]


@dataclass(frozen=True)
class MemberDiff:
    name: str
    change: Change
    old_size: int | None
    new_size: int | None
    extents: tuple[Extent, ...]
    """The blocks that differ. A volume counts as zeros past its end.

    Of a stream, the ranges of the new one that the old one has nowhere. A tree has none.
    """
    exact: bool
    """False if the block sizes or the kinds differ: all that holds data is then counted."""
    paths: tuple[PathDiff, ...] = ()
    """Of a tree, in order."""
    old_kind: str | None = None
    new_kind: str | None = None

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
    kinds = (old.kind if old else None, new.kind if new else None)
    sizes = (old.size if old else None, new.size if new else None)
    extents: Iterable[Extent] = ()
    paths: tuple[PathDiff, ...] = ()
    exact = True
    if old and new and old.kind != new.kind:
        size = max(old.size, new.size)
        extents, exact = extents_of([range(size)], 1, size), False
    elif TREE in kinds:
        paths = tuple(changed_paths(*(ListingReader(nodes, m) if m else None for m in (old, new))))
    elif STREAM in kinds:
        *earlier, last = (ListingReader(nodes, each) for each in (old, new) if each)
        extents = extents_of(new_ranges(next(iter(earlier), None), last), 1, last.member.size)
    else:
        extents, exact = _diff_volumes(nodes, old, new)
    change: Change = "added" if new else "removed"
    if old and new:
        # Equal paths and content may be listed in other nodes.
        is_same = old.root == new.root or (old.kind == new.kind == TREE and not paths)
        change = "same" if is_same else "changed"
    return MemberDiff(name, change, *sizes, tuple(extents), exact, paths, *kinds)


def _diff_volumes(
    nodes: NodeReader, old: Member | None, new: Member | None
) -> tuple[Iterator[Extent], bool]:
    maps = [MapReader(nodes, member) for member in (old, new) if member]
    size = max(each.member.size for each in maps)
    exact = len({each.block_size for each in maps}) == 1
    if old and new and exact:
        extents = extents_of(differing_runs(maps[0], maps[1]), new.block_size, size)
    else:
        byte_runs = heapq.merge(*map(_data_ranges, maps), key=lambda run: run.start)
        extents = extents_of(byte_runs, 1, size)
    return extents, exact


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

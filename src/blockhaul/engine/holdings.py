"""What each snapshot added, and what it alone holds, by location.

There are two passes over the maps, which read a node at most twice in all, however many snapshots
share it. Memory is two bits for each blob, and one more for those of the snapshot at hand.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from blockhaul.repository.blobs import Ref
from blockhaul.repository.keyring import DATA, META
from blockhaul.repository.map_reader import NODES_AT_ONCE, NodeReader, top_level_of
from blockhaul.repository.reach import Reach
from blockhaul.repository.snapshots import StoredSnapshot
from blockhaul.runtime.pool import batched

_SHARED = -1  # the owner of what lies below a node that several snapshots reach


@dataclass
class Sizes:
    """Of blobs, as stored."""

    data: int = 0
    meta: int = 0

    def add(self, area: str, refs: Iterable[Ref]) -> None:
        setattr(self, area, getattr(self, area) + sum(ref.length for ref in refs))


class Holdings(NamedTuple):
    added: list[Sizes]  # what no older snapshot has
    alone: list[Sizes]  # what no other snapshot has


class _Group(NamedTuple):
    owner: int  # a snapshot's position
    level: int
    refs: list[Ref]


_Visit = Callable[[int, str, list[Ref]], Iterable[tuple[int, list[Ref]]]]
"""Takes an owner, an area and blobs. Returns the nodes to descend into, with their owners."""


def holdings(nodes: NodeReader, snapshots: Sequence[StoredSnapshot]) -> Holdings:
    """`snapshots` are oldest first, and so are the results."""
    seen, shared = Reach(nodes), Reach(nodes)
    result = Holdings([Sizes() for _ in snapshots], [Sizes() for _ in snapshots])

    def share(owner: int, area: str, refs: list[Ref]) -> list[tuple[int, list[Ref]]]:
        if owner == _SHARED:
            return [(_SHARED, shared.add(area, refs))]
        again = shared.add(area, [ref for ref in refs if seen.has(area, ref)])
        new = seen.add(area, refs)
        result.added[owner].add(area, new)
        return [(owner, new), (_SHARED, again)]

    def count(owner: int, area: str, refs: list[Ref]) -> list[tuple[int, list[Ref]]]:
        own = [ref for ref in refs if not shared.has(area, ref)]
        result.alone[owner].add(area, own)
        return [(owner, own)]

    _walk(nodes, snapshots, share)
    _walk(nodes, snapshots, count)
    return result


def _walk(nodes: NodeReader, snapshots: Sequence[StoredSnapshot], visit: _Visit) -> None:
    """A pipeline with a stage for each level. Each stage meets the snapshots in their order, and
    fetches the nodes of many of them together."""
    tops = [
        _Group(owner, top_level_of(nodes.repo, member), [member.top])
        for owner, snapshot in enumerate(snapshots)
        for member in snapshot.record.members
        if member.top
    ]
    groups: Iterable[_Group] = tops
    for level in range(max((top.level for top in tops), default=0), 0, -1):
        groups = _children(nodes, level, _visited(nodes, level, groups, visit))
    deque(_visited(nodes, 0, groups, visit), maxlen=0)


def _visited(
    nodes: NodeReader, level: int, groups: Iterable[_Group], visit: _Visit
) -> Iterator[_Group]:
    """One group for each node to read. The tops of lower maps pass through."""
    area = META if level else DATA
    current, met = _SHARED, Reach(nodes)  # a snapshot does not share a blob with itself
    for group in groups:
        if group.level < level:
            yield group
            continue
        if group.owner not in (current, _SHARED):
            current, met = group.owner, Reach(nodes)
        refs = group.refs if group.owner == _SHARED else met.add(area, group.refs)
        for owner, chosen in visit(group.owner, area, refs):
            if level:
                yield from (_Group(owner, level, [ref]) for ref in chosen)


def _children(nodes: NodeReader, level: int, groups: Iterable[_Group]) -> Iterator[_Group]:
    for batch in batched(groups, NODES_AT_ONCE):
        nodes.repo.job.check()
        read = nodes.read(level, (group.refs[0] for group in batch if group.level == level))
        for group in batch:
            if group.level < level:
                yield group
            else:
                yield _Group(group.owner, level - 1, list(read.get(group.refs[0], {}).values()))

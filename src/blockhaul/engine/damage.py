"""From bad locations to the ranges of a volume, or the paths of a tree, that depend on them."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

from blockhaul.engine.files.losses import Loss, Losses
from blockhaul.engine.runs import extents_of
from blockhaul.repository.blobs import Ref
from blockhaul.repository.keyring import PackId
from blockhaul.repository.map_reader import NodeReader, top_level_of
from blockhaul.repository.maps import FANOUT_BITS
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import STREAM, TREE, Member
from blockhaul.volumes.base import Extent


class Bad(NamedTuple):
    """A block or node of a map that cannot be used."""

    level: int
    number: int
    ref: Ref

    @property
    def blocks(self) -> range:
        bits = self.level * FANOUT_BITS
        return range(self.number << bits, self.number + 1 << bits)


class DamageTracer:
    """Subtrees found clean are remembered, so snapshots that share them cost little more."""

    def __init__(self, repo: Repo, damage: Container[Ref]) -> None:
        self._damage = damage
        self._nodes = NodeReader(repo, on_damage=lambda ref, error: None)
        self._clean: defaultdict[PackId, int] = defaultdict(int)  # a bit for each ordinal

    def extents(self, member: Member) -> Iterator[Extent]:
        """A tree has none."""
        if member.kind == TREE:
            return iter(())
        if member.kind == STREAM:
            whole = Extent(0, member.size)
            lost = sorted(loss.extent or whole for loss in self.losses(member))
            ranges = (
                [range(member.size)] if whole in lost else [range(e.offset, e.end) for e in lost]
            )
            return extents_of(ranges, 1, member.size)
        runs = (bad.blocks for bad in self.trace(member))
        return extents_of(runs, member.block_size, member.size)

    def losses(self, member: Member) -> Iterator[Loss]:
        """Of a tree or a stream, in order."""
        if not sum(1 for _ in self.trace(member)):  # to its end, since it notes what is clean
            return iter(())
        return Losses(self._nodes, member, self._damage.__contains__, self._is_clean).find()

    def trace(self, member: Member) -> Iterator[Bad]:
        """In order. A node that is unreadable is bad, whether that was known or not.

        The numbers have a meaning only in a volume.
        """
        tops = [(0, member.top)] if member.top else []
        return self._trace(top_level_of(self._nodes.repo, member), tops)

    def _is_clean(self, ref: Ref) -> bool:
        return bool(self._clean[ref.pack] >> ref.ordinal & 1)

    def _trace(self, level: int, entries: Iterable[tuple[int, Ref]]) -> Iterator[Bad]:
        if level == 0:
            yield from (Bad(0, n, ref) for n, ref in entries if ref in self._damage)
            return
        unknown = [(n, ref) for n, ref in entries if not self._is_clean(ref)]
        read = self._nodes.read(level, (ref for _, ref in unknown if ref not in self._damage))
        for number, ref in unknown:
            if ref not in read:
                yield Bad(level, number, ref)
                continue
            children = ((number << FANOUT_BITS | slot, child) for slot, child in read[ref].items())
            clean = True
            for bad in self._trace(level - 1, children):
                clean = False
                yield bad
            self._clean[ref.pack] |= clean << ref.ordinal

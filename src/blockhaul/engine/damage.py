"""From bad locations to the ranges of a volume that depend on them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from blockhaul.engine.runs import extents_of
from blockhaul.repository.blobs import Ref
from blockhaul.repository.checks import Damage
from blockhaul.repository.keyring import PackId
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.maps import FANOUT_BITS, top_level
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import Member
from blockhaul.volumes.base import Extent


class DamageTracer:
    """Subtrees found clean are remembered, so snapshots that share them cost little more."""

    def __init__(self, repo: Repo, damage: Damage) -> None:
        self._damage = damage
        self._nodes = NodeReader(repo, on_damage=lambda ref, error: None)
        self._clean: defaultdict[PackId, int] = defaultdict(int)  # a bit for each ordinal

    def extents(self, member: Member) -> Iterator[Extent]:
        tops = [(0, member.top)] if member.top else []
        runs = self._trace(top_level(member.size, member.block_size), tops)
        return extents_of(runs, member.block_size, member.size)

    def _trace(self, level: int, entries: Iterable[tuple[int, Ref]]) -> Iterator[range]:
        if level == 0:
            yield from (range(n, n + 1) for n, ref in entries if ref in self._damage)
            return
        unknown = [(n, ref) for n, ref in entries if not self._clean[ref.pack] >> ref.ordinal & 1]
        read = self._nodes.read(level, (ref for _, ref in unknown if ref not in self._damage))
        for number, ref in unknown:
            if ref not in read:
                yield range(number << level * FANOUT_BITS, number + 1 << level * FANOUT_BITS)
                continue
            children = ((number << FANOUT_BITS | slot, child) for slot, child in read[ref].items())
            clean = True
            for run in self._trace(level - 1, children):
                clean = False
                yield run
            self._clean[ref.pack] |= clean << ref.ordinal

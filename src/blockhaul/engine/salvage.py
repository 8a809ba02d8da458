"""Reading a map past its damage, and keeping account of every block that is lost to it."""

import heapq
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator

from blockhaul.engine.node_ids import node_ids
from blockhaul.engine.reading import refuse_if_pruned
from blockhaul.engine.runs import extents_of, merged
from blockhaul.repository.blobs import Ref
from blockhaul.repository.checks import Damage, record_damage
from blockhaul.repository.keyring import DATA, META, PackId
from blockhaul.repository.map_reader import NODES_AT_ONCE, MapReader, NodeReader
from blockhaul.repository.maps import FANOUT, FANOUT_BITS, SLOT_MASK, Node
from blockhaul.repository.pack_reader import PackReader
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import Member, StoredSnapshot
from blockhaul.runtime.errors import DamageError, StoreError
from blockhaul.runtime.pool import batched, side_by_side
from blockhaul.volumes.base import Extent, ResizedVolume, Volume


class Salvage:
    """The bad locations that one restore has met. Safe to call from many threads."""

    def __init__(self, repo: Repo, snapshot: StoredSnapshot) -> None:
        self.repo = repo
        self.damage = Damage()
        self._snapshot = snapshot
        self._areas: dict[PackId, str] = {}
        self._lock = threading.Lock()

    def note(self, area: str, ref: Ref) -> None:
        with self._lock:
            is_news = ref.pack not in self._areas
            self._areas[ref.pack] = area
            self.damage.blobs[ref.pack].add(ref.ordinal)
        if is_news:
            refuse_if_pruned(self.repo, self._snapshot)

    def record(self) -> None:
        """Keep later backups off these locations, and off all of a pack that is gone."""
        if not self.damage:
            return
        repo = self.repo

        def widen(pack: PackId) -> None:
            try:
                PackReader(repo, self._areas[pack]).newest_layout(pack)
            except DamageError:
                self.damage.add(pack)
            except StoreError:  # the target is written, and its result must be heard
                pass

        side_by_side(repo.job, "salvage", widen, self._areas)
        try:
            record_damage(repo, self.damage)
        except StoreError as error:
            repo.job.warn(f"the damage is not recorded, so backups may build on it: {error}")


class SalvagedMap(MapReader):
    """A node that is unreadable counts as absent, and all that lies under it as lost."""

    def __init__(self, salvage: Salvage, member: Member) -> None:
        super().__init__(NodeReader(salvage.repo, lambda ref, _: salvage.note(META, ref)), member)
        self._salvage = salvage
        self._lock = threading.Lock()
        self._lost_nodes: defaultdict[int, dict[int, Ref]] = defaultdict(dict)  # by level
        self._lost_blocks: defaultdict[int, int] = defaultdict(int)  # by leaf, a bit for each

    def nodes(self, level: int, numbers: Iterable[int]) -> dict[int, Node]:
        return self._read(level, self.refs(level, numbers).items())

    def walk(self, level: int, first: int = 0, end: int = 1 << 63) -> Iterator[tuple[int, Ref]]:
        if level >= self.top_level:
            yield from super().walk(level, first, end)
            return
        parents = self.walk(level + 1, first >> FANOUT_BITS, (end + SLOT_MASK) >> FANOUT_BITS)
        for batch in batched(parents, NODES_AT_ONCE):
            for parent, node in self._read(level + 1, batch).items():
                for slot, ref in node.children.items():
                    if first <= (number := parent << FANOUT_BITS | slot) < end:
                        yield number, ref

    def _read(self, level: int, entries: Iterable[tuple[int, Ref]]) -> dict[int, Node]:
        lost = self._lost_nodes[level]
        refs = {number: ref for number, ref in entries if number not in lost}
        read = self._node_reader.read(level, refs.values())
        lost.update({number: ref for number, ref in refs.items() if ref not in read})
        return {number: Node(ref, read[ref]) for number, ref in refs.items() if ref in read}

    def lose(self, ref: Ref, numbers: list[int]) -> None:
        """Safe to call from many threads."""
        self._salvage.note(DATA, ref)
        with self._lock:
            for number in numbers:
                self._lost_blocks[number >> FANOUT_BITS] |= 1 << (number & SLOT_MASK)

    def is_unknown(self, block: int) -> bool:
        """Whether it lies under a node that was found unreadable."""
        return any(block >> level * FANOUT_BITS in lost for level, lost in self._lost_nodes.items())

    def spare_what_is_right(self, volume: Volume) -> None:
        """What `volume` holds under a lost node is not lost, if it gives that node's id."""
        repo, volume = self._salvage.repo, ResizedVolume(volume, self.member.size)
        for level, lost in self._lost_nodes.items():
            if runs := list(self._node_runs(level)):
                ids = node_ids(
                    repo, volume, self.block_size, level, runs, skip_holes=volume.holes_are_certain
                )
                for number in [number for number in ids if lost[number].id == ids[number]]:
                    del lost[number]

    def lost_extents(self) -> tuple[Extent, ...]:
        blocks = (
            range(leaf * FANOUT + slot, leaf * FANOUT + slot + 1)
            for leaf, bits in sorted(self._lost_blocks.items())
            for slot in range(FANOUT)
            if bits >> slot & 1
        )
        runs = heapq.merge(blocks, *map(self._node_runs, self._lost_nodes), key=lambda r: r.start)
        return tuple(extents_of(runs, self.block_size, self.member.size))

    def _node_runs(self, level: int) -> Iterator[range]:
        step = FANOUT**level
        return merged(range(n * step, (n + 1) * step) for n in sorted(self._lost_nodes[level]))

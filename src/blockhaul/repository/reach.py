"""Which blobs some maps refer to, by location, in a bit for each and a record for each pack."""

from collections import defaultdict
from collections.abc import Iterable

from blockhaul.repository.blobs import Ref
from blockhaul.repository.keyring import DATA, META, PackId
from blockhaul.repository.map_reader import NODES_AT_ONCE, NodeReader, top_level_of
from blockhaul.repository.maps import LEAF
from blockhaul.repository.snapshots import Member
from blockhaul.runtime.pool import batched


class Used:
    """Of one pack."""

    __slots__ = ("ordinals", "size")

    def __init__(self, ordinals: int = 0, size: int = 0) -> None:
        self.ordinals = ordinals  # a bit for each
        self.size = size  # of those blobs, as stored


class Reach:
    """For one thread. Each node is read once, however many snapshots share it."""

    def __init__(self, nodes: NodeReader) -> None:
        self._nodes = nodes
        self._known: Reach | None = None
        self.packs: dict[str, dict[PackId, Used]] = {META: {}, DATA: {}}

    @property
    def size(self) -> int:
        return sum(used.size for packs in self.packs.values() for used in packs.values())

    def beyond(self) -> "Reach":
        """An empty one that does not descend into the nodes of this one."""
        other = Reach(self._nodes)
        other._known = self
        return other

    def has(self, area: str, ref: Ref) -> bool:
        used = self.packs[area].get(ref.pack)
        return used is not None and bool(used.ordinals >> ref.ordinal & 1)

    def mark(self, members: Iterable[Member]) -> None:
        """Give many at once: their nodes are then fetched together."""
        for batch in batched(members, 8 * NODES_AT_ONCE):
            tops: defaultdict[int, list[Ref]] = defaultdict(list)
            for member in batch:
                level = top_level_of(self._nodes.repo, member)
                tops[level] += [member.top] if member.top else []
            for level, refs in tops.items():
                self._descend(level, self.add(META, refs))

    def add(self, area: str, refs: Iterable[Ref]) -> list[Ref]:
        """Returns those that are new."""
        packs, new = self.packs[area], []
        for ref in refs:
            used = packs.get(ref.pack) or packs.setdefault(ref.pack, Used())
            if not used.ordinals >> ref.ordinal & 1:
                used.ordinals |= 1 << ref.ordinal
                used.size += ref.length
                new.append(ref)
        return new

    def _descend(self, level: int, refs: list[Ref]) -> None:
        if self._known:
            refs = [ref for ref in refs if not self._known.has(META, ref)]
        refs.sort(key=lambda ref: (ref.pack, ref.ordinal))  # neighbours share a request
        for batch in batched(refs, NODES_AT_ONCE):
            read = self._nodes.read(level, batch)
            children = (ref for node in read.values() for ref in node.values())
            new = self.add(DATA if level == LEAF else META, children)
            if level > LEAF:
                self._descend(level - 1, new)

"""Recognising a clone. A few hits in the index lead to the map of the volume that it came from,
and that map finds the rest, however small the sample of the index is."""

import threading
from collections import Counter
from dataclasses import dataclass

from blockhaul.engine.dedupe import Dedupe
from blockhaul.repository.blobs import BlobId, Ref
from blockhaul.repository.leases import Lease
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.maps import FANOUT_BITS, LEAF, SLOT_MASK, Node
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import VOLUME, Member
from blockhaul.runtime.lru import Lru

_HITS_TO_ADOPT = 4
_MOST_PARENTS = 4
_WINDOW_LEAVES = 16  # fetched at once
_IDLE_WINDOWS = 4  # without a hit, after which a map is no longer worth its requests


@dataclass
class _Window:
    leaves: dict[int, Node]
    packs_checked: bool = False


@dataclass
class _Parent:
    map: MapReader
    windows: Lru[int, _Window]
    idle: int = 0


class SecondParents:
    """For one member. Safe to call from many threads."""

    def __init__(
        self, repo: Repo, lease: Lease, dedupe: Dedupe, like: Member, first_parent: Member | None
    ) -> None:
        self._repo = repo
        self._lease = lease
        self._dedupe = dedupe
        self._like = like
        self._first_parent = first_parent
        self._nodes = NodeReader(repo, on_damage=lambda ref, error: None)
        self._lock = threading.Lock()
        self._parents: list[_Parent] = []
        self._hits: Counter[str] = Counter()

    def find(self, number: int, block: BlobId) -> Ref | None:
        if not self._parents:
            return None
        with self._lock:
            self._parents = [parent for parent in self._parents if parent.idle <= _IDLE_WINDOWS]
            for parent in self._parents:
                if ref := self._find_in(parent, number, block):
                    return ref
        return None

    def note_hit(self, origin: str) -> None:
        """The index had a block that no parent had."""
        with self._lock:
            self._hits[origin] += 1
            hits = self._hits[origin]
            # Trying again at each doubling bounds the requests spent on a wrong guess.
            if hits >= _HITS_TO_ADOPT and hits.bit_count() == 1:
                self._adopt(origin)

    def _adopt(self, origin: str) -> None:
        snapshot = self._lease.second_parent(origin)
        taken = [self._first_parent, *(parent.map.member for parent in self._parents)]
        like = self._like
        members = [
            member
            for member in (snapshot.record.members if snapshot else [])
            if (member.kind, member.block_size) == (VOLUME, like.block_size) and member not in taken
        ]
        members.sort(key=lambda member: (member.name != like.name, abs(member.size - like.size)))
        windows = 2 + self._repo.job.budget.workers // 8
        adopted = [_Parent(MapReader(self._nodes, member), Lru(windows)) for member in members]
        self._parents = (adopted + self._parents)[:_MOST_PARENTS]

    def _find_in(self, parent: _Parent, number: int, block: BlobId) -> Ref | None:
        leaf_number = number >> FANOUT_BITS
        first = leaf_number - leaf_number % _WINDOW_LEAVES
        if (window := parent.windows.get(first)) is None:
            window = _Window(parent.map.nodes(LEAF, range(first, first + _WINDOW_LEAVES)))
            parent.windows.put(first, window)
            parent.idle += bool(window.leaves)
        leaf = window.leaves.get(leaf_number)
        ref = leaf.children.get(number & SLOT_MASK) if leaf else None
        if ref is None or ref.id != block:
            return None
        parent.idle = 0
        if not window.packs_checked:
            window.packs_checked = True
            refs = (child for node in window.leaves.values() for child in node.children.values())
            self._dedupe.check_packs({child.pack for child in refs})
        return ref if self._dedupe.is_sound(ref) else None

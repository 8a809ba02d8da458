"""What a copy has to do: which snapshots the other side lacks, and what each can build on."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from blockhaul.engine.catalog import Entry, list_entries
from blockhaul.engine.copy_source import Known, blocks_to_read, counterpart
from blockhaul.engine.files.copy_reads import pieces_to_read
from blockhaul.repository.keyring import PackId
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.marks import Mark
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import VOLUME, Member, StoredSnapshot, original_of
from blockhaul.runtime.errors import DamageError


class Held(NamedTuple):
    """A snapshot of the destination."""

    time: int
    id: str
    original: str
    mark: Mark

    @property
    def is_forgotten(self) -> bool:
        return self.mark.state == "forgotten"

    @property
    def is_copy(self) -> bool:
        return self.id != self.original


class Base(NamedTuple):
    snapshot: StoredSnapshot  # in the source
    parent: str | None  # its id in the destination, unless a backup would choose that anyway
    has_tokens: bool  # or else the destination has the original, with those of its own source


class Holdings:
    """What the destination has, or will have."""

    def __init__(self, entries: Iterable[Entry], known: Known) -> None:
        self.by_original: dict[str, Held] = {}
        self._by_name: defaultdict[str, list[Held]] = defaultdict(list)
        self._known = known
        self._originals = {each.key.id: original for original, each in known.items()}
        for entry in entries:
            if entry.stored:
                self.add(entry.stored, entry.key.id, entry.mark)

    def add(self, snapshot: StoredSnapshot, id_there: str, mark: Mark) -> None:
        held = Held(snapshot.key.time, id_there, original_of(snapshot), mark)
        bisect.insort(self._by_name[snapshot.record.name], held)
        if not (held.is_forgotten and held.original in self.by_original):
            self.by_original[held.original] = held

    def base_of(self, snapshot: StoredSnapshot) -> Base | None:
        """The nearest of its name that both sides have, or else its parent of another name."""
        row = self._by_name[snapshot.record.name]
        place = bisect.bisect_left(row, snapshot.key.time, key=lambda held: held.time)
        nearest = (row[at] for at in chain(reversed(range(place)), range(place, len(row))))
        parent = self.by_original.get(self._originals.get(snapshot.record.parent or "", ""))
        for held in chain(nearest, [parent] if parent else []):
            if (found := self._known.get(held.original)) is None:
                continue
            if held.is_copy and row and held is row[-1]:
                return Base(found, None, has_tokens=True)
            # Without tokens the changes are given as a list, which describes one volume.
            if not held.is_forgotten and (held.is_copy or len(snapshot.record.members) == 1):
                return Base(found, held.id, held.is_copy)
        return None


def entries_of(repo: Repo, names: Sequence[str | None]) -> list[Entry]:
    """The forgotten too. The name None stands for all."""
    return [
        entry
        for name in names
        for forgotten in (False, True)
        for entry in list_entries(repo, name, forgotten=forgotten)
    ]


def survey(
    nodes: NodeReader, snapshot: StoredSnapshot, base: Base | None, packs: set[PackId]
) -> int:
    """Add the packs that copying a snapshot reads. Returns the bytes of the blocks."""

    def add(member: Member, old: Member | None) -> int:
        size = 0
        if member.kind != VOLUME:  # an original there has the stamps of its own source
            for piece in pieces_to_read(nodes, member, old if base and base.has_tokens else None):
                packs.add(piece.ref.pack)
                size += piece.length
            return size
        for number, ref in blocks_to_read(nodes, member, old):
            packs.add(ref.pack)
            size += min(member.block_size, member.size - number * member.block_size)
        return size

    total = 0
    for member in snapshot.record.members:
        try:
            total += add(member, base and counterpart(base.snapshot, snapshot, member))
        except DamageError:  # it may be the base's
            total += add(member, None)
    return total

"""Healing packs in place, which mends every snapshot that uses them at once."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.engine.damage import DamageTracer
from blockhaul.engine.repair.donors import Donors, Offer
from blockhaul.engine.repair.pack import Outcome, PackHealer
from blockhaul.engine.survey import Survey
from blockhaul.repository.blobs import BlobId, Ref, hash_blob
from blockhaul.repository.block_reader import BlockReader
from blockhaul.repository.checks import Damage
from blockhaul.repository.config import MAX_BLOCK_SIZE
from blockhaul.repository.keyring import DATA, META, PackId
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.reach import Reach
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import VOLUME, Member, StoredSnapshot
from blockhaul.runtime.buffers import BufferPool, allocate
from blockhaul.runtime.errors import DamageError
from blockhaul.stores.base import ArchivedError
from blockhaul.volumes.base import Extent

_BLOBS_AT_ONCE = 1 << 16  # each batch walks the maps again
_MOST_PLACES = 8  # that are tried for one blob


class Finder(Reach):
    """Tells of each location in one area, the first time that a map refers to it."""

    def __init__(self, repo: Repo, area: str, on_new: Callable[[list[Ref]], None]) -> None:
        super().__init__(NodeReader(repo, lambda ref, error: None))
        self._area = area
        self._on_new = on_new

    def add(self, area: str, refs: Iterable[Ref]) -> list[Ref]:
        new = super().add(area, refs)
        if area == self._area:
            self._on_new(new)
        return new


def heal_packs(
    repo: Repo, area: str, found: Survey, bad: Damage, donors: Donors, *, dry_run: bool
) -> dict[PackId, Outcome]:
    """Those of the surveyed packs in which `bad` names a needed blob."""
    used, suspects = found.needs.packs[area], found.suspects(area, bad)
    healer = PackHealer(repo, area, donors.mirror if area == META else None, dry_run=dry_run)
    outcomes = {}
    if area == DATA and suspects:
        donors.thaw_packs(repo, suspects)
    for batch in _batches({pack: used[pack].ordinals.bit_count() for pack in suspects}):
        needed: dict[PackId, dict[int, Ref]] = {pack: {} for pack in batch}
        for ref in _refs(repo, area, found.snapshots, attrgetter("pack"), needed):
            needed[ref.pack][ref.ordinal] = ref
        supply = _Supply(repo, donors)
        if area == DATA:
            supply.prepare([ref for refs in needed.values() for ref in refs.values()], found, bad)
        repo.job.begin(f"healing {area} packs", sum(used[pack].size for pack in batch))
        for pack in batch:
            with donors.trying():
                outcomes[pack] = healer.heal(pack, needed[pack], bad.of(pack), supply.donate)
            repo.job.advance(used[pack].size)
    return outcomes


def _batches(counts: Mapping[PackId, int]) -> Iterator[list[PackId]]:
    batch, total = [], 0
    for pack, count in counts.items():
        batch.append(pack)
        total += count
        if total >= _BLOBS_AT_ONCE:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _refs(
    repo: Repo,
    area: str,
    snapshots: Iterable[StoredSnapshot],
    key: Callable[[Ref], bytes],
    among: Container[bytes],
) -> list[Ref]:
    refs: list[Ref] = []
    finder = Finder(repo, area, lambda new: refs.extend(r for r in new if key(r) in among))
    finder.mark(member for snapshot in snapshots for member in snapshot.record.members)
    return refs


@dataclass
class _Stay:
    """A block at one place of one volume or file, from a snapshot until a time."""

    snapshot: StoredSnapshot
    member: Member
    until: int


class _Supply:
    """Blocks by their ids: from elsewhere in the repository, or else from the donors."""

    def __init__(self, repo: Repo, donors: Donors) -> None:
        self._repo = repo
        self._donors = donors
        self._reader = BlockReader(repo)
        self._outputs = BufferPool(MAX_BLOCK_SIZE, repo.job.budget.fetchers)
        self._hash_key = repo.keyring.hash_key("block")
        self._elsewhere: defaultdict[BlobId, list[Ref]] = defaultdict(list)
        self._offers: defaultdict[BlobId, list[tuple[list[Offer], Extent]]] = defaultdict(list)

    def prepare(self, refs: Sequence[Ref], found: Survey, bad: Damage) -> None:
        """For any of `refs`, since more than `bad` may turn out to be. It thaws for those."""
        ids = {ref.id for ref in refs}
        others = _refs(self._repo, DATA, found.snapshots, attrgetter("id"), ids)
        for other in sorted(others, key=bad.__contains__):
            self._elsewhere[other.id].append(other)
        lost = {ref.id: self._elsewhere.get(ref.id, [ref])[0] for ref in refs if ref in bad}
        self._donors.thaw_packs(self._repo, (ref.pack for ref in lost.values() if ref not in bad))
        if self._donors.are_given:
            self._gather_offers(frozenset(refs), found.snapshots)
            self._donors.thaw(
                (offers[0], [extent])
                for block, best in lost.items()
                if best in bad
                for offers, extent in self._offers.get(block, [])[:1]
            )

    def donate(self, ref: Ref) -> bytes | memoryview | None:
        others = [other for other in self._elsewhere.get(ref.id, ()) if other != ref]
        for other in others[:_MOST_PLACES]:
            with contextlib.suppress(DamageError, ArchivedError):
                return self._read(other)
        for offers, extent in self._offers.get(ref.id, ()):
            block = allocate(extent.length)
            for offer in offers:
                with self._donors.trying():
                    offer.volume.read_into(block, extent.offset)
                    if hash_blob(self._hash_key, block) == ref.id:
                        return block
        return None

    def _read(self, ref: Ref) -> bytes:
        blocks = []

        def visit(ref: Ref, cipher: AESGCM, sealed: memoryview) -> None:
            with self._outputs.borrow() as out:
                blocks.append(bytes(out[: self._reader.open(ref, cipher, sealed, out)]))

        self._reader.packs.fetch([ref], visit)
        return blocks[0]

    def _gather_offers(self, refs: frozenset[Ref], snapshots: Iterable[StoredSnapshot]) -> None:
        stays: defaultdict[BlobId, dict[tuple[str, str, bytes, Extent], _Stay]] = defaultdict(dict)
        tracer = DamageTracer(self._repo, refs)
        for snapshot in snapshots:  # oldest first
            for member in snapshot.record.members:
                for ref, path, extent in _places(tracer, member):
                    places, volume = stays[ref.id], (snapshot.key.tag, member.origin)
                    place = (*volume, path, extent)
                    if place in places:
                        places[place].until = snapshot.key.time
                    elif sum(other[:2] == volume for other in places) < _MOST_PLACES:
                        places[place] = _Stay(snapshot, member, snapshot.key.time)
        shared: dict[tuple[str, str, int, bytes], list[Offer]] = {}
        for block, places in stays.items():
            for (_, _, path, extent), stay in places.items():
                key = (stay.snapshot.key.id, stay.member.name, stay.until, path)
                if key not in shared:
                    shared[key] = self._donors.offers(stay.snapshot, stay.member, stay.until, path)
                if shared[key]:
                    self._offers[block].append((shared[key], extent))


def _places(tracer: DamageTracer, member: Member) -> Iterator[tuple[Ref, bytes, Extent]]:
    """Of the blocks or chunks that it traces. A volume's path is empty."""
    if member.kind != VOLUME:
        yield from ((x.ref, x.path, x.extent) for x in tracer.losses(member) if x.ref and x.extent)
        return
    for level, number, ref in tracer.trace(member):
        if level == 0:
            offset = number * member.block_size
            yield ref, b"", Extent(offset, min(member.block_size, member.size - offset))

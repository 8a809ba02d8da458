"""The `checks/damage/` objects: locations that were found bad, which no backup reuses.

A listing can miss both a record and the one that replaces it. So a record is deleted only when
none of the packs that it names has any damage left, and until then it is merely overruled.
"""

import contextlib
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Self

import msgspec
from blake3 import blake3

from blockhaul.repository.blobs import Ordinal, Ref
from blockhaul.repository.keyring import DATA, META, PackId
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.packs import newest_generation
from blockhaul.repository.proof_log import tidy_proofs
from blockhaul.repository.prunes import look
from blockhaul.repository.reach import Reach
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import Member, SnapshotKey, snapshot_keys
from blockhaul.runtime.errors import DamageError, DeniedError, ObjectMissingError, StoreError
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import side_by_side
from blockhaul.stores.retrying import ONE_ATTEMPT

ALL = -1
"""A set of ordinals is a number with a bit for each, so a negative one means "all but some"."""

_PREFIX = "checks/damage/"
_NAME = re.compile(_PREFIX + "[0-9a-f]{32}")


class _DamageRecord(msgspec.Struct, frozen=True):
    packs: list[PackId]
    blobs: list[tuple[PackId, Ordinal]]
    spared: dict[PackId, list[Ordinal]] = {}  # the sound blobs of some of `packs`
    replaces: list[str] = []
    time: int = 0  # when the newest of it was found


class _Members(msgspec.Struct, frozen=True):
    """Of a snapshot, a checkpoint or a fence."""

    members: list[Member] = []


class Damage:
    """A set of bad locations: whole packs, and single blobs."""

    def __init__(self) -> None:
        self.packs: set[PackId] = set()
        self.blobs: defaultdict[PackId, set[int]] = defaultdict(set)
        self._spared: dict[PackId, int] = {}  # what is sound in some of `packs`
        # Of the records that it was read from:
        self.records: dict[str, _DamageRecord | DamageError] = {}
        self.digest = b""
        self.time = 0

    @classmethod
    def from_bits(cls, *parts: Mapping[PackId, int]) -> Self:
        damage = cls()
        for part in parts:
            for pack, ordinals in part.items():
                damage.add(pack, ordinals)
        return damage

    def __bool__(self) -> bool:
        return bool(self.packs or self.blobs)

    def __contains__(self, ref: object) -> bool:
        return isinstance(ref, Ref) and (
            ref.ordinal in self.blobs.get(ref.pack, ())
            or (ref.pack in self.packs and not self._spared.get(ref.pack, 0) >> ref.ordinal & 1)
        )

    def of(self, pack: PackId) -> int:
        whole = ~self._spared.get(pack, 0) if pack in self.packs else 0
        return whole | bits_of(self.blobs.get(pack, ()))

    def by_pack(self) -> dict[PackId, int]:
        return {pack: self.of(pack) for pack in self.packs | self.blobs.keys()}

    def add(self, pack: PackId, ordinals: int = ALL) -> None:
        if ordinals < 0:
            self._spared[pack] = ~(self.of(pack) | ordinals)
            self.packs.add(pack)
        elif ordinals:
            self.blobs[pack].update(ordinals_in(ordinals))


def bits_of(ordinals: Iterable[int]) -> int:
    return sum(1 << n for n in set(ordinals))


def ordinals_in(bits: int) -> list[int]:
    return [n for n in range(bits.bit_length()) if bits >> n & 1]


def read_damage(
    repo: Repo, on_unreadable: Callable[[DamageError], None] = lambda error: None
) -> Damage:
    damage, names = Damage(), []
    for found in repo.store.list_sorted(_PREFIX):
        if _NAME.fullmatch(found.name):
            try:
                damage.records[found.name] = repo.read_record(found.name, _DamageRecord)
            except ObjectMissingError:
                continue
            except DamageError as error:
                damage.records[found.name] = error
    replaced = {name for record in damage.records.values() for name in _replaced_by(record)}
    for name, record in damage.records.items():
        if name in replaced:
            continue
        if isinstance(record, DamageError):
            on_unreadable(record)
        elif record.packs or record.blobs:
            names.append(name)
            damage.time = max(damage.time, record.time)
            for pack in record.packs:
                damage.add(pack, ~bits_of(record.spared.get(pack, ())))
            for pack, ordinal in record.blobs:
                damage.blobs[pack].add(ordinal)
    if names:
        damage.digest = blake3("".join(names).encode()).digest()
    return damage


@contextlib.contextmanager
def recording_damage(repo: Repo) -> Iterator[None]:
    """Keeps later backups off a pack that a reader stumbles on, if the store takes the record."""
    try:
        yield
    except DamageError as error:
        if error.pack is not None:
            found = Damage()
            found.add(PackId(error.pack))
            with contextlib.suppress(StoreError):
                afresh = repo.for_job(Job(), ONE_ATTEMPT)  # the reader's job has stopped
                record_damage(afresh, found)
        raise


def record_damage(repo: Repo, found: Damage, found_at: int | None = None) -> None:
    """Store what is news. What is known is read afresh, since a repair may have cleared it."""
    known = read_damage(repo)
    if news := {pack: bad for pack, bad in found.by_pack().items() if bad & ~known.of(pack)}:
        _write(repo, news, [], found_at or time.time_ns())


def revise_damage(repo: Repo, known: Damage, now_bad: dict[PackId, int]) -> None:
    """Overrule the records of `known` for some packs, which were examined after it was read."""
    remaining = {pack: bad for pack, bad in (known.by_pack() | now_bad).items() if bad}
    unreadable = any(isinstance(record, DamageError) for record in known.records.values())
    if remaining != known.by_pack() or unreadable:
        _write(repo, remaining, list(known.records), known.time)
        with contextlib.suppress(DeniedError):
            _delete_outdated(repo, read_damage(repo), ())


def tidy_checks(
    repo: Repo, packs_that_exist: Container[PackId], snapshot_ids: Container[str]
) -> None:
    """Delete what is outdated. The arguments may be stale: they only say what is sure to stay."""
    with contextlib.suppress(DeniedError):  # locked objects are left to a later prune
        damage = read_damage(repo)
        absent = {pack for pack in damage.by_pack() if pack not in packs_that_exist}
        _delete_outdated(repo, damage, _gone(repo, absent))
    with contextlib.suppress(DeniedError):
        tidy_proofs(repo, snapshot_ids)


def _write(repo: Repo, bad: dict[PackId, int], replaces: list[str], found_at: int) -> None:
    record = _DamageRecord([], [], {}, replaces, found_at)
    for pack, ordinals in sorted(bad.items()):
        if ordinals > 0:
            record.blobs.extend((pack, n) for n in ordinals_in(ordinals))
        else:
            record.packs.append(pack)
            record.spared.update({pack: ordinals_in(~ordinals)} if ~ordinals else {})
    repo.write_record(_PREFIX + os.urandom(16).hex(), record)


def _replaced_by(record: _DamageRecord | DamageError) -> list[str]:
    return [] if isinstance(record, DamageError) else record.replaces


def _delete_outdated(repo: Repo, damage: Damage, gone: Container[PackId]) -> None:
    """A record goes after those that it overrules, or they would hold again."""
    left = dict(damage.records)

    def is_outdated(name: str, record: _DamageRecord | DamageError) -> bool:
        if isinstance(record, DamageError):
            return any(name in _replaced_by(other) for other in left.values())
        packs = {*record.packs, *(pack for pack, _ in record.blobs)}
        holds = any(damage.of(pack) and pack not in gone for pack in packs)
        return not holds and left.keys().isdisjoint(record.replaces)

    while outdated := [name for name, record in left.items() if is_outdated(name, record)]:
        for name in outdated:
            repo.store.delete(name)
            del left[name]


def _gone(repo: Repo, packs: set[PackId]) -> set[PackId]:
    """A pack that is missing is not gone while any map refers to it: it is lost."""

    def exists(pack: PackId) -> bool:
        return any(newest_generation(repo.store, area, pack) for area in (DATA, META))

    if not (packs := {pack for pack in packs if not exists(pack)}):
        return packs
    before, reach = look(repo), Reach(NodeReader(repo))

    def read(key: SnapshotKey) -> list[Member] | None:
        try:  # checkpoints and forgotten snapshots can be parents too
            record = repo.read_record(key.object_name, _Members)
        except (DamageError, ObjectMissingError):
            return None
        return record.members

    keys = [key for key in snapshot_keys(repo) if before.counts(key.id, key.number)]
    members = side_by_side(repo.job, "snapshots", read, keys)
    if None in members:
        return set()
    try:
        reach.mark(member for each in members for member in each or ())
    except DamageError:
        return set()
    # A running backup may inherit such a reference, but its parent stays until the next verdict.
    if look(repo, before).verdict_number != before.verdict_number:
        return set()
    return packs - reach.packs[DATA].keys() - reach.packs[META].keys()

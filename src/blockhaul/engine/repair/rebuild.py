"""Replacing a snapshot whose map or record is damaged with an equal one, made by a backup.

A node names locations, and only a backup's lease keeps a prune from deleting those meanwhile.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from blockhaul.engine.backup import BackupOptions, backup
from blockhaul.engine.catalog import find_snapshot, match_member
from blockhaul.engine.damage import Bad, DamageTracer
from blockhaul.engine.diff import differing_runs
from blockhaul.engine.repair.donors import (
    Donors,
    Offer,
    is_twin,
    nearest,
    offer_of,
    outline,
)
from blockhaul.engine.repair.patchwork import Patch, Patchwork, id_at
from blockhaul.engine.repair.trees import Stock, StoredTree, stocks
from blockhaul.engine.runs import extents_of
from blockhaul.repository.checks import Damage
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.marks import State, put_mark, read_mark
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import VOLUME, Member, SnapshotKey, StoredSnapshot, original_of
from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.job import Job, Observer, Progress
from blockhaul.runtime.pool import Pool
from blockhaul.volumes.base import Extent
from blockhaul.volumes.source import Capture, CapturedVolume, Request, Source, UntrackedError

_Plan = tuple[StoredSnapshot, Sequence[Patchwork | Stock]]
"""The snapshot to be, and what each of its members is made of."""


@dataclass(frozen=True)
class Rebuilt:
    snapshot: str
    """The damaged one, which is now forgotten."""
    name: str
    replacement: str | None
    """None in a dry run."""


class Rebuilder:
    def __init__(
        self,
        repo: Repo,
        donors: Donors,
        sound: Iterable[StoredSnapshot],
        bad: Damage,
        *,
        dry_run: bool,
    ) -> None:
        self._repo = repo
        self._donors = donors
        self._dry_run = dry_run
        self._tracer = DamageTracer(repo, bad)
        self._nodes = NodeReader(repo)
        self._sound: defaultdict[str, list[StoredSnapshot]] = defaultdict(list)  # by name tag
        self._by_root: dict[bytes, Member] = {}
        self._ids: dict[object, bytes | None] = {}
        for snapshot in sound:
            self._note_sound(snapshot)

    def replace(self, key: SnapshotKey, snapshot: StoredSnapshot | None) -> Rebuilt | None:
        """`snapshot` is None if its record is unreadable. Returns None if it cannot be done."""
        # An earlier repair may have been stopped before it forgot the damaged one.
        new = next((s for s in self._sound[key.tag] if _stands_for(s, key, snapshot)), None)
        if new is None:
            for model, parts in self._piece(snapshot) if snapshot else self._donors_twin(key):
                if self._dry_run:
                    return Rebuilt(key.id, model.record.name, None)
                with self._donors.trying():
                    new = self._back_up(model, parts)
                    break
            if new is None:
                return None
            if not _stands_for(new, key, snapshot):
                self._mark(new.key, "forgotten")
                self._repo.job.warn(f"snapshot {key.id} came out otherwise; run this again")
                return None
            self._note_sound(new)
        if self._dry_run:
            return Rebuilt(key.id, new.record.name, None)
        if (state := read_mark(self._repo, key.id).state) != "kept":
            self._mark(new.key, state)
        self._mark(key, "forgotten")
        return Rebuilt(key.id, new.record.name, new.key.id)

    def _note_sound(self, snapshot: StoredSnapshot) -> None:
        self._sound[snapshot.key.tag].append(snapshot)
        self._by_root |= {member.root: member for member in snapshot.record.members}

    def _mark(self, key: SnapshotKey, state: State) -> None:
        while (mark := read_mark(self._repo, key.id)).state != state:
            put_mark(self._repo, key.id, mark, state, key.number)

    def _donors_twin(self, key: SnapshotKey) -> Iterator[_Plan]:
        if found := self._donors.twin(key):
            twin, nodes = found
            parts = [
                Patchwork(offer_of(nodes, m, m.size), [])
                if m.kind == VOLUME
                else StoredTree(nodes, m)
                for m in twin.record.members
            ]
            yield twin, parts

    def _piece(self, snapshot: StoredSnapshot) -> Iterator[_Plan]:
        """Where a tree has several stocks, each gets its turn."""
        lost = [list(self._tracer.trace(member)) for member in snapshot.record.members]
        if any(bad.level == 0 for each in lost for bad in each):  # no donor had that block
            return
        choices: list[Sequence[Patchwork | Stock]] = []
        for member, nodes in zip(snapshot.record.members, lost, strict=True):
            if member.kind != VOLUME:
                if here := self._by_root.get(member.root) if nodes else member:
                    choices.append([StoredTree(self._nodes, here)])
                else:
                    choices.append(list(stocks(self._donors, snapshot, member, self._repo.job)))
                continue
            patches = list(self._patches(snapshot, member, nodes))
            if len(patches) < len(nodes):
                return
            patches.sort(key=lambda patch: patch.extent)
            choices.append([Patchwork(offer_of(self._nodes, member, member.size), patches)])
        for turn in range(max(map(len, choices)) if all(choices) else 0):
            yield snapshot, [each[min(turn, len(each) - 1)] for each in choices]

    def _patches(
        self, snapshot: StoredSnapshot, member: Member, nodes: list[Bad]
    ) -> Iterator[Patch]:
        """Here, equal ids prove equal bytes. What a donor offers must be read and hashed."""
        missing = {n: next(extents_of([n.blocks], member.block_size, member.size)) for n in nodes}
        others = [other for _, other in nearest(self._sound[snapshot.key.tag], snapshot, member)]
        for other in filter(None, [self._by_root.get(member.root), *others]):
            volume_map = MapReader(self._nodes, other)
            for node in list(missing) if other.block_size == member.block_size else ():
                found = volume_map.refs(node.level, [node.number]).get(node.number)
                if found and found.id == node.ref.id:
                    yield Patch(node, missing.pop(node), offer_of(self._nodes, other, member.size))
        for offer in self._donors.offers(snapshot, member) if missing else ():
            self._donors.thaw([(offer, missing.values())])
            for node in list(missing):
                with self._donors.trying():
                    if self._holds(offer, member, node):
                        yield Patch(node, missing.pop(node), offer)

    def _holds(self, offer: Offer, member: Member, node: Bad) -> bool:
        """A donor's range is hashed once, however many snapshots ask for it."""
        place = (offer.label, member.size, member.block_size, node.level, node.number)
        if place not in self._ids:
            self._ids[place] = id_at(self._repo, offer.volume, member.block_size, node)
        return self._ids[place] == node.ref.id

    def _back_up(self, model: StoredSnapshot, parts: Sequence[Patchwork | Stock]) -> StoredSnapshot:
        repo, record = self._repo, model.record
        made_of = list(zip(record.members, parts, strict=True))
        volumes = [(member, part) for member, part in made_of if isinstance(part, Patchwork)]
        siblings = self._sound[repo.name_tag(record.name)]
        base = min(siblings, key=lambda each: abs(each.key.time - model.key.time), default=None)
        captured, changes = [], None
        for member, volume in volumes:
            alone = len(parts) == 1
            old = base and match_member(base, member.name, member.origin, alone=alone)
            is_here = volume.rest.stored and volume.rest.stored[0] is repo
            changes = self._changes(old, member, volume) if old and is_here else None
            reads = [Extent(0, member.size)] if changes is None else changes
            self._donors.thaw(
                (offer, [piece]) for read in reads for offer, piece in volume.pieces(*read)
            )
            since = functools.partial(_changes_since, old.token if old else None, changes)
            captured.append(
                CapturedVolume(member.name, volume, token=member.token, changes_since=since)
            )
        options = BackupOptions(
            name=record.name,
            tags=record.tags,
            parent=base.key.id if base else None,
            changed=changes if len(parts) == 1 else None,  # its parent may have no token
            checkpoint_every=math.inf,  # nothing may be committed before `confirm`
            original=model,
        )

        def confirm() -> None:
            for member, volume in volumes:
                for node, _, offer in (each for each in volume.patches if not each.offer.stored):
                    if id_at(repo, offer.volume, member.block_size, node) != node.ref.id:
                        raise VolumeError("the source changed while it was read")

        with (
            repo.job.step(repo.job.budget, _Progress(repo.job)) as job,
            Pool(job, job.budget.fetchers, "fetch") as pool,
        ):
            trees = [
                part.captured(member, self._donors, pool)
                for member, part in made_of
                if not isinstance(part, Patchwork)
            ]
            capture = Capture(
                captured, attachments=record.attachments, confirm=confirm, trees=trees
            )
            source = _Fixed(record.source, capture)
            made = backup(repo.for_job(job), [source], options).snapshot
        return find_snapshot(repo, made.id)

    def _changes(self, old: Member, new: Member, volume: Patchwork) -> list[Extent] | None:
        if old.block_size != new.block_size:
            return None
        if old.root == new.root:
            return []
        nodes = NodeReader(self._repo, lambda ref, error: None)
        before = MapReader(nodes, old)
        runs = differing_runs(before, MapReader(nodes, new))
        changes = list(extents_of(runs, new.block_size, new.size))
        for node, extent, _ in volume.patches:  # a lost node seems to have no blocks
            found = before.refs(node.level, [node.number]).get(node.number)
            if found is None or found.id != node.ref.id:
                changes.append(extent)
        return sorted(changes)


def _stands_for(new: StoredSnapshot, key: SnapshotKey, old: StoredSnapshot | None) -> bool:
    if old is None:
        return is_twin(new, key)
    return original_of(new) == original_of(old) and _content(new) == _content(old)


def _content(snapshot: StoredSnapshot) -> object:
    """A tree's root depends on where its files were cut, so its lineage has to vouch for it."""
    record = snapshot.record
    members = {m.name: m.root if m.kind == VOLUME else outline(m) for m in record.members}
    return members, record.attachments


def _changes_since(known: str | None, changes: Sequence[Extent] | None, token: str) -> list[Extent]:
    if changes is None or token != known:
        raise UntrackedError("there is no sound snapshot to build on")
    return list(changes)


class _Fixed(Source):
    def __init__(self, identity: str, capture: Capture) -> None:
        self.identity = identity
        self._capture = capture

    def capture(self, request: Request) -> contextlib.nullcontext[Capture]:
        return contextlib.nullcontext(self._capture)


class _Progress(Observer):
    """The backup's warnings are of the damage that is being repaired, so they are dropped."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def progress(self, progress: Progress) -> None:
        self._job.begin(f"rebuilding {progress.phase}", progress.total)
        self._job.advance(progress.done)

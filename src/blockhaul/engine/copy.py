"""Copying snapshots to another repository. Each copy is a backup, with all that that promises."""

import contextlib
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from blockhaul.engine.backup import BackupOptions, backup
from blockhaul.engine.catalog import Entry, find_entry, time_of, usable
from blockhaul.engine.copy_plan import Base, Holdings, entries_of, survey
from blockhaul.engine.copy_source import Shares, SnapshotSource
from blockhaul.engine.reading import PrunedError, minding_prunes
from blockhaul.engine.standing import touched_by_damage
from blockhaul.engine.thaw import Thaw, Thawing, check_tier, explaining_frozen, needs_thawing, thaw
from blockhaul.repository.checks import recording_damage
from blockhaul.repository.keyring import PackId
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.marks import Mark, put_mark
from blockhaul.repository.receipts import put_receipt, receipts_among
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import StoredSnapshot, original_of
from blockhaul.runtime.errors import DamageError, DeniedError, UsageError
from blockhaul.runtime.job import Observer, Relay, Requests
from blockhaul.runtime.rdma_use import RdmaUse
from blockhaul.stores.base import ArchivedError

State = Literal["copied", "present", "forgotten", "pruned", "damaged"]


@dataclass(frozen=True)
class Copied:
    """What became of one snapshot."""

    id: str
    name: str | None
    """None if the snapshot is unreadable."""
    time: datetime
    state: State
    """`forgotten` by the destination, which had it. `pruned` here while the copy ran."""
    copy: str | None = None
    """Its id in the destination."""
    bytes_read: int = 0
    """In a dry run, what would be read."""
    error: str | None = None


@dataclass(frozen=True)
class CopyResult:
    snapshots: tuple[Copied, ...]
    """Oldest first."""
    bytes_new: int
    """Not found in the destination; before compression."""
    bytes_downloaded: int
    bytes_uploaded: int
    thaw: Thaw | None
    """If the source's storage class needs thawing."""
    seconds: float
    requests: Requests
    """To both repositories."""
    rdma: RdmaUse
    warnings: tuple[str, ...]

    @property
    def bytes_read(self) -> int:
        return sum(each.bytes_read for each in self.snapshots)

    @property
    def ok(self) -> bool:
        return all(each.state != "damaged" for each in self.snapshots)


@dataclass(frozen=True)
class CopyOptions:
    wanted: Sequence[str] | None  # None for all that the destination has never had
    dry_run: bool
    thawing: Thawing
    on_outcome: Callable[[Copied], None]
    observer: Observer


def copy(source: Repo, destination: Repo, options: CopyOptions) -> CopyResult:
    """Both must be of one job."""
    job = source.job
    if source.config.repository == destination.config.repository:
        raise UsageError(
            f"{destination.store.location} is the repository that is copied from, or a "
            "file-by-file copy of it; give --to another, made by `blockhaul init`"
        )
    source.keyring.require_reading("copy")
    check_tier(source, options.thawing)
    outcomes, thawed = _Copy(source, destination, options).run()
    return CopyResult(
        snapshots=tuple(outcomes),
        bytes_new=job.counts["new"],
        bytes_downloaded=job.counts["downloaded"],
        bytes_uploaded=job.counts["uploaded"],
        thaw=thawed,
        seconds=job.seconds,
        requests=job.requests,
        rdma=job.rdma,
        warnings=job.warnings,
    )


class _Copy:
    def __init__(self, source: Repo, destination: Repo, options: CopyOptions) -> None:
        self._source = source
        self._destination = destination
        self._options = options
        self._job = source.job
        self._shares = Shares.of(source.job.budget)
        self._chosen, names = self._choose()
        here = entries_of(source, names)
        if options.wanted is None:
            self._chosen = [entry for entry in here if entry.mark.state != "forgotten"]
        self._known = {original_of(e.stored): e.stored for e in here + self._chosen if e.stored}
        self._there = entries_of(destination, names)
        for entry in self._there:
            if entry.stored is None:
                self._job.warn(
                    f"snapshot {entry.key.id} of the destination is unreadable; if it is a copy, "
                    "give the id of its original to copy that again"
                )
        originals = [original_of(entry.stored) for entry in self._chosen if entry.stored]
        self._receipts = receipts_among(destination, originals)

    def _choose(self) -> tuple[list[Entry], Sequence[str | None]]:
        """The snapshots that were named, and the names that matter to the copy."""
        if self._options.wanted is None:
            return [], [None]
        found = [find_entry(self._source, each) for each in self._options.wanted]
        chosen = sorted({e.key: e for e in found}.values(), key=lambda e: (e.key.time, e.key.id))
        return chosen, sorted({usable(entry).record.name for entry in chosen if entry.stored})

    def run(self) -> tuple[list[Copied], Thaw | None]:
        options, thawed, outcomes = self._options, None, []
        self._warn_of_damaged_copies()
        if options.dry_run or needs_thawing(self._source):
            packs: set[PackId] = set()
            holdings, nodes = Holdings(self._there, self._known), NodeReader(self._source)

            def plan(snapshot: StoredSnapshot, base: Base | None) -> tuple[None, int]:
                return None, survey(nodes, snapshot, base, packs)

            outcomes = [self._settle(entry, holdings, plan) for entry in self._chosen]
            thawed = thaw(self._source, packs, options.thawing, dry_run=options.dry_run)
        if options.dry_run:
            for outcome in outcomes:
                options.on_outcome(outcome)
            return outcomes, thawed
        holdings, outcomes = Holdings(self._there, self._known), []
        for entry in self._chosen:
            outcomes.append(self._settle(entry, holdings, self._copy))
            self._follow_up(entry, holdings)
            options.on_outcome(outcomes[-1])
        return outcomes, thawed

    def _warn_of_damaged_copies(self) -> None:
        """They count as present, so no copy mends them."""
        originals = {original_of(entry.stored) for entry in self._chosen if entry.stored}
        kept = (e.stored for e in self._there if e.stored and e.mark.state != "forgotten")
        present = [each for each in kept if original_of(each) in originals]
        if present and (damaged := touched_by_damage(self._destination, present)):
            there, here = (shlex.quote(r.store.location) for r in (self._destination, self._source))
            more = f" and {len(damaged) - 1:,} more" * (len(damaged) > 1)
            self._job.warn(
                f"the destination has damage in snapshot {min(damaged)}{more}, which copying does "
                f"not mend; run `blockhaul repair -r {there} --from {here}`"
            )

    def _settle(
        self,
        entry: Entry,
        holdings: Holdings,
        work: Callable[[StoredSnapshot, Base | None], tuple[str | None, int]],
    ) -> Copied:
        snapshot = entry.stored
        outcome = Copied(entry.key.id, None, time_of(entry.key), "damaged")
        if snapshot is None:
            return replace(outcome, error=str(entry.content))
        outcome, original = replace(outcome, name=snapshot.record.name), original_of(snapshot)
        if held := holdings.by_original.get(original):
            state: State = "forgotten" if held.is_forgotten else "present"
            return replace(outcome, state=state, copy=held.id or None)
        if original in self._receipts and self._options.wanted is None:
            return replace(outcome, state="forgotten")
        try:
            with minding_prunes(self._source, snapshot):
                id_there, size = work(snapshot, holdings.base_of(snapshot))
        except PrunedError:
            return replace(outcome, state="pruned")
        except DamageError as error:
            return replace(outcome, error=str(error))
        holdings.add(snapshot, id_there or "", Mark())
        return replace(outcome, state="copied", copy=id_there, bytes_read=size)

    def _copy(self, snapshot: StoredSnapshot, base: Base | None) -> tuple[str, int]:
        """After a failure, or with damage in the destination, more is read than was thawed."""
        with explaining_frozen(self._source):
            for assumed in (base, None) if needs_thawing(self._source) else ():
                with contextlib.suppress(ArchivedError):
                    return self._back_up(snapshot, base)
                packs: set[PackId] = set()
                survey(NodeReader(self._source), snapshot, assumed, packs)
                thaw(self._source, packs, self._options.thawing)
            return self._back_up(snapshot, base)

    def _back_up(self, snapshot: StoredSnapshot, base: Base | None) -> tuple[str, int]:
        record, relay = snapshot.record, Relay(self._job, self._options.observer)
        options = BackupOptions(name=record.name, tags=record.tags, original=snapshot)
        with self._job.step(self._shares.backup, relay) as job:
            repo = self._source.for_job(job)
            source = SnapshotSource(repo, snapshot, self._known, self._shares)
            if base:
                changed = None if base.has_tokens else source.changes_from(base.snapshot)
                options = replace(options, parent=base.parent, changed=changed)
            with recording_damage(repo), minding_prunes(repo, snapshot):
                result = backup(self._destination.for_job(job), [source], options)
        return result.snapshot.id, result.bytes_read

    def _follow_up(self, entry: Entry, holdings: Holdings) -> None:
        """For earlier copies too, since a run may have ended before this."""
        held = entry.stored and holdings.by_original.get(original_of(entry.stored))
        if not held:
            return
        try:
            # A mark there is the other side's own decision.
            if entry.mark.state == "pinned" and not held.mark.number:
                number = find_entry(self._destination, held.id).key.number
                put_mark(self._destination, held.id, held.mark, "pinned", number)
        except DeniedError:
            self._job.warn(
                f"the credentials may not pin copy {held.id}, as its original is; pin it there"
            )
        try:
            if held.original not in self._receipts:
                put_receipt(self._destination, held.original)
        except DeniedError:
            self._job.warn(
                "the credentials may not write under copies/, so what the destination prunes "
                "will be copied again; allow that"
            )

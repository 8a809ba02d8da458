"""The steps of a repair in their order. Each is safe beside other jobs, and may be run again."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from blockhaul.engine.catalog import Entry, list_entries
from blockhaul.engine.prune import describe_lost, losses, lost_snapshots, supersede_records
from blockhaul.engine.repair.blobs import heal_packs
from blockhaul.engine.repair.donors import Donors
from blockhaul.engine.repair.index import rebuild_index
from blockhaul.engine.repair.rebuild import Rebuilder, Rebuilt
from blockhaul.engine.survey import (
    MAX_PROBLEMS,
    Affected,
    Survey,
    affected,
    damaged_index_files,
    key_problems,
    survey,
)
from blockhaul.engine.thaw import Thawing, check_tier
from blockhaul.engine.verify import note_proofs
from blockhaul.repository.checks import Damage, read_damage, record_damage, revise_damage
from blockhaul.repository.keyring import DATA, META
from blockhaul.repository.prunes import look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import SnapshotKey, StoredSnapshot, read_stored, snapshot_keys
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.job import Requests
from blockhaul.runtime.pool import side_by_side
from blockhaul.volumes.source import Source

_MOST_LEVELS = 8  # of a map; healing one may show damage in the next


@dataclass(frozen=True)
class RepairResult:
    """In a dry run, what would be done and what would remain."""

    found: tuple[Affected, ...]
    """What was damaged at the start."""
    blobs_healed: int
    packs_rewritten: int
    rebuilt: tuple[Rebuilt, ...]
    blocks_indexed: int | None
    """None in a dry run."""
    problems: tuple[str, ...]
    """That remain; at most 1,000 of them."""
    damaged: tuple[Affected, ...]
    """What is still damaged."""
    bytes_downloaded: int
    bytes_uploaded: int
    seconds: float
    requests: Requests
    warnings: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not (self.problems or self.damaged)


def repair(
    repo: Repo, copy: Repo | None, sources: Sequence[Source], thawing: Thawing, *, dry_run: bool
) -> RepairResult:
    """Both repositories must be of one job."""
    for each in filter(None, (repo, copy)):
        if copy or sources:
            each.keyring.require_reading("heal data")
        check_tier(each, thawing)
    with Donors(repo, copy, sources, None if dry_run else thawing) as donors:
        return _Repair(repo, donors, dry_run=dry_run).run()


class _Repair:
    def __init__(self, repo: Repo, donors: Donors, *, dry_run: bool) -> None:
        self._repo = repo
        self._donors = donors
        self._dry_run = dry_run
        self._began = time.time_ns()
        self._known = self._bad = Damage()  # as recorded, and as far as is known now
        self._healed = self._rewritten = 0

    def run(self) -> RepairResult:
        repo, job = self._repo, self._repo.job
        entries = list_entries(repo, None)
        found = self._survey(self._read_all())
        at_first = remaining = self._affected(entries, found.bad)
        rebuilt: list[Rebuilt] = []
        if repo.keyring.write_only:
            job.warn("this key is write-only, so only the index is rebuilt; use a full key to heal")
        else:
            if not self._dry_run:
                supersede_records(repo)  # the snapshots that it brings back are on record now
            found = self._heal_packs(found)
            rebuilt = self._rebuild(entries)
        indexed, problems = None, key_problems(repo)
        # In a dry run, lost prune records are left out, since the real one would replace them.
        lost = describe_lost(lost_snapshots(repo)) if self._dry_run else losses(repo)
        problems += lost
        if self._dry_run:
            gone = {each.snapshot for each in rebuilt}
            remaining = self._affected([e for e in entries if e.key.id not in gone], self._bad)
        else:
            if found.bad or self._bad or rebuilt or self._rewritten:
                entries = list_entries(repo, None)
                found = self._survey([entry.stored for entry in entries if entry.stored])
                remaining = self._affected(entries, found.bad)
            surveyed = {each.key.id for each in found.snapshots}
            note_proofs(repo, self._began, surveyed & {e.key.id for e in entries}, remaining, None)
            keep = bool(lost or found.suspects(META, found.bad)) or any(
                not e.stored for e in entries
            )
            indexed = rebuild_index(repo, self._read_all, self._bad, keep_sound_files=keep)
            problems += [f"{name} is damaged" for name in damaged_index_files(repo, read=False)]
            problems += [str(error) for error in [look(repo).damage] if error]
            problems += [str(entry.content) for entry in entries if not entry.stored]
            problems += sorted(found.problems) if remaining else []
        return RepairResult(
            found=tuple(at_first),
            blobs_healed=self._healed,
            packs_rewritten=self._rewritten,
            rebuilt=tuple(rebuilt),
            blocks_indexed=indexed,
            problems=tuple(problems[:MAX_PROBLEMS]),
            damaged=tuple(remaining),
            bytes_downloaded=job.counts["downloaded"],
            bytes_uploaded=job.counts["uploaded"],
            seconds=job.seconds,
            requests=job.requests,
            warnings=job.warnings,
        )

    def _read_all(self) -> list[StoredSnapshot]:
        """Oldest first, with checkpoints and forgotten snapshots, which may still be built on."""
        repo = self._repo

        def read(key: SnapshotKey) -> StoredSnapshot | None:
            try:
                return read_stored(repo, key)
            except DamageError:
                return None

        seen = list(filter(None, side_by_side(repo.job, "snapshots", read, snapshot_keys(repo))))
        now = look(repo)
        counting = (each for each in seen if now.counts(each.key.id, each.key.number))
        return sorted(counting, key=lambda each: each.key.time)

    def _read_damage(self) -> Damage:
        def warn(error: DamageError) -> None:
            self._repo.job.warn(f"{error}; `blockhaul verify --read-data` finds what it told of")

        return read_damage(self._repo, warn)

    def _survey(self, snapshots: Sequence[StoredSnapshot]) -> Survey:
        """What it finds is recorded before anything is healed, since healing may fail."""
        found = survey(self._repo, snapshots, self._read_damage())
        if found.bad and not self._dry_run:
            record_damage(self._repo, found.bad, self._began)
        self._known = self._read_damage()
        self._bad = Damage.from_bits(self._known.by_pack(), found.bad.by_pack())
        return found

    def _heal_packs(self, found: Survey) -> Survey:
        for _ in range(_MOST_LEVELS):
            if not self._heal(META, found) or self._dry_run:
                break
            found = self._survey(found.snapshots)
        self._heal(DATA, found)
        return found

    def _heal(self, area: str, found: Survey) -> bool:
        """Whether any pack was written."""
        repo, dry_run = self._repo, self._dry_run
        outcomes = heal_packs(repo, area, found, self._bad, self._donors, dry_run=dry_run)
        now_bad = {pack: outcome.bad for pack, outcome in outcomes.items()}
        self._bad = Damage.from_bits(self._bad.by_pack() | now_bad)
        if not dry_run:
            revise_damage(repo, self._known, now_bad)
            self._known = self._read_damage()
        written = sum(outcome.written for outcome in outcomes.values())
        self._healed += sum(outcome.healed for outcome in outcomes.values())
        self._rewritten += written
        return written > 0

    def _rebuild(self, entries: list[Entry]) -> list[Rebuilt]:
        damaged = {each.snapshot for each in self._affected(entries, self._bad)}
        sound = (e.stored for e in entries if e.stored and e.key.id not in damaged)
        rebuilder = Rebuilder(self._repo, self._donors, sound, self._bad, dry_run=self._dry_run)
        done: dict[str, Rebuilt] = {}
        # Newest first, since a source is likeliest to fit that. Each can then lend to the others.
        while left := [e for e in entries[::-1] if e.key.id in damaged and e.key.id not in done]:
            if not (made := list(filter(None, (rebuilder.replace(e.key, e.stored) for e in left)))):
                break
            done |= {each.snapshot: each for each in made}
        return [done[entry.key.id] for entry in entries if entry.key.id in done]

    def _affected(self, entries: list[Entry], bad: Damage) -> list[Affected]:
        unreadable = [Affected(e.key.id, None, None, ()) for e in entries if not e.stored]
        traced = list(affected(self._repo, (e.stored for e in entries if e.stored), bad))
        now = look(self._repo)
        staying = {e.key.id for e in entries if now.counts(e.key.id, e.key.number)}
        return [each for each in unreadable + traced if each.snapshot in staying]

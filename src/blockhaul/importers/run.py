"""Importing snapshots. Each import is a backup, with all that that promises."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from blockhaul.engine.backup import BackupOptions, BackupResult, backup
from blockhaul.engine.copy_plan import Held, entries_of
from blockhaul.engine.names import MAX_LABEL_LENGTH, MAX_TAGS
from blockhaul.importers.base import ForeignSnapshot, UnsupportedError
from blockhaul.importers.catalog import Catalog, time_of
from blockhaul.importers.results import Imported, ImportResult
from blockhaul.importers.source import ForeignSource
from blockhaul.repository.marks import Mark
from blockhaul.repository.receipts import put_receipt, receipts_among
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import SnapshotKey, SnapshotRecord, StoredSnapshot
from blockhaul.runtime.errors import DamageError, DeniedError
from blockhaul.runtime.job import Observer, Relay


@dataclass(frozen=True)
class ImportOptions:
    wanted: Sequence[str] | None  # None for all that the repository has never had
    as_volume: Sequence[str]
    dry_run: bool
    on_outcome: Callable[[Imported], None]
    observer: Observer


def import_snapshots(repo: Repo, catalog: Catalog, options: ImportOptions) -> ImportResult:
    job = repo.job
    outcomes = _Import(repo, catalog, options).run()
    return ImportResult(
        snapshots=tuple(outcomes),
        damage=tuple(catalog.damage) if options.wanted is None else (),
        bytes_new=job.counts["new"],
        bytes_downloaded=job.counts["downloaded"],
        bytes_uploaded=job.counts["uploaded"],
        seconds=job.seconds,
        requests=job.requests,
        warnings=job.warnings,
    )


class _Import:
    def __init__(self, repo: Repo, catalog: Catalog, options: ImportOptions) -> None:
        self._repo = repo
        self._job = repo.job
        self._catalog = catalog
        self._options = options
        self._chosen = catalog.choose(options.wanted)
        self._fitted: set[str] = set()  # of `as_volume`
        self._held: dict[str, Held] = {}  # by original
        self._kept: defaultdict[str, list[Held]] = defaultdict(list)  # by name
        for entry in entries_of(repo, [None]):
            if entry.stored is None:
                self._job.warn(
                    f"snapshot {entry.key.id} is unreadable; if it was imported, give its old id "
                    "to import it again"
                )
            elif (original := entry.stored.record.original or "") in catalog.by_original:
                held = Held(entry.key.time, entry.key.id, original, entry.mark)
                self._hold(entry.stored.record.name, held)
        originals = [catalog.original_of(each) for each in self._chosen]
        self._receipts = receipts_among(repo, originals)

    def run(self) -> list[Imported]:
        outcomes = []
        for snapshot in self._chosen:
            outcomes.append(self._settle(snapshot))
            if not self._options.dry_run:
                self._leave_receipt(self._catalog.original_of(snapshot))
            self._options.on_outcome(outcomes[-1])
        if not self._options.dry_run and any(each.state == "imported" for each in outcomes):
            for glob in (each for each in self._options.as_volume if each not in self._fitted):
                self._job.warn(
                    f"no imported file fits --as-volume {glob!r}; to try another pattern, forget "
                    "those snapshots and give their old ids"
                )
        return outcomes

    def _hold(self, name: str, held: Held) -> None:
        if held.is_forgotten:
            self._held.setdefault(held.original, held)
        else:
            self._held[held.original] = held
            self._kept[name].append(held)

    def _settle(self, snapshot: ForeignSnapshot) -> Imported:
        old, original = self._catalog.describe(snapshot), self._catalog.original_of(snapshot)
        held = self._held.get(original)
        if held and not held.is_forgotten:
            return Imported(old, "present", held.id)
        if (held or original in self._receipts) and self._options.wanted is None:
            return Imported(old, "forgotten", held.id if held else None)
        if self._options.dry_run:
            return Imported(old, "imported")
        try:
            result = self._back_up(snapshot, old.name, original)
        except DamageError as error:
            return Imported(old, "damaged", error=str(error))
        except UnsupportedError as error:
            return Imported(old, "unsupported", error=str(error))
        self._hold(old.name, Held(time_of(snapshot), result.snapshot.id, original, Mark()))
        outcome = Imported(old, "imported", result.snapshot.id, result.bytes_read)
        return replace(outcome, problems=result.problems)

    def _back_up(self, snapshot: ForeignSnapshot, name: str, original: str) -> BackupResult:
        time, tags = time_of(snapshot), self._tags(snapshot)
        record = SnapshotRecord(name, snapshot.host, name, tags, None, [], {}, b"")
        options = BackupOptions(
            name=name,
            tags=tags,
            parent=self._parent(name, time),
            original=StoredSnapshot(SnapshotKey("", time, 0, original), record),
        )
        with self._job.step(self._job.budget, Relay(self._job, self._options.observer)) as job:
            source = ForeignSource(job, self._catalog, snapshot, self._options.as_volume)
            try:
                return backup(self._repo.for_job(job), [source], options)
            finally:
                self._fitted |= source.fitted

    def _parent(self, name: str, time: int) -> str | None:
        """The nearest import. The name's newest may be a backup, which tells of no old pieces."""
        kept = self._kept[name]
        nearest = min(
            kept, key=lambda held: (held.time > time, abs(held.time - time)), default=None
        )
        return nearest.id if nearest else None

    def _tags(self, snapshot: ForeignSnapshot) -> list[str]:
        given = [tag for tag in snapshot.tags if tag.strip()]
        tags = [tag[:MAX_LABEL_LENGTH] for tag in given if tag[:MAX_LABEL_LENGTH].strip()]
        if tags[:MAX_TAGS] != given:
            self._job.warn(
                f"the tags of {snapshot.id} are cut to {MAX_TAGS} of {MAX_LABEL_LENGTH} characters"
            )
        return tags[:MAX_TAGS]

    def _leave_receipt(self, original: str) -> None:
        """For earlier imports too, since a run may have ended before this."""
        try:
            if original in self._held and original not in self._receipts:
                put_receipt(self._repo, original)
        except DeniedError:
            self._job.warn(
                "the credentials may not write under copies/, so what is pruned will be imported "
                "again; allow that"
            )

"""Backing up many sources on one budget, a snapshot for each. One failure stops no other."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from blockhaul.engine.backup import BackupOptions, BackupResult, backup
from blockhaul.repository.repo import Repo
from blockhaul.runtime.errors import BlockhaulError, CancelledError
from blockhaul.runtime.job import Job, Observer, Progress
from blockhaul.runtime.pool import Pool


@dataclass(frozen=True)
class Outcome:
    """One of `result` and `error` is None."""

    source: str
    result: BackupResult | None
    error: BlockhaulError | None


class _Relay(Observer):
    """Shows one source's backup as a part of the whole job."""

    def __init__(self, whole: Job, source: str) -> None:
        self._whole = whole
        self._source = source
        self._last = Progress("", 0, 0)

    def progress(self, progress: Progress) -> None:
        last = self._last if progress.done and progress.phase == self._last.phase else None
        self._last = progress
        self._whole.expect(progress.total - (last.total if last else 0))
        self._whole.advance(progress.done - (last.done if last else 0))

    def warning(self, message: str) -> None:
        self._whole.warn(f"{self._source}: {message}")

    def note(self, message: str) -> None:
        self._whole.note(f"{self._source}: {message}")


def backup_each(
    repo: Repo,
    sources: Sequence[str],
    options: BackupOptions,
    jobs: int,
    on_outcome: Callable[[Outcome], None],
) -> list[Outcome]:
    """In the order of `sources`. `on_outcome` hears of each as it ends, one at a time."""
    whole, reporting = repo.job, threading.Lock()
    at_once = min(jobs, len(sources))
    budget = replace(whole.budget, shared_by=whole.budget.shared_by * at_once)

    def one(source: str) -> Outcome:
        with whole.part(budget, _Relay(whole, source)) as job:
            try:
                result = backup(repo.for_job(job), [options.open(source)], options)
                outcome = Outcome(source, result, None)
            except CancelledError:
                raise
            except BlockhaulError as error:
                outcome = Outcome(source, None, error)
        with reporting:
            on_outcome(outcome)
        return outcome

    whole.begin(f"{len(sources)} sources", 0)
    with Pool(whole, at_once, "each") as pool:
        return list(pool.map(one, sources, ahead=len(sources)))

"""What every operation of a `Repository` shares: the unlocked repository, and a job on it."""

import contextlib
from collections.abc import Iterable, Iterator

from blockhaul.engine.catalog import Snapshot
from blockhaul.repository.repo import Repo
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.job import Job, Observer

Snapshots = str | Snapshot | Iterable[str | Snapshot]


class Jobs:
    def __init__(self, opened: Repo, observer: Observer | None) -> None:
        self._repo = opened
        self._observer = observer
        self._opening_counts = [opened.job.counts]

    @contextlib.contextmanager
    def _job(
        self, budget: Budget | None = None, observer: Observer | None = None
    ) -> Iterator[Repo]:
        meters = self._observer.meters if self._observer else ()
        job = Job(budget, observer or self._observer, meters)
        with contextlib.suppress(IndexError):  # the first job pays for opening the repository
            job.absorb(self._opening_counts.pop())
        with job.seated():
            yield self._repo.for_job(job)


def spelled(snapshot: str | Snapshot) -> str:
    return snapshot.id if isinstance(snapshot, Snapshot) else snapshot


def spelled_all(given: Snapshots) -> list[str]:
    """Whatever takes several snapshots, names, tags or patterns also takes one."""
    return [spelled(each) for each in ([given] if isinstance(given, str | Snapshot) else given)]

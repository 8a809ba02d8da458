"""What really happened at the simulated spokes, and how the hub's account compares with that.

The ledger stands in for the repositories. It takes every commit, and prevents nothing.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from blockhaul.fleet.protocol import Report, Result
from blockhaul.fleet.records import Job


@dataclass
class Story:
    """Of one job."""

    arrived: float | None = None
    """When an engine first had it, by `time.monotonic`."""
    starts: Counter[int] = field(default_factory=Counter)
    """By attempt."""
    commits: list[Result] = field(default_factory=list)
    has_succeeded: bool = False
    """Whether its spoke has tried to tell the hub so."""
    received: Report | None = None
    """The last report that the hub answered."""


@dataclass(frozen=True)
class Tally:
    succeeded: int
    """The hub says so, and names a snapshot that this job committed."""
    failed: int
    """The hub says so, and the spoke did fail at the last attempt that was allowed."""
    lost: tuple[str, ...]
    """All other jobs that the hub had accepted."""
    duplicated: tuple[str, ...]
    """Committed more than once."""
    runs: int
    """How often an engine started on one of them."""


class Ledger:
    def __init__(self) -> None:
        self.stories: defaultdict[str, Story] = defaultdict(Story)
        self.mishaps: Counter[str] = Counter()

    def is_over(self, job: str, attempts: int) -> bool:
        """Whether the hub has been told all that there is to tell."""
        report = self.stories[job].received
        return report is not None and (report.state != "failed" or report.attempt >= attempts)

    def tally(self, accepted: Collection[str], attempts: int, listed: Iterable[Job]) -> Tally:
        """`listed` is the hub's word."""
        succeeded, failed = set(), set()
        for job in (job for job in listed if job.id in accepted):
            story = self.stories[job.id]
            if job.state == "succeeded" and job.result:
                if job.result.snapshot in (each.snapshot for each in story.commits):
                    succeeded.add(job.id)
            elif job.state == "failed" and attempts in story.starts and not story.has_succeeded:
                failed.add(job.id)
        return Tally(
            succeeded=len(succeeded),
            failed=len(failed),
            lost=tuple(job for job in accepted if job not in succeeded and job not in failed),
            duplicated=tuple(job for job, each in self.stories.items() if len(each.commits) > 1),
            runs=sum(self.stories[job].starts.total() for job in accepted),
        )

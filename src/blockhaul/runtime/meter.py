"""What listens to a job in detail: metrics, or a timeline. A job with none measures nothing."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Attempt:
    """One request to a store. `start` is from `time.perf_counter`."""

    verb: str
    name: str
    outcome: str
    """ok (which "not found" and "exists" are too), throttled, failed or cancelled."""
    start: float
    seconds: float
    cpu: float
    size: int


class Meter:
    """Called on any of a job's threads. A meter that raises is dropped, and the job goes on."""

    def spent(
        self, seconds: Mapping[str, float], cpu: Mapping[str, float], sizes: Mapping[str, int]
    ) -> None:
        """Work that has just ended, by stage."""

    def counted(self, amounts: Mapping[str, int]) -> None:
        """What was added to a job's counts."""

    def spanned(self, name: str, start: float, details: Mapping[str, object]) -> None:
        """A span that has just ended on this thread."""

    def requested(self, attempt: Attempt) -> None:
        """A request that has just ended on this thread."""

    def retried(self, verb: str, reason: str) -> None:
        """A request is about to be sent again."""

    def backup(self, name: str, event: str) -> None:
        """`event` is start, and then success or failure."""

    def interrupted(self) -> None:
        """Ctrl-C or SIGTERM: the process may end before its jobs have."""

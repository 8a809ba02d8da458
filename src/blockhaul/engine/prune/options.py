"""What the user asks of a prune."""

from dataclasses import dataclass

from blockhaul.runtime.errors import UsageError

DEFAULT_MAX_UNUSED = 5.0
DEFAULT_GRACE = 3 * 86400.0
DEFAULT_DEAD_AFTER = 40 * 60.0


@dataclass(frozen=True)
class PruneOptions:
    max_unused: float = DEFAULT_MAX_UNUSED
    grace: float = DEFAULT_GRACE
    dead_after: float = DEFAULT_DEAD_AFTER
    wait: bool = False
    exclusive: bool = False
    dry_run: bool = False

    def __post_init__(self) -> None:
        for name in ("max_unused", "grace", "dead_after"):
            if not getattr(self, name) >= 0:
                raise UsageError(f"--{name.replace('_', '-')} must be 0 or more")

    @property
    def silence(self) -> float:
        """After which a backup is dead."""
        return 0 if self.exclusive else self.dead_after


def cutoff(now: float, age: float) -> float:
    """What was written by then is that old. An age of 0 takes in what was written since `now`."""
    return now - age if age else float("inf")

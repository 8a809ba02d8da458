"""What befalls each simulated attempt. It follows from the seed, whatever the order of events."""

import random
from dataclasses import dataclass
from typing import Literal

from blockhaul.runtime.errors import UsageError

Mishap = Literal["failure", "hang", "crash"]

_LONGEST = 10  # times the typical length


@dataclass(frozen=True)
class Fate:
    seconds: float
    mishap: Mishap | None
    commits: bool
    """Whether the snapshot is stored, which a mishap then keeps the spoke from learning."""
    offline: float
    """For how long the spoke cannot reach its hub, from the attempt's start."""


@dataclass(frozen=True)
class Script:
    """The shares are of attempts, in percent."""

    seed: int = 0
    job_seconds: float = 1.0
    failures: float = 2.0
    hangs: float = 0.5
    crashes: float = 0.5
    disconnections: float = 1.0

    def __post_init__(self) -> None:
        shares = (self.failures, self.hangs, self.crashes)
        if min(shares) < 0 or sum(shares) > 100 or not 0 <= self.disconnections <= 100:
            raise UsageError(
                "failures, hangs and crashes together, and disconnections, can be at most 100% "
                "of the attempts; give less"
            )
        if not 0 <= self.job_seconds <= 86400:
            raise UsageError("a job can take up to a day; give less")

    def dice(self, *about: object) -> random.Random:
        return random.Random(repr((self.seed, *about)))

    def fate(self, job: str, attempt: int, start: int) -> Fate:
        """`start` counts the runs of one attempt, which a crash repeats."""
        dice = self.dice(job, attempt, start)
        seconds = self.job_seconds * min(dice.lognormvariate(0, 0.7), _LONGEST)
        mishaps: list[Mishap | None] = ["failure", "hang", "crash", None]
        shares = [self.failures, self.hangs, self.crashes]
        mishap = dice.choices(mishaps, [*shares, 100 - sum(shares)])[0]
        is_cut_off = dice.uniform(0, 100) < self.disconnections
        offline = seconds + dice.uniform(0, 3 * self.job_seconds) if is_cut_off else 0.0
        return Fate(seconds, mishap, mishap is None or dice.random() < 1 / 3, offline)

"""The pauses between attempts, for everything that retries or polls, and how long that goes on."""

import random
from collections.abc import Iterator
from itertools import islice

from blockhaul.runtime import errors

# For one request to a store or to a cloud's service, in seconds.
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 20.0
FAULT_PATIENCE = 300.0
THROTTLING_PATIENCE = 900.0
FIRST_CONTACT_PATIENCE = 5.0  # that is more often a wrong address than an outage

INCURABLE = (
    errors.DamageError,
    errors.NewerFormatError,
    errors.NoSnapshotError,
    errors.TargetExistsError,
    errors.UsageError,
    errors.WriteOnlyError,
    errors.WrongSecretError,
)
"""A job that fails with one of these is not tried again."""


def pauses(first: float, longest: float, *, jitter: bool = True) -> Iterator[float]:
    """They double. The jitter lets clients that failed together come back apart."""
    pause = first
    while True:
        yield random.uniform(pause / 2, pause) if jitter else pause
        pause = min(2 * pause, longest)


def pause_after(failures: int, first: float, longest: float) -> float:
    """For those who store a count, and not an iterator."""
    return next(islice(pauses(first, longest), min(failures, 64) - 1, None))

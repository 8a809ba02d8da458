"""The pauses between attempts, for everything that retries or polls, and how long that goes on."""

import random
from collections.abc import Iterator

# For one request to a store or to a cloud's service, in seconds.
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 20.0
FAULT_PATIENCE = 300.0
THROTTLING_PATIENCE = 900.0
FIRST_CONTACT_PATIENCE = 5.0  # that is more often a wrong address than an outage


def pauses(first: float, longest: float, *, jitter: bool = True) -> Iterator[float]:
    """They double. The jitter lets clients that failed together come back apart."""
    pause = first
    while True:
        yield random.uniform(pause / 2, pause) if jitter else pause
        pause = min(2 * pause, longest)

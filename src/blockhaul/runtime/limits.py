"""Rates that jobs must keep to, and the waiting that holds them there."""

import bisect
import itertools
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

from blockhaul.runtime.errors import UsageError

Resource = Literal["upload", "download", "read", "iops", "cpus"]

LEAST_CPUS = 0.01
_LEAST: dict[Resource, float] = {
    "upload": 1024,
    "download": 1024,
    "read": 1024,
    "iops": 1,
    "cpus": LEAST_CPUS,
}
RESOURCES = tuple(_LEAST)
_BURST = 0.1  # seconds of a rate that can be saved up, to make good a late wake-up
_LOOK_UP_EVERY = 0.1  # for a changed rate, or a stopped job


@dataclass(kw_only=True)
class Limits:
    """Rates in bytes a second, or None for no limit. Assign to one to change it while jobs run.

    All jobs that are given the same `Limits` keep to it together, and get equal shares. `iops`
    counts a volume's reads and writes, one for each 256 KiB or part of that. `cpus` takes the
    place of the budget's.
    """

    upload: float | None = None
    download: float | None = None
    read: float | None = None
    iops: float | None = None
    cpus: float | None = None

    def __post_init__(self) -> None:
        self.pacers = {resource: Pacer() for resource in RESOURCES}
        self.outer: Limits | None = None

    def narrowed(self, own: "Limits") -> "Limits":
        """For a job that keeps to `own`, and also to its share of these, as they are now."""
        rates = {each: (getattr(self, each), getattr(own, each)) for each in RESOURCES}
        inner = Limits(**{each: min(filter(None, rates[each]), default=None) for each in rates})
        inner.outer = self
        return inner

    def __setattr__(self, name: str, value: object) -> None:
        least = next((least for resource, least in _LEAST.items() if resource == name), None)
        if least and value is not None:
            if not (isinstance(value, int | float) and least <= value < math.inf):
                unit = " bytes a second" * (name not in ("iops", "cpus"))
                raise UsageError(
                    f"the {name} limit must be at least {least:,g}{unit}, not {value!r}; "
                    "give more, or turn it off"
                )
        elif not least and name not in ("pacers", "outer"):
            raise UsageError(f"there is no limit {name!r}; they are {', '.join(RESOURCES)}")
        super().__setattr__(name, value)


class Pacer:
    """A token bucket behind a fair queue: of those who wait, the one that had least goes next."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: list[tuple[float, int]] = []
        self._arrivals = itertools.count()
        self._next_place: WeakKeyDictionary[object, float] = WeakKeyDictionary()
        self._place_served = 0.0
        self._balance = 0.0  # in seconds, so that a lower rate does not stretch an old debt
        self._rate_of_debt = math.inf
        self._filled_at: float | None = None

    def take(
        self,
        amount: Callable[[float | None], float],
        taker: object,
        rate: Callable[[], float | None],
        check: Callable[[], None],
    ) -> float | None:
        """Wait until what was taken before is paid off, then take the `amount` for the rate.

        Returns that rate. `check` may end the wait by raising.
        """
        with self._changed:
            place = max(self._place_served, self._next_place.get(taker, 0.0))
            self._next_place[taker] = place + amount(rate())
            ticket = place, next(self._arrivals)
            bisect.insort(self._queue, ticket)
            try:
                while current := rate():
                    debt = self._seconds_in_debt(current)
                    if self._queue[0] == ticket and not debt:
                        self._balance -= amount(current) / current
                        self._rate_of_debt = current
                        break
                    check()
                    self._changed.wait(min(debt or _LOOK_UP_EVERY, _LOOK_UP_EVERY))
                self._place_served = place
                return current
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()

    def _seconds_in_debt(self, rate: float) -> float:
        if self._balance < 0 and rate > self._rate_of_debt:
            self._balance *= self._rate_of_debt / rate
            self._rate_of_debt = rate
        now = time.monotonic()
        if self._filled_at is not None:
            self._balance = min(self._balance + now - self._filled_at, _BURST)
        self._filled_at = now
        return max(0.0, -self._balance)


def portion(rate: float | None, seconds: float, least: int) -> int:
    """How much to move at once so that a rate is smooth: a power of two, to keep alignment."""
    return 1 << 62 if rate is None else max(least, 1 << int(rate * seconds).bit_length() >> 1)

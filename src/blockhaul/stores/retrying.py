"""Sending a store's requests again, with the pauses of `runtime.backoff`, until a deadline."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from blockhaul.runtime.backoff import (
    FAULT_PATIENCE,
    FIRST_CONTACT_PATIENCE,
    FIRST_PAUSE,
    LONGEST_PAUSE,
    THROTTLING_PATIENCE,
    pauses,
)
from blockhaul.runtime.errors import (
    StoreError,
    ThrottledError,
    TransientStoreError,
    UnreachableError,
)
from blockhaul.runtime.job import Job
from blockhaul.stores.base import ClockSkewError, Store
from blockhaul.stores.wrapper import Reply, StoreWrapper

_QUIET_SECONDS = 2.0  # a fault that passes sooner is not worth a warning
_WARNING_INTERVAL = 30.0
_REASONS = ((ThrottledError, "throttled"), (UnreachableError, "unreachable"))


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """For how many seconds one request is retried."""

    faults: float = FAULT_PATIENCE
    throttling: float = THROTTLING_PATIENCE
    first_contact: float = FIRST_CONTACT_PATIENCE
    """While no connection was ever made: that is more often a wrong address than an outage."""


ONE_ATTEMPT = RetryPolicy(faults=0, throttling=0)


class RetryingStore(StoreWrapper):
    def __init__(
        self,
        inner: Store,
        job: Job,
        policy: RetryPolicy,
        *,
        reached: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(inner)
        self._job = job
        self._policy = policy
        self._reached = reached
        self._clock = clock
        self._next_warning = 0.0

    def _send(self, verb: str, name: str, request: Callable[[], Reply]) -> Reply:
        first_failure: float | None = None
        pause = pauses(FIRST_PAUSE, LONGEST_PAUSE)
        while True:
            self._job.check()
            try:
                reply = request()
            except TransientStoreError as error:
                now = self._clock()
                first_failure = now if first_failure is None else first_failure
                self._back_off(error, now - first_failure, next(pause))
                self._note_retry(verb, error)
            else:
                self._reached = True
                return reply

    def _back_off(self, error: TransientStoreError, failing_for: float, pause: float) -> None:
        patience = self._patience(error)
        if failing_for >= patience:
            raise StoreError(
                f"{error}; gave up after {failing_for:.0f} s of retries. "
                f"Check that {self.location} is up and can be reached, then try again"
            ) from error
        if isinstance(error, ClockSkewError):
            self._warn_of_skew(error.offset)
        if failing_for >= _QUIET_SECONDS and self._clock() >= self._next_warning:
            self._next_warning = self._clock() + _WARNING_INTERVAL
            self._job.warn(f"{error}; retrying for up to {patience - failing_for:.0f} s")
        with self._job.measure("backoff"):
            self._job.sleep(min(pause, patience - failing_for))

    def _note_retry(self, verb: str, error: TransientStoreError) -> None:
        reason = next((text for kind, text in _REASONS if isinstance(error, kind)), "fault")
        self._job.tell(lambda meter: meter.retried(verb, reason))

    def _warn_of_skew(self, offset: float) -> None:
        """The retry will work, but snapshots are dated by this machine's clock."""
        if minutes := round(abs(offset) / 60):
            side = "ahead of" if offset > 0 else "behind"
            self._job.warn(
                f"the clock of {self.location} is {minutes} min {side} this machine's, which "
                "dates the snapshots; set the one that is wrong"
            )

    def _patience(self, error: TransientStoreError) -> float:
        if isinstance(error, ThrottledError):
            return self._policy.throttling
        if isinstance(error, UnreachableError) and not self._reached:
            return min(self._policy.first_contact, self._policy.faults)
        return self._policy.faults

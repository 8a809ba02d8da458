"""One running operation: its budget, its counters, who hears of them, and its first error."""

import contextlib
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from blockhaul.runtime.budget import Budget
from blockhaul.runtime.errors import CancelledError

_PROGRESS_INTERVAL = 0.1


@dataclass(frozen=True)
class Progress:
    """How far a phase of a job is, in bytes. `total` is an estimate, never below `done`."""

    phase: str
    done: int
    total: int


class Observer:
    """Hears from a job, on any of its threads. Override what you need.

    An exception from `progress` stops the job: raise `CancelledError` to cancel it.
    """

    def progress(self, progress: Progress) -> None:
        """Called up to ten times a second."""

    def warning(self, message: str) -> None:
        """Something that the user should know, and that did not stop the job."""


@dataclass(frozen=True)
class Requests:
    """Requests sent to the store, retries included."""

    put: int
    get: int
    list: int
    delete: int


class Job:
    """Safe to call from many threads."""

    def __init__(self, budget: Budget | None = None, observer: Observer | None = None) -> None:
        self.budget = budget or Budget()
        self.counts: Counter[str] = Counter()
        self.stages: defaultdict[str, float] = defaultdict(float)
        self._observer = observer or Observer()
        self._lock = threading.Lock()
        self._started = time.perf_counter()
        self._stopped = threading.Event()
        self._error: BaseException | None = None
        self._warnings: list[str] = []
        self._parts: set[Job] = set()
        self._phase, self._done, self._total, self._reported = "", 0, 0, 0.0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @property
    def requests(self) -> Requests:
        return Requests(*(self.counts[verb] for verb in ("put", "get", "list", "delete")))

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(self._warnings)

    def count(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self.counts[name] += amount

    def spend(self, seconds_by_stage: Mapping[str, float]) -> None:
        with self._lock:
            for stage, seconds in seconds_by_stage.items():
                self.stages[stage] += seconds

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.spend({name: time.perf_counter() - start})

    def warn(self, message: str) -> None:
        """Tell the observer, once for each message."""
        with self._lock:
            if message in self._warnings:
                return
            self._warnings.append(message)
        self._observer.warning(message)

    def begin(self, phase: str, total: int) -> None:
        with self._lock:
            self._phase, self._done, self._total, self._reported = phase, 0, total, 0.0
        self.advance(0)

    def expect(self, more: int) -> None:
        with self._lock:
            self._total += more

    def advance(self, done: int) -> None:
        self.check()
        with self._lock:
            self._done += done
            now = time.perf_counter()
            if now - self._reported < _PROGRESS_INTERVAL and self._done != self._total:
                return
            self._reported = now
            progress = Progress(self._phase, self._done, max(self._done, self._total))
        self._observer.progress(progress)

    def fail(self, error: BaseException) -> BaseException:
        """Stop the job. Returns its first error, which is the one to report."""
        with self._lock:
            if self._error is None:
                self._error = error
            self._stopped.set()
            for part in self._parts:
                part.fail(CancelledError("the job was stopped"))
            return self._error

    @contextlib.contextmanager
    def part(self, budget: Budget, observer: Observer) -> Iterator["Job"]:
        """A job that stops when this one does, and may fail alone."""
        part = Job(budget, observer)
        with self._lock:
            self.check()
            self._parts.add(part)
        try:
            yield part
        finally:
            with self._lock:
                self._parts.remove(part)

    def check(self) -> None:
        """Raise if the job has been stopped."""
        if self._stopped.is_set():
            raise CancelledError("the job was stopped")

    def sleep(self, seconds: float) -> None:
        self._stopped.wait(seconds)
        self.check()

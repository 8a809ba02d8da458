"""One running operation: its budget, its counters, who hears of them, and its first error."""

import contextlib
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from blockhaul.runtime import cpu_clock
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.cancellation import Cancellation
from blockhaul.runtime.errors import CancelledError
from blockhaul.runtime.limits import Limits, Resource, portion
from blockhaul.runtime.machine import core_count
from blockhaul.runtime.meter import Meter
from blockhaul.runtime.rdma_use import RdmaUse

_PROGRESS_INTERVAL = 0.1
_UNHEARD = contextlib.nullcontext()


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

    meters: Sequence[Meter] = ()
    """The `Metrics` and `Trace` that measure the jobs that this observes."""
    cancellation: Cancellation | None = None
    """Stops those jobs from outside."""

    def progress(self, progress: Progress) -> None:
        """Called up to ten times a second."""

    def warning(self, message: str) -> None:
        """Something that the user should know, and that did not stop the job."""

    def note(self, message: str) -> None:
        """What the job is doing or waiting for. Nothing is wrong."""


@dataclass(frozen=True)
class Requests:
    """Requests sent to the store, retries included."""

    put: int
    get: int
    list: int
    delete: int


class Job:
    """Safe to call from many threads."""

    def __init__(
        self,
        budget: Budget | None = None,
        observer: Observer | None = None,
        meters: Sequence[Meter] = (),
    ) -> None:
        self.budget = budget or Budget()
        self.counts: Counter[str] = Counter()
        self.stages: defaultdict[str, float] = defaultdict(float)
        self._observer = observer or Observer()
        self.meters = tuple(dict.fromkeys([*meters, *self._observer.meters]))
        self.wants_cpu_times = bool(self.meters)  # those clocks are system calls
        self._core_count = core_count()
        cpu_clock.clock.start()
        self._lock = threading.Lock()
        self._started = time.perf_counter()
        self._stopped = threading.Event()
        self._error: BaseException | None = None
        self._warnings: dict[str, None] = {}
        self._parts: set[Job] = set()
        self._phase, self._done, self._total, self._reported = "", 0, 0, 0.0
        if self._observer.cancellation:
            self._observer.cancellation.attach(self.fail)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    @property
    def requests(self) -> Requests:
        return Requests(*(self.counts[verb] for verb in ("put", "get", "list", "delete")))

    @property
    def rdma(self) -> RdmaUse:
        return RdmaUse.of(self.counts)

    @property
    def warnings(self) -> tuple[str, ...]:
        with self._lock:
            return tuple(self._warnings)

    def count(self, **amounts: int) -> None:
        self.absorb(amounts)
        if self.meters:
            self.tell(lambda meter: meter.counted(amounts))

    def absorb(self, amounts: Mapping[str, int]) -> None:
        """Add another job's counts, of which the meters have heard already."""
        with self._lock:
            for name, amount in amounts.items():
                self.counts[name] += amount

    def spend(
        self,
        seconds_by_stage: Mapping[str, float],
        cpu: Mapping[str, float] | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        """`cpu` is the part of those seconds that was not waiting. `sizes` are bytes taken in."""
        with self._lock:
            for stage, seconds in seconds_by_stage.items():
                self.stages[stage] += seconds
        if self.meters:
            self.tell(lambda meter: meter.spent(seconds_by_stage, cpu or {}, sizes or {}))

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.spend({name: time.perf_counter() - start})

    def measure(self, stage: str, size: int = 0) -> contextlib.AbstractContextManager[None]:
        """Work on `size` bytes in a stage that only meters hear of."""
        return self._measured(stage, size) if self.meters else _UNHEARD

    def span(self, name: str, /, **details: object) -> contextlib.AbstractContextManager[None]:
        """A slice of this thread's timeline. No detail may be a secret."""
        return self._spanned(name, details) if self.meters else _UNHEARD

    @contextlib.contextmanager
    def _measured(self, stage: str, size: int) -> Iterator[None]:
        start, cpu_before = time.perf_counter(), time.thread_time()
        yield
        cpu = {stage: time.thread_time() - cpu_before}
        seconds = {stage: time.perf_counter() - start}
        self.tell(lambda meter: meter.spent(seconds, cpu, {stage: size}))

    @contextlib.contextmanager
    def _spanned(self, name: str, details: Mapping[str, object]) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.tell(lambda meter: meter.spanned(name, start, details))

    @contextlib.contextmanager
    def backing_up(self, name: str) -> Iterator[None]:
        """The backup of a name, which has succeeded if this ends without an exception."""
        event = "failure"
        self.tell(lambda meter: meter.backup(name, "start"))
        try:
            with self.span("backup", name=name):
                yield
            event = "success"
        finally:
            self.tell(lambda meter: meter.backup(name, event))

    def tell(self, call: Callable[[Meter], None]) -> None:
        for meter in self.meters:
            try:
                call(meter)
            except Exception as error:  # measuring never fails a job
                self.meters = tuple(each for each in self.meters if each is not meter)
                self.warn(f"{type(meter).__name__} hears no more of this job: {error!r}")

    def note(self, message: str) -> None:
        self._observer.note(message)

    def warn(self, message: str) -> None:
        """Tell the observer, once for each message."""
        with self._lock:
            if message in self._warnings:
                return
            self._warnings[message] = None
        self._observer.warning(message)

    def begin(self, phase: str, total: int) -> None:
        with self._lock:
            self._phase, self._done, self._total, self._reported = phase, 0, total, 0.0
        self.advance(0)

    def expect(self, more: int) -> None:
        with self._lock:
            self._total += more

    @property
    def cpus(self) -> float:
        """What the job may use now."""
        return self.budget.limits.cpus or self.budget.cpus

    def pace(self, resource: Resource, amount: float) -> None:
        """Wait until the limit on a resource allows this much more."""
        self._pace(self.budget.limits, resource, amount)

    def _pace(self, limits: Limits | None, resource: Resource, amount: float) -> None:
        if limits and self._rate(resource, limits):
            pacer = limits.pacers[resource]
            pacer.take(lambda rate: amount, self, lambda: self._rate(resource, limits), self.check)
            self._pace(limits.outer, resource, amount)

    def next_portion(self, resource: Resource, most: int, seconds: float, least: int) -> int:
        """Wait to move some of `most` bytes: about `seconds` of the rate, as it is by then."""
        if not self._rate(resource):
            return most
        pacer = self.budget.limits.pacers[resource]

        def size(rate: float | None) -> int:
            return min(most, portion(rate, seconds, least))

        taken = size(pacer.take(size, self, lambda: self._rate(resource), self.check))
        self._pace(self.budget.limits.outer, resource, taken)
        return taken

    def pace_cpu(self) -> None:
        """Pay for the CPU time used since the last call."""
        if self._rate("cpus"):
            self.pace("cpus", cpu_clock.clock.lap())
        else:
            cpu_clock.clock.skip()

    def _rate(self, resource: Resource, limits: Limits | None = None) -> float | None:
        limits = limits or self.budget.limits
        if resource == "cpus":
            cpus = limits.cpus or self.budget.cpus
            return cpus if cpus < self._core_count else None
        rate: float | None = getattr(limits, resource)
        return rate

    def advance(self, done: int) -> None:
        self.check()
        self.pace_cpu()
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
        if isinstance(error, KeyboardInterrupt) and self._error is None:
            self.tell(lambda meter: meter.interrupted())
        with self._lock:
            if self._error is None:
                self._error = error
            self._stopped.set()
            for part in self._parts:
                part.fail(CancelledError("the job was stopped"))
            return self._error

    @contextlib.contextmanager
    def part(self, budget: Budget, observer: Observer) -> Iterator["Job"]:
        """A job that stops when this one does, and may fail alone. On one budget, they are one."""
        part = Job(budget, observer, self.meters)
        with self._lock:
            self.check()
            self._parts.add(part)
        try:
            with contextlib.nullcontext() if budget is self.budget else part.seated():
                yield part
        finally:
            with self._lock:
                self._parts.remove(part)

    @contextlib.contextmanager
    def step(self, budget: Budget, observer: Observer) -> Iterator["Job"]:
        """A `part` whose counts are this job's too, however it ends."""
        with self.part(budget, observer) as part:
            try:
                yield part
            finally:
                self.absorb(part.counts)

    def seated(self) -> contextlib.AbstractContextManager[None]:
        """Hold one of the budget's shares."""
        waiting = "waiting for another job on this budget; to run more at once, raise its shared_by"
        return self.budget.seats.one_of(
            self.budget.shared_by, lambda: self.note(waiting), self.check
        )

    def check(self) -> None:
        """Raise if the job has been stopped."""
        if self._stopped.is_set():
            raise CancelledError("the job was stopped")

    def sleep(self, seconds: float) -> None:
        self._stopped.wait(seconds)
        self.check()


class Relay(Observer):
    """Makes the warnings of a job's part those of the job."""

    def __init__(self, job: Job, observer: Observer) -> None:
        self._job = job
        self._observer = observer

    def progress(self, progress: Progress) -> None:
        self._observer.progress(progress)

    def warning(self, message: str) -> None:
        self._job.warn(message)

    def note(self, message: str) -> None:
        self._job.note(message)

"""The orders that a spoke holds, each from its arrival to the hub's receipt for its report.

A job that has succeeded is never run again, and two attempts of one job never overlap.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec.structs import replace

from blockhaul import __version__
from blockhaul.fleet.protocol import Attempt, Held, Order, Report, Restore, Result
from blockhaul.fleet.spoke import reports
from blockhaul.fleet.spoke.engine import Engine, JobError, Running
from blockhaul.fleet.spoke.journal import Entry, Journal
from blockhaul.fleet.spoke.link import HubLink, Timing
from blockhaul.runtime.errors import CancelledError, UsageError
from blockhaul.runtime.units import duration_text

_MOST_HELD = 500
_MOST_STARTS = 3  # the job itself may be what ends the spoke, as by using up its memory

Start = Callable[[Coroutine[Any, Any, Any]], "asyncio.Task[Any]"]
_log = logging.getLogger(__name__)


@dataclass
class _Holding:
    attempt: int
    running: Running = field(default_factory=Running)
    is_cancelled: bool = False


class Jobs:
    """`start` makes a task that ends with the spoke."""

    def __init__(
        self,
        link: HubLink,
        engine: Engine,
        journal: Journal,
        timing: Timing,
        start: Start,
    ) -> None:
        self._link = link
        self._engine = engine
        self._journal = journal
        self._timing = timing
        self._start = start
        self._held: dict[str, _Holding] = {}
        self._working: set[str] = set()  # also those that were given up and have not ended
        self.slots = 0
        self.ended: Counter[tuple[str, str]] = Counter()
        """Attempts, by kind and state."""
        self.freed = asyncio.Event()
        self.hub_has_spoken = asyncio.Event()

    @property
    def free(self) -> int:
        return max(0, min(self.slots - len(self._working), _MOST_HELD - len(self._held)))

    @property
    def running(self) -> int:
        return len(self._working)

    @property
    def unreported(self) -> int:
        """From any thread."""
        return len(set(self._held) - set(self._working))

    def held(self) -> tuple[Held, ...]:
        return tuple(Held(job, it.attempt, it.running.progress) for job, it in self._held.items())

    def resume(self) -> None:
        """Take up what the last process left."""
        for entry in list(self._journal.entries.values()):
            if entry.report is None:
                self._begin(replace(entry, starts=entry.starts + 1), is_repeat=True)
            elif not entry.closed:
                self._answer(entry.report)

    def accept(self, raw: msgspec.Raw) -> bool:
        """Whether it was news. An order that is passed over comes again."""
        try:
            attempt = msgspec.json.decode(raw, type=Attempt)
        except ValueError as error:
            _log.warning("the hub sent an order that names no job (%s)", error)
            return False
        if attempt.job in self._held or len(self._held) >= _MOST_HELD:
            return False
        try:
            order = msgspec.json.decode(raw, type=Order)
        except (ValueError, UsageError) as error:
            step = f"upgrade it from {__version__}"
            self._refuse(attempt, JobError(f"this spoke cannot read the order ({error}); {step}"))
            return True
        earlier = self._journal.entries.get(order.job)
        last = earlier.report if earlier and earlier.order.key == order.key else None
        if last and (last.state == "succeeded" or order.attempt <= last.attempt):
            self._answer(replace(last, attempt=order.attempt))
        elif order.job in self._working:
            problem = "the last attempt still hangs; look for a stalled disk, or restart the spoke"
            self._refuse(order, JobError(problem, retryable=True))
        elif self.free:
            # The first reply brings what another process held, whose journal may be lost.
            would_know = self._journal.misses_nothing and self.hub_has_spoken.is_set()
            self._begin(
                Entry(order), is_repeat=order.attempt > 1 or bool(earlier) or not would_know
            )
        return order.job in self._held

    def cancel(self, attempt: Attempt) -> bool:
        """Whether it was news."""
        holding = self._held.get(attempt.job)
        if holding is None or holding.attempt != attempt.attempt or holding.is_cancelled:
            return False
        holding.is_cancelled = True
        holding.running.stop.set()
        return True

    def _refuse(self, attempt: Attempt, error: JobError) -> None:
        _log.warning("job %s is refused: %s", attempt.job, error)
        self._answer(reports.failure(attempt, datetime.now(UTC), error))

    def _answer(self, report: Report) -> None:
        self._held[report.job] = _Holding(report.attempt)
        self._start(self._deliver(report))

    def _begin(self, entry: Entry, *, is_repeat: bool) -> None:
        holding = _Holding(entry.order.attempt, Running(is_repeat=is_repeat))
        self._held[entry.order.job] = holding
        self._working.add(entry.order.job)
        self._start(self._carry_out(entry, holding))

    async def _carry_out(self, entry: Entry, holding: _Holding) -> None:
        order = entry.order
        await self.hub_has_spoken.wait()  # it may have cancelled a job while the spoke was down
        _log.info("job %s: %s, attempt %d", order.job, _kind_of(order), order.attempt)
        report = await self._watch(entry, holding)
        if report.error:
            _log.warning("job %s %s: %s", order.job, report.state, report.error)
        else:
            _log.info("job %s %s", order.job, report.state)
        self.ended[_kind_of(order), report.state] += 1
        await self._remember(replace(entry, report=report))
        await self._deliver(report)

    async def _watch(self, entry: Entry, holding: _Holding) -> Report:
        order, running, timing = entry.order, holding.running, self._timing
        started = datetime.now(UTC)
        running.alive()
        work = self._start(self._work(entry, running))
        stopped = self._start(running.stop.wait())
        while not (work.done() or stopped.done()):
            if (left := running.last_sign + timing.stall_after - time.monotonic()) <= 0:
                break
            await asyncio.wait([work, stopped], timeout=left, return_when=asyncio.FIRST_COMPLETED)
        was_stopped = not work.done()
        running.stop.set()
        await asyncio.wait([work], timeout=timing.stop_within)
        outcome = work.result() if work.done() else None
        if isinstance(outcome, Result):
            return reports.success(order, started, outcome)
        if outcome is None:
            problem = "the job hangs, and cannot be stopped; look for a stalled disk or mount"
            outcome = JobError(problem, retryable=True)
        elif holding.is_cancelled and not isinstance(outcome, JobError):
            return reports.cancellation(order, started)
        elif was_stopped and not holding.is_cancelled:
            outcome = JobError(
                f"the job was stopped after {duration_text(timing.stall_after)} with no progress; "
                "check its source and its store, or raise stall-after in the spoke's file",
                retryable=True,
            )
        return reports.failure(order, started, outcome)

    async def _work(self, entry: Entry, running: Running) -> Result | Exception:
        try:
            try:
                await self._journal.put(entry)
            except OSError as error:
                problem = f"the spoke cannot record the job ({error}); check its state directory"
                raise JobError(problem, retryable=True) from None
            if running.is_repeat and (done := await self._engine.committed(entry.order, running)):
                return done
            if running.stop.is_set():
                raise CancelledError("the job was cancelled")
            task = entry.order.task
            if entry.starts > 1 and isinstance(task, Restore) and task.overwrite:
                # The hub may have given it up long ago, and the target be in use again.
                problem = "the spoke ended during the restore, so the target is partly restored"
                raise JobError(problem, retryable=True)
            if entry.starts > _MOST_STARTS:
                problem = f"the spoke ended {_MOST_STARTS} times during this attempt; see its log"
                raise JobError(problem, retryable=True)
            return await self._engine.run(entry.order, running)
        except Exception as error:
            return error
        finally:
            self._working.remove(entry.order.job)
            if entry.order.job not in self._held:
                self.freed.set()

    async def _deliver(self, report: Report) -> None:
        await self._link.report(report)
        entry = self._journal.entries.get(report.job)
        if entry and entry.report and not entry.closed:
            with contextlib.suppress(OSError):  # then the report is only sent once more
                await self._journal.put(replace(entry, closed=time.time()))
            await self._engine.reported(entry.order, entry.report)
        del self._held[report.job]
        self.freed.set()

    async def _remember(self, entry: Entry) -> None:
        try:
            await self._journal.put(entry)
        except OSError as error:
            _log.warning("the end of job %s is not on disk: %s", entry.order.job, error)


def _kind_of(order: Order) -> str:
    return type(order.task).__name__.lower()

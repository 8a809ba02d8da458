"""The engine of a real spoke. Its jobs are threads, which share the file's limits."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec.structs import replace

from blockhaul import api
from blockhaul.api import Meter
from blockhaul.fleet import protocol
from blockhaul.fleet.protocol import Inventory, Order, Result
from blockhaul.fleet.spoke.engine import Engine, Running
from blockhaul.fleet.spoke.gate import Gate
from blockhaul.fleet.spoke.inventory import Stocktaker
from blockhaul.fleet.spoke.settings import Settings
from blockhaul.fleet.spoke.work import Work
from blockhaul.runtime.budget import MIN_MEMORY
from blockhaul.runtime.buffers import give_back_memory
from blockhaul.runtime.text import fitted_text
from blockhaul.runtime.threads import in_thread

_SECONDS_TO_CLEAN_UP = 10

_Value = TypeVar("_Value")
_log = logging.getLogger(__name__)


class RealEngine(Engine):
    """`name` is the spoke's. By default it starts the names of its snapshots."""

    def __init__(self, settings: Settings, name: str, meters: Sequence[Meter] = ()) -> None:
        prefix = settings.file.name_prefix
        prefix = f"{name}:" if prefix is None else prefix
        self._settings = settings
        self._gate = Gate(settings, prefix)
        self._stocktaker = Stocktaker(settings, prefix)
        self._meters = meters

    async def discover(self, session: str) -> Inventory:
        return await self._stocktaker.take(session)

    async def run(self, order: Order, running: Running) -> Result:
        watcher = _Watcher(order, running)
        watcher.meters = self._meters
        try:
            result = await self._attend(self._work(order, watcher).run, watcher, running)
        except api.BlockhaulError as error:
            if isinstance(order.task, protocol.Restore):  # as that the target is partly restored
                error.args = ("; ".join([str(error), *watcher.warnings]),)
            raise
        return replace(result, warnings=tuple(watcher.warnings))

    async def committed(self, order: Order, running: Running) -> Result | None:
        # Also after a cancellation, or a snapshot that exists would be reported as none.
        watcher = _Watcher(order, running)
        stoppable = Running() if running.stop.is_set() else running
        result = await self._attend(self._work(order, watcher).committed, watcher, stoppable)
        return result and replace(result, warnings=tuple(watcher.warnings))

    def _work(self, order: Order, watcher: "_Watcher") -> Work:
        return Work(order, self._gate, budget_for(self._settings.budget, order.limits), watcher)

    async def _attend(
        self, work: Callable[[], _Value], watcher: "_Watcher", running: Running
    ) -> _Value:
        done, stop = in_thread(work), asyncio.ensure_future(running.stop.wait())
        try:
            either: list[asyncio.Future[Any]] = [done, stop]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            watcher.cancel()
            return await asyncio.shield(done)
        except asyncio.CancelledError:  # the spoke is ending
            watcher.cancel()
            with contextlib.suppress(Exception):
                await asyncio.wait_for(done, _SECONDS_TO_CLEAN_UP)
            raise
        finally:
            stop.cancel()
            give_back_memory()


def budget_for(shared: api.Budget, limits: protocol.Limits) -> api.Budget:
    """A job's part of the spoke's budget, and less where its order says so."""
    own = api.Limits(
        upload=limits.upload, download=limits.download, read=limits.read, cpus=limits.cpus
    )
    rates = shared.limits if own == api.Limits() else shared.limits.narrowed(own)
    if rates.cpus and rates is not shared.limits:
        rates.cpus = min(rates.cpus, shared.cpus)
    # It gets seats of its own: the spoke has counted its jobs already.
    budget = dataclasses.replace(shared, limits=rates)
    memory = max(limits.memory or shared.total, MIN_MEMORY)
    if memory < shared.total // shared.shared_by:
        return dataclasses.replace(budget, memory=memory, shared_by=1)
    return budget


class _Watcher(api.Observer):
    def __init__(self, order: Order, running: Running) -> None:
        self._job = order.job
        self._running = running
        self.cancellation = self._cancellation = api.Cancellation()
        self.cancel = self._cancellation.cancel
        self.warnings: dict[str, None] = {}

    def progress(self, progress: api.Progress) -> None:
        if self._cancellation.is_cancelled:
            raise api.CancelledError("the job was cancelled")
        phase = fitted_text(progress.phase, 200)
        self._running.alive(protocol.Progress(phase, progress.done, progress.total))

    def note(self, message: str) -> None:
        self._running.alive()
        _log.info("job %s: %s", self._job, message)

    def warning(self, message: str) -> None:
        self.warnings[message] = None
        _log.warning("job %s: %s", self._job, message)

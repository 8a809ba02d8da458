"""The engine of a real spoke. Its jobs are threads, which share the file's limits."""

import asyncio
import contextlib
import dataclasses
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from blockhaul import __version__, api
from blockhaul.fleet import protocol
from blockhaul.fleet.protocol import Inventory, Order, Result
from blockhaul.fleet.spoke.discovery import Finding, find
from blockhaul.fleet.spoke.engine import Engine, Running
from blockhaul.fleet.spoke.gate import Gate
from blockhaul.fleet.spoke.link import Say
from blockhaul.fleet.spoke.reports import fitted_text, message_of
from blockhaul.fleet.spoke.settings import Settings, SourceRule
from blockhaul.fleet.spoke.work import Work
from blockhaul.runtime.budget import MIN_MEMORY
from blockhaul.runtime.text import host_name

_SECONDS_TO_LIST = 60
_SECONDS_TO_CLEAN_UP = 10
_MOST_PROBLEMS = 100
_MOST_SOURCE_BYTES = protocol.MOST_BODY_BYTES // 2

_Value = TypeVar("_Value")


class RealEngine(Engine):
    """`name` is the spoke's. By default it starts the names of its snapshots."""

    def __init__(self, settings: Settings, name: str, say: Say) -> None:
        prefix = settings.file.name_prefix
        self._settings = settings
        self._prefix = f"{name}:" if prefix is None else prefix
        self._gate = Gate(settings, self._prefix)
        self._say = say
        self._listings: dict[int, asyncio.Future[list[Finding]]] = {}

    async def discover(self, session: str) -> Inventory:
        settings, known = self._settings, self._settings.repositories
        sources, problems = _sorted_out(await self._list_all())
        repositories = []
        for name in known:
            try:
                repositories.append(protocol.Repository(name, await in_thread(known[name].address)))
            except api.BlockhaulError as error:
                problems.insert(0, f"repositories.{name}: {error}")
        allowed = {kind for each in known.values() for kind in each.allow}
        allowed -= set() if settings.targets else {"restore"}
        return Inventory(
            session,
            version=__version__,
            host=host_name(),
            labels=settings.file.labels,
            slots=settings.file.jobs,
            sources=tuple(sources),
            repositories=tuple(repositories),
            kinds=tuple(kind for kind in protocol.KINDS if kind in allowed),
            targets=tuple(fitted_text(each.pattern.text, 1024) for each in settings.targets),
            commands=tuple(settings.commands),
            problems=tuple(map(fitted_text, problems[:_MOST_PROBLEMS])),
        )

    async def run(self, order: Order, running: Running) -> Result:
        watcher = _Watcher(order, running, self._say)
        result = await self._attend(self._work(order, watcher).run, watcher, running)
        return replace(result, warnings=tuple(watcher.warnings))

    async def committed(self, order: Order, running: Running) -> Result | None:
        # Also after a cancellation, or a snapshot that exists would be reported as none.
        watcher = _Watcher(order, running, self._say)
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

    async def _list_all(self) -> list[Finding]:
        """Storage that does not answer holds up no other, and gets no second thread."""
        rules = dict(enumerate(self._settings.sources))
        for number in rules.keys() - self._listings.keys():
            self._listings[number] = self._list(rules[number])
        if rules:
            await asyncio.wait(self._listings.values(), timeout=_SECONDS_TO_LIST)
        found: list[Finding] = []
        for number, rule in rules.items():
            if not self._listings[number].done():
                found.append(f"cannot list {rule.pattern.text}: its storage does not answer")
            elif error := (listing := self._listings.pop(number)).exception():
                found.append(f"cannot list {rule.pattern.text}: {message_of(error)}")
            else:
                found += listing.result()
        return found

    def _list(self, rule: SourceRule) -> asyncio.Future[list[Finding]]:
        return in_thread(lambda: list(find(rule, self._prefix)))


def _sorted_out(findings: list[Finding]) -> tuple[list[protocol.Source], list[str]]:
    """The first rule that offers a source has it."""
    problems = [each for each in findings if isinstance(each, str)]
    sources: dict[str, protocol.Source] = {}
    owners: dict[str, str] = {}
    size = 0
    for each in findings:
        if isinstance(each, str) or each.source in sources:
            continue
        size += len(msgspec.json.encode(each))
        if len(sources) == protocol.MOST_SOURCES or size > _MOST_SOURCE_BYTES:
            problems.insert(0, f"only {len(sources):,} sources are offered; add another spoke")
            break
        if (owner := owners.setdefault(each.name, each.source)) == each.source:
            sources[each.source] = each
        else:
            problems.append(f"{each.source} is not offered: {owner} has its name; give it another")
    return list(sources.values()), problems


def budget_for(shared: api.Budget, limits: protocol.Limits) -> api.Budget:
    """A job's part of the spoke's budget, and less where its order says so."""
    own = api.Limits(limits.upload, limits.download, limits.read, cpus=limits.cpus)
    rates = shared.limits if own == api.Limits() else shared.limits.narrowed(own)
    if rates.cpus and rates is not shared.limits:
        rates.cpus = min(rates.cpus, shared.cpus)
    # It gets seats of its own: the spoke has counted its jobs already.
    budget = dataclasses.replace(shared, limits=rates)
    memory = max(limits.memory or shared.total, MIN_MEMORY)
    if memory < shared.total // shared.shared_by:
        return dataclasses.replace(budget, memory=memory, shared_by=1)
    return budget


def in_thread(work: Callable[[], _Value]) -> asyncio.Future[_Value]:
    """Unlike an executor's, a thread that hangs keeps neither others nor the process waiting."""
    future: Future[_Value] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="job", daemon=True).start()
    return asyncio.wrap_future(future)


class _Watcher(api.Observer):
    def __init__(self, order: Order, running: Running, say: Say) -> None:
        self._job = order.job
        self._running = running
        self._say = say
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
        self._say(f"job {self._job}: {message}")

    def warning(self, message: str) -> None:
        self.warnings[message] = None
        self._say(f"job {self._job}: warning: {message}")

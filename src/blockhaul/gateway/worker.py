"""One process of a gateway: it serves until it is told to stop, and then drains."""

import asyncio
import contextlib
import functools
import logging
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor  # noqa: TID251 (asyncio takes no other)

import uvloop

from blockhaul.gateway.connections import Connections
from blockhaul.gateway.service import Service
from blockhaul.gateway.setup import Setup
from blockhaul.rdma.server import RdmaServer
from blockhaul.runtime.buffers import TIDY_EVERY, give_back_memory, limit_heaps
from blockhaul.runtime.threads import in_thread
from blockhaul.runtime.units import counted
from blockhaul.runtime.watched import REFRESH_EVERY

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

# A store that hangs takes them all, so what must go on has a thread of its own.
REQUEST_THREADS = 64
_OPERATORS_CONNECTIONS = 32
_LOG_INTERVAL = 0.2
_SECONDS_TO_FLUSH = 2
_log = logging.getLogger(__name__)


def work(setup: Setup, process: int, on_ready: Callable[[], object], parent: int | None) -> None:
    """`parent` is a pipe that closes when the process that started this one ends."""
    limit_heaps()
    settings = setup.settings
    rdma = RdmaServer(
        settings.rdma_transports,
        address=settings.rdma_address,
        peers=settings.rdma_peers,
        timeout=settings.patience,
    )
    # Not `asyncio.run`, which would wait at its end for threads that a dead store holds.
    loop = uvloop.new_event_loop()
    try:
        if loop.run_until_complete(_Worker(setup, process).run(rdma, on_ready, parent)):
            rdma.close()
    finally:
        loop.close()


def _new_request_threads() -> ThreadPoolExecutor:
    threads = ThreadPoolExecutor(REQUEST_THREADS, "blockhaul-gateway")
    asyncio.get_running_loop().set_default_executor(threads)
    return threads


class _Worker:
    def __init__(self, setup: Setup, process: int) -> None:
        self._setup = setup
        self._process = process
        self._stop = asyncio.Event()
        self._reload = False

    async def run(
        self, rdma: RdmaServer, on_ready: Callable[[], object], parent: int | None
    ) -> bool:
        """Returns whether every request has ended."""
        setup, settings, loop = self._setup, self._setup.settings, asyncio.get_running_loop()
        self._threads = _new_request_threads()
        service, timeout = Service(setup, self._process, rdma), settings.client_timeout
        tenants = Connections(service.for_tenants, settings.max_connections, timeout)
        operators = Connections(service.probes.answer, _OPERATORS_CONNECTIONS, timeout)
        siblings = Connections(service.for_siblings, settings.max_connections, timeout)
        service.metrics.gauge("connections", "Open connections", lambda: tenants.count)
        tidying = self._tidy_memory(service, lambda: not (tenants.busy or siblings.busy))
        chores = [self._watch_files(), self._write_log(), tidying]
        chores += [each.drop_silent() for each in (tenants, operators, siblings)]
        if setup.metrics_listener:
            chores.append(operators.accept(setup.metrics_listener))
        if setup.private_listeners:
            chores.append(siblings.accept(setup.private_listeners[self._process]))
        accepting = asyncio.create_task(tenants.accept(setup.listener, setup.tls))
        tasks = [accepting, *map(asyncio.create_task, chores)]
        for number in SIGNALS:
            loop.add_signal_handler(number, self._on_signal, number)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        if parent is not None:
            loop.add_reader(parent, self._on_parent_gone, parent)
        on_ready()
        stopped = asyncio.create_task(self._stop.wait())
        ended, _ = await asyncio.wait([stopped, *tasks], return_when=asyncio.FIRST_COMPLETED)
        for task in ended:  # to serve on without a chore could mean to miss a revoked key
            task.result()

        service.is_draining = True
        await asyncio.sleep(settings.drain_delay)
        accepting.cancel()
        await asyncio.wait([accepting])
        setup.listener.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(settings.drain_timeout):
                await tenants.drain()
                await siblings.drain()
        if tenants.busy:
            _log.warning("--drain-timeout cut off %s", counted(tenants.busy, "request"))
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._flush_log(), _SECONDS_TO_FLUSH)
        for number in SIGNALS:
            loop.remove_signal_handler(number)
        return not (tenants.busy or siblings.busy)

    def _on_parent_gone(self, pipe: int) -> None:
        asyncio.get_running_loop().remove_reader(pipe)
        self._stop.set()

    def _on_signal(self, number: int) -> None:
        if number == signal.SIGHUP:
            self._reload = True
        else:
            self._stop.set()

    async def _watch_files(self) -> None:
        while True:
            force, self._reload = self._reload, False
            for each in self._setup.watched:
                refresh = functools.partial(
                    each.keep_current, force=force, quietly=self._process > 0
                )
                await in_thread(refresh)
            await asyncio.sleep(REFRESH_EVERY)

    async def _tidy_memory(self, service: Service, is_idle: Callable[[], bool]) -> None:
        """A burst leaves buffers and threads behind, and each request that breaks off a cycle."""
        while True:
            await asyncio.sleep(TIDY_EVERY)
            if is_idle():  # or the threads that a hung store holds would add up
                self._threads.shutdown(wait=False)
                self._threads = _new_request_threads()
            service.admission.shrink()
            give_back_memory()

    async def _write_log(self) -> None:
        while True:
            await asyncio.sleep(_LOG_INTERVAL)
            await self._flush_log()

    async def _flush_log(self) -> None:
        if self._setup.access_log.has_pending:
            await in_thread(self._setup.access_log.flush)

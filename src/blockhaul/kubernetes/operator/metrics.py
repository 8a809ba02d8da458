"""The operator's metrics and probes."""

import contextlib
from collections.abc import AsyncIterator

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from blockhaul.runtime.addresses import HostAndPort, bind
from blockhaul.runtime.probes import Probes


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._is_ready = False
        ProcessCollector(registry=self.registry)
        one = ("namespace", "name")
        self.leader = self._gauge("leader", "1 in the replica that acts")
        self.movers = self._gauge("movers", "Moves that have a slot or wait for one", "state")
        self.capacity = self._gauge("mover_capacity", "How many Moves may have a slot")
        self.repository_ready = self._gauge("repository_ready", "1 if it could be listed", *one)
        self.last_success = self._gauge(
            "schedule_last_success_timestamp_seconds", "Of its last complete Backup, or 0", *one
        )
        self.runs = self._counter(
            "runs", "Backups and Restores that ended", "kind", "namespace", "phase"
        )
        self.bytes = self._counter("bytes", "That movers handled", "namespace", "kind")
        self.failures = self._counter("failures", "Passes that had to be repeated", "kind")

    def set_ready(self, is_ready: bool) -> None:
        self._is_ready = is_ready

    def _gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"blockhaul_operator_{name}", meaning, labels, registry=self.registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"blockhaul_operator_{name}", meaning, labels, registry=self.registry)

    @contextlib.asynccontextmanager
    async def serving(self, address: HostAndPort) -> AsyncIterator[int]:
        """Yields the port."""
        with bind(address, dual_stack=True) as listener:
            answer = Probes(self._why_not_ready, self._page).answer
            runner = web.ServerRunner(web.Server(answer, access_log=None), shutdown_timeout=1)
            await runner.setup()
            try:
                await web.SockSite(runner, listener).start()
                yield listener.getsockname()[1]
            finally:
                await runner.cleanup()

    async def _why_not_ready(self) -> str | None:
        return None if self._is_ready else "the Lease has not been read"

    async def _page(self) -> bytes:
        return generate_latest(self.registry)

"""What each service answers to its supervisor and to Prometheus. Their extras bring aiohttp."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from aiohttp import web

LIVE, READY, METRICS = "/healthz", "/readyz", "/metrics"
PATHS = (LIVE, READY, METRICS)


@dataclass(frozen=True)
class Probes:
    """A service that answers is live, since a restart would not bring back what it depends on."""

    why_not_ready: Callable[[], Awaitable[str | None]]
    metrics: Callable[[], Awaitable[bytes]]

    async def answer(self, request: web.BaseRequest) -> web.Response:
        if request.path == METRICS:
            kind = "text/plain; version=0.0.4; charset=utf-8"
            return web.Response(body=await self.metrics(), headers={"Content-Type": kind})
        if request.path not in PATHS:
            return web.Response(status=404, text=f"ask for one of {', '.join(PATHS)}\n")
        if request.path == READY and (obstacle := await self.why_not_ready()):
            return web.Response(status=503, text=f"{obstacle}\n")
        return web.Response(text="ok\n")

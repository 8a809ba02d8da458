"""What needs no token: the console's files, OpenAPI, probes and metrics. None holds a name."""

import asyncio
import functools
import time

from aiohttp import web

from blockhaul.fleet.console import console_file
from blockhaul.fleet.hub import exchange, openapi, summary
from blockhaul.fleet.hub.database import Database
from blockhaul.fleet.hub.lanes import Lane
from blockhaul.fleet.hub.refusals import RefusedError
from blockhaul.fleet.hub.upkeep import Upkeep
from blockhaul.fleet.records import Summary
from blockhaul.runtime import probes

_SUMMARY_LASTS = 1  # so that strangers cannot keep the database counting


class Pages:
    def __init__(self, database: Database, upkeep: Upkeep, lane: Lane) -> None:
        self._database, self._upkeep, self._lane = database, upkeep, lane
        self._document = functools.cache(openapi.document)
        self._summary: Summary | None = None
        self._summary_expires = 0.0
        self._counting = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        answer = probes.Probes(self._why_not_ready, self._metrics).answer
        return [
            *(web.get(path, answer, name=path.strip("/")) for path in probes.PATHS),
            web.get("/openapi.json", self._openapi, name="openapi"),
            web.get("/", self._console, name="console"),
            web.get("/console/{file:.*}", self._console, name="console-file"),
        ]

    async def _why_not_ready(self) -> str | None:
        return None if self._upkeep.is_ready else "this replica cannot write to its database"

    async def _openapi(self, request: web.Request) -> web.Response:
        return exchange.reply(self._document())

    async def _metrics(self) -> bytes:
        async with self._counting:
            if time.monotonic() > self._summary_expires:
                try:
                    self._summary = await self._lane.read(summary.summary)
                except RefusedError:
                    self._summary = None
                self._summary_expires = time.monotonic() + _SUMMARY_LASTS
        metrics = self._database.metrics
        metrics.polls.set(len(self._database.wakeups))
        return metrics.text(self._summary)

    async def _console(self, request: web.Request) -> web.Response:
        if (file := console_file(request.path)) is None:
            raise web.HTTPNotFound
        if request.headers.get("If-None-Match") == file.headers["ETag"]:
            return web.Response(status=304, headers=file.headers)
        return web.Response(body=file.body, headers=file.headers)

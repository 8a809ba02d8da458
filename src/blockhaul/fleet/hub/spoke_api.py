"""The routes of `protocol.py`. A waiting poll holds no thread and no connection to the database."""

import asyncio
import random
import time
from typing import TypeVar

from aiohttp import web

from blockhaul.fleet import protocol
from blockhaul.fleet.hub import dispatch, enrolments, exchange, inventory, reports, spokes
from blockhaul.fleet.hub.columns import digest
from blockhaul.fleet.hub.database import Database
from blockhaul.fleet.hub.lanes import Lane
from blockhaul.fleet.hub.refusals import TooLargeError

_IDLE_WAIT = 55  # below the 60 s after which many proxies drop a silent connection
_PROGRESS_EVERY = 2
_PROGRESS_POLLS_A_SECOND = 40
_PAUSE_BEFORE_REPEATING = 0.2
_READ_FROM_ANYONE = 16 << 10
_WOKEN, _FRESH = 1, 2  # the ranks of polls; reports go before both
_Shape = TypeVar("_Shape")


class SpokeApi:
    def __init__(self, database: Database) -> None:
        self._wakeups = database.wakeups
        self._idle_wait = min(_IDLE_WAIT, database.settings.lost_after / 3)
        self._busy_polls = 0
        threads = 4 if database.settings.database else 1
        self._jobs = Lane(database, "jobs", threads, most_waiting=20_000, ranks=3)
        # A whole fleet may start at once, and jobs should not wait behind that.
        self._arrivals = Lane(database, "arrivals", min(2, threads), most_waiting=1000)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(protocol.ENROL, self._enrol, name="enrol"),
            web.post(protocol.INVENTORY, self._inventory, name="inventory"),
            web.post(protocol.POLL, self._poll, name="poll"),
            web.post(protocol.REPORT, self._report, name="report"),
        ]

    async def _enrol(self, request: web.Request) -> web.Response:
        secret = exchange.bearer(request)
        if not _is_small(request):
            raise TooLargeError("an enrolment is small, and says its length; upgrade the spoke")
        asked, address = await exchange.body(request, protocol.Enrol), request.remote or ""
        return exchange.reply(await self._arrivals.write(enrolments.enrol, secret, asked, address))

    async def _inventory(self, request: web.Request) -> web.Response:
        await self._arrivals.write(
            inventory.take_inventory, *await self._read(request, protocol.Inventory)
        )
        return exchange.reply(None)

    async def _report(self, request: web.Request) -> web.Response:
        credential, report = await self._read(request, protocol.Report)
        return exchange.reply(await self._jobs.write(reports.take_report, credential, report))

    async def _poll(self, request: web.Request) -> web.Response:
        credential, poll = await self._read(request, protocol.Poll)
        self._busy_polls += bool(poll.held)
        try:
            return exchange.reply((await self._answer(credential, poll)).message())
        finally:
            self._busy_polls -= bool(poll.held)

    async def _answer(self, credential: str, poll: protocol.Poll) -> dispatch.Answer:
        deadline, is_fresh = time.time() + min(poll.wait, self._idle_wait), True
        while True:
            serial = self._wakeups.serial
            rank = _FRESH if is_fresh else _WOKEN
            answer = await self._jobs.write(dispatch.look, credential, poll, is_fresh, rank=rank)
            if answer.is_news:
                return answer
            if answer.orders:  # a spoke that ignores them must not make the two spin
                await asyncio.sleep(_PAUSE_BEFORE_REPEATING)
                return answer
            if is_fresh:  # from now, so that a busy hub is asked less often
                deadline = min(deadline, time.time() + self._wait(poll))
            until, is_fresh = min(deadline, answer.next_due or deadline), False
            woken = await self._wakeups.wait(answer.spoke, serial, until - time.time())
            if not woken and (until == deadline or time.time() < until - 0.01):
                return answer

    def _wait(self, poll: protocol.Poll) -> float:
        """The more spokes are at work, the less often each is asked for its progress."""
        progress = max(_PROGRESS_EVERY, self._busy_polls / _PROGRESS_POLLS_A_SECOND)
        wait = min(progress, self._idle_wait) if poll.held else self._idle_wait
        return wait * random.uniform(0.8, 1)  # or spokes that came together would stay in step

    async def _read(self, request: web.Request, shape: type[_Shape]) -> tuple[str, _Shape]:
        """A small request is authenticated by the transaction that acts on it."""
        credential = digest(exchange.bearer(request))
        if not _is_small(request):
            await self._jobs.read(spokes.authenticate, credential)
        return credential, await exchange.body(request, shape)


def _is_small(request: web.Request) -> bool:
    return request.content_length is not None and request.content_length <= _READ_FROM_ANYONE

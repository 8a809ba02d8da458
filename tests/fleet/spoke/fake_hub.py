"""A hub that says what a test tells it to, over real HTTP on loopback."""

import asyncio
import contextlib

import msgspec
from aiohttp import web

from blockhaul.fleet import protocol
from blockhaul.fleet.spoke.link import Timing

QUICK = Timing(first_backoff=0.004, last_backoff=0.01, reply=60)


async def until(condition):
    async with asyncio.timeout(60):
        while not (found := condition()):
            await asyncio.sleep(0.002)
    return found


class FakeHub:
    def __init__(self):
        self.url = ""
        self.inventories, self.polls, self.reports, self.enrolments = [], [], [], []
        self.refusals = {}
        """By route: a status and a code."""
        self.refused = 0
        self._orders, self._cancels = [], []
        self._news = asyncio.Event()

    def order(self, job, task, attempt=1, key="1"):
        """It is sent once."""
        self._orders.append({"job": job, "attempt": attempt, "task": task, "key": key})
        self._news.set()

    def cancel(self, job, attempt=1):
        self._cancels.append(protocol.Attempt(job, attempt))
        self._news.set()

    def connections(self):
        return self._server.connections

    async def next_report(self):
        """Once the spoke has let go of the job."""
        await until(lambda: self.reports)
        (report, earlier), polls = self.reports.pop(0), self.polls
        await until(lambda: polls[earlier:] and report.job not in [h.job for h in polls[-1].held])
        return report

    async def carry_out(self, job, task, attempt=1, key="1"):
        self.order(job, task, attempt, key)
        return await self.next_report()

    @contextlib.asynccontextmanager
    async def serving(self, tls=None):
        self._server = web.Server(self._handle, handler_cancellation=True)
        runner = web.ServerRunner(self._server)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _handle(self, request):
        body = await request.read()
        if request.path == protocol.ENROL:
            bearer = request.headers["Authorization"].removeprefix("Bearer ")
            self.enrolments.append((bearer, msgspec.json.decode(body, type=protocol.Enrol)))
        if refusal := self.refusals.get(request.path):
            self.refused += 1
            return _json(protocol.Refusal(refusal[1], "as the test says"), refusal[0])
        match request.path:
            case protocol.ENROL:
                return _json(protocol.Enrolled("id", "site-a"))
            case protocol.INVENTORY:
                self.inventories.append(msgspec.json.decode(body, type=protocol.Inventory))
                return web.Response(status=204)
            case protocol.REPORT:
                report = msgspec.json.decode(body, type=protocol.Report)
                self.reports.append((report, len(self.polls)))
                return _json(protocol.Receipt(counted=True))
        self.polls.append(poll := msgspec.json.decode(body, type=protocol.Poll))
        if poll.wait:
            await self._news.wait()
        if poll is not self.polls[-1]:  # it was dropped
            return _json({})
        self._news.clear()
        reply = {"orders": self._orders, "cancel": self._cancels, "from a newer hub": 1}
        self._orders, self._cancels = [], []
        return _json(reply)


def _json(message, status=200):
    return web.Response(body=msgspec.json.encode(message), status=status)

"""The spoke's conversation with its hub. Jobs run beside it, and do not wait for it."""

import asyncio
import contextlib
import logging
import random
import secrets
import time

from blockhaul.fleet.protocol import Inventory, Orders, Poll
from blockhaul.fleet.spoke.engine import Engine
from blockhaul.fleet.spoke.jobs import Jobs
from blockhaul.fleet.spoke.journal import Journal
from blockhaul.fleet.spoke.link import HubLink, Timing
from blockhaul.fleet.spoke.reports import message_of
from blockhaul.runtime.units import counted

_LEAST_BETWEEN_POLLS = 0.25  # that bring no news, whatever the hub does
_log = logging.getLogger(__name__)


class Spoke:
    """For one `run`. The link's credential must be enrolled."""

    def __init__(self, link: HubLink, engine: Engine, journal: Journal, timing: Timing) -> None:
        self._link = link
        self._engine = engine
        self._timing = timing
        self._session = secrets.token_hex(16)
        self._tasks = asyncio.TaskGroup()
        self.jobs = Jobs(link, engine, journal, timing, self._tasks.create_task)
        self.last_contact = 0.0
        """When the hub last answered a poll."""
        self._inventory: Inventory | None = None
        self._sending = asyncio.Lock()

    async def run(self) -> None:
        """Until it is cancelled, or raises ShutOutError. The next run resumes unfinished jobs."""
        try:
            async with self._tasks:
                self.jobs.resume()
                while not await self._discover():
                    await asyncio.sleep(self._timing.last_backoff)
                self._tasks.create_task(self._keep_discovering())
                await self._keep_polling()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def connected(self) -> None:
        """Wait until the hub has the inventory, and has answered a poll."""
        await self.jobs.hub_has_spoken.wait()

    async def _keep_discovering(self) -> None:
        while True:
            await asyncio.sleep(self._timing.discover_every * random.uniform(0.9, 1.1))
            await self._discover()

    async def _discover(self) -> bool:
        try:
            found = await self._engine.discover(self._session)
        except Exception as error:
            _log.warning("cannot list the sources: %s", message_of(error))
            return False
        if found != self._inventory:
            for problem in found.problems:
                _log.warning("%s", problem)
            self._inventory, self.jobs.slots = found, found.slots
            await self._send_inventory()
            _log.info("told the hub of %s", counted(len(found.sources), "source"))
        return True

    async def _send_inventory(self) -> None:
        async with self._sending:  # or an older one could arrive last
            if self._inventory:
                await self._link.send_inventory(self._inventory)

    async def _keep_polling(self) -> None:
        jobs = self.jobs
        while True:
            began = time.monotonic()
            if (reply := await self._poll_until_freed()) is None:
                continue
            self.last_contact = time.time()
            news = [*map(jobs.accept, reply.orders), *map(jobs.cancel, reply.cancel)]
            if reply.send_inventory:
                await self._send_inventory()
            elif not jobs.hub_has_spoken.is_set():
                jobs.hub_has_spoken.set()
                continue
            if not any(news) and (left := began + _LEAST_BETWEEN_POLLS - time.monotonic()) > 0:
                await _wait(jobs.freed, left)

    async def _poll_until_freed(self) -> Orders | None:
        """A waiting poll is dropped once it understates what the spoke would take."""
        self.jobs.freed.clear()
        poll = asyncio.create_task(self._link.poll(self._state))
        freed = asyncio.create_task(self.jobs.freed.wait())
        try:
            await asyncio.wait([poll, freed], return_when=asyncio.FIRST_COMPLETED)
            return poll.result() if poll.done() else None
        finally:
            freed.cancel()
            poll.cancel()

    def _state(self) -> Poll:
        wait = self._timing.poll if self.jobs.hub_has_spoken.is_set() else 0
        return Poll(self._session, self.jobs.free, self.jobs.held(), wait)


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()

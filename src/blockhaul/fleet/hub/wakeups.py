"""Waking a spoke's waiting poll. On PostgreSQL the word goes to all replicas, by NOTIFY."""

import asyncio
import logging
import random
import threading
from collections.abc import Iterable
from typing import Any

import psycopg
import sqlalchemy as sa

from blockhaul.fleet.hub.transaction import Transaction

_CHANNEL = "blockhaul_spokes"
_IDS_IN_A_NOTICE = 300  # it holds 8,000 bytes
_LOOKS_A_SECOND = 200
_log = logging.getLogger(__name__)


class Wakeups:
    """`wake`, `announce` and `listen` are for any thread, and the rest for the event loop."""

    def __init__(self) -> None:
        self.serial = 0
        """Noted before a look at the database, so that a wake during the look is not lost."""
        self._closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._last_woken: dict[str, int] = {}
        self._waiting: dict[str, asyncio.Future[bool]] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def open(self) -> None:
        self._loop = asyncio.get_running_loop()

    def close(self) -> None:
        self._closed = True
        for waiter in self._waiting.values():
            _settle(waiter, False)

    async def wait(self, spoke: str, serial: int, seconds: float) -> bool:
        """True if woken. A spoke has one waiting poll: a newer one ends the older."""
        if self._closed or self._last_woken.get(spoke, 0) > serial:
            return not self._closed
        if older := self._waiting.get(spoke):
            _settle(older, False)
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[bool] = loop.create_future()
        self._waiting[spoke] = waiter
        timer = loop.call_later(seconds, _settle, waiter, False)
        try:
            return await waiter
        finally:
            timer.cancel()
            if self._waiting.get(spoke) is waiter:
                del self._waiting[spoke]

    def wake(self, spokes: Iterable[str]) -> None:
        if self._loop and spokes and not self._closed:
            self._loop.call_soon_threadsafe(self._wake, spokes)

    def announce(self, tx: Transaction) -> None:
        spokes = list(tx.woken) if tx.is_postgres else []
        for start in range(0, len(spokes), _IDS_IN_A_NOTICE):
            notice = " ".join(spokes[start : start + _IDS_IN_A_NOTICE])
            tx.run("SELECT pg_notify(?, ?)", _CHANNEL, notice)

    def listen(self, engine: sa.Engine, stopped: threading.Event) -> None:
        while not stopped.is_set():
            try:
                self._listen(engine, stopped)
            except (psycopg.Error, sa.exc.SQLAlchemyError) as error:
                _log.debug("not listening: %s", error)
                stopped.wait(0.5)

    def _listen(self, engine: sa.Engine, stopped: threading.Event) -> None:
        pooled = engine.raw_connection()
        connection: Any = pooled.driver_connection
        pooled.detach()
        with connection:
            connection.autocommit = True
            connection.execute(f"LISTEN {_CHANNEL}")
            if self._loop:
                self._loop.call_soon_threadsafe(self._wake_all)
            while not stopped.is_set():
                for notice in connection.notifies(timeout=5):
                    self.wake(notice.payload.split())

    def _wake(self, spokes: Iterable[str]) -> None:
        self.serial += 1
        for spoke in spokes:
            self._last_woken[spoke] = self.serial
            if waiter := self._waiting.get(spoke):
                _settle(waiter, True)

    def _wake_all(self) -> None:
        """Notices were missed while there was no connection."""
        loop, spread = asyncio.get_running_loop(), len(self._waiting) / _LOOKS_A_SECOND
        for waiter in self._waiting.values():
            loop.call_later(random.uniform(0, spread), _settle, waiter, True)


def _settle(waiter: asyncio.Future[bool], woken: bool) -> None:
    if not waiter.done():
        waiter.set_result(woken)

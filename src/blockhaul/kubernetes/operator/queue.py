"""When each object is looked at: one pass at a time, after any change and after a failure."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from blockhaul.kubernetes.operator.kinds import Kind
from blockhaul.runtime.backoff import pause_after
from blockhaul.runtime.errors import BlockhaulError

_AT_ONCE = 8  # passes for one kind in one namespace, so that no namespace holds up another
_FIRST_BACKOFF, _LAST_BACKOFF = 0.2, 60.0
_LONGEST_REST = 2.0

_log = logging.getLogger(__name__)


class Key(NamedTuple):
    kind: Kind
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind.name} {self.namespace}/{self.name}"


Pass = Callable[[Key], Awaitable[float | None]]
"""Returns after how many seconds to look again even if nothing changes, or None for never."""


class Queue:
    def __init__(self, one_pass: Pass, on_failure: Callable[[Key], None]) -> None:
        self._one_pass = one_pass
        self._on_failure = on_failure
        self._woken: dict[Key, asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._turns: dict[tuple[Kind, str], asyncio.Semaphore] = {}
        self._is_closed = False

    def wake(self, key: Key) -> None:
        if key not in self._woken and not self._is_closed:
            self._woken[key] = asyncio.Event()
            task = asyncio.create_task(self._attend(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        elif key in self._woken:
            self._woken[key].set()

    def wake_unfinished(self, namespace: str, *kinds: Kind) -> None:
        for key, woken in self._woken.items():
            if key.namespace == namespace and key.kind in kinds:
                woken.set()

    async def close(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _attend(self, key: Key) -> None:
        woken, failures = self._woken[key], 0
        turns = self._turns.setdefault((key.kind, key.namespace), asyncio.Semaphore(_AT_ONCE))
        while True:
            async with turns:
                woken.clear()
                began = time.monotonic()
                try:
                    delay, failures = await self._one_pass(key), 0
                except Exception as error:
                    delay = pause_after(failures := failures + 1, _FIRST_BACKOFF, _LAST_BACKOFF)
                    is_fault = not isinstance(error, BlockhaulError)
                    _log.warning("%s: %s; trying again", key, error, exc_info=is_fault)
                    self._on_failure(key)
            # Changes gather meanwhile, so a busy object cannot keep the API server busy.
            await asyncio.sleep(min(2 * (time.monotonic() - began), _LONGEST_REST))
            if delay is None and not woken.is_set():
                del self._woken[key]
                return
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await woken.wait()

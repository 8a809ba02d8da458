"""Threads for one kind of request, so that a slow kind does not hold up the others.

Under overload a single queue would grow longer than its clients wait, and nothing would get done.
So what finishes work goes before what starts more, and a long wait turns newcomers away.
"""

import asyncio
import functools
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from blockhaul.fleet.hub.database import Database
from blockhaul.fleet.hub.refusals import TooManyError

_LONGEST_WAIT = 5
_Result = TypeVar("_Result")


class _Waiting(NamedTuple):
    since: float
    work: Callable[[], Any]
    future: Future[Any]


class Lane:
    """A request of a lower `rank` goes first. Those of the highest are the newcomers."""

    def __init__(
        self, database: Database, name: str, threads: int, most_waiting: int, ranks: int = 1
    ) -> None:
        self._database, self._most_waiting = database, most_waiting
        self._queues = [deque[_Waiting]() for _ in range(ranks)]
        self._arrival = threading.Condition()
        for _ in range(threads):
            threading.Thread(target=self._work, name=name, daemon=True).start()

    async def write(self, work: Callable[..., _Result], *arguments: Any, rank: int = 0) -> _Result:
        return await self.call(functools.partial(self._database.write, work, *arguments), rank)

    async def read(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        return await self.call(functools.partial(self._database.read, work, *arguments))

    async def call(self, work: Callable[[], _Result], rank: int = 0) -> _Result:
        queue, now, future = self._queues[rank], time.monotonic(), Future[_Result]()
        with self._arrival:
            is_slow = queue is self._queues[-1] and queue and now - queue[0].since > _LONGEST_WAIT
            if is_slow or len(queue) >= self._most_waiting:
                self._database.last_overload = now
                raise TooManyError("the hub has too many requests waiting; try again")
            queue.append(_Waiting(now, work, future))
            self._arrival.notify()
        return await asyncio.wrap_future(future)

    def _work(self) -> None:
        while True:
            with self._arrival:
                self._arrival.wait_for(lambda: any(self._queues))
                _, work, future = next(filter(None, self._queues)).popleft()
            if future.set_running_or_notify_cancel():  # its client may have left
                try:
                    future.set_result(work())
                except Exception as error:
                    future.set_exception(error)

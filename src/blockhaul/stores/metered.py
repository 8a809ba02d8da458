"""Counts a job's requests and the bytes that they move, and times them if a meter listens."""

import time
from collections.abc import Callable
from typing import Any

from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import (
    CancelledError,
    ObjectExistsError,
    ObjectMissingError,
    ThrottledError,
)
from blockhaul.runtime.job import Job
from blockhaul.runtime.meter import Attempt
from blockhaul.stores.base import Store
from blockhaul.stores.wrapper import Reply, StoreWrapper


class MeteredStore(StoreWrapper):
    def __init__(self, inner: Store, job: Job) -> None:
        super().__init__(inner)
        self._job = job

    def _send(
        self,
        verb: str,
        name: str,
        request: Callable[[], Reply],
        size_of: Callable[[Any], int] = lambda reply: 0,
    ) -> Reply:
        self._job.count(**{verb: 1})
        if not self._job.meters:
            return request()
        start, cpu_before, outcome, size = time.perf_counter(), time.thread_time(), "ok", 0
        try:
            reply = request()
            size = size_of(reply)
            return reply
        except BaseException as error:
            outcome = _outcome(error)
            raise
        finally:
            cpu = time.thread_time() - cpu_before
            attempt = Attempt(verb, name, outcome, start, time.perf_counter() - start, cpu, size)
            self._job.tell(lambda meter: meter.requested(attempt))

    def put(self, name: str, data: Bytes, *, if_absent: bool = False) -> None:
        size = len(data)
        self._send(
            "put", name, lambda: self._inner.put(name, data, if_absent=if_absent), lambda _: size
        )
        self._job.count(uploaded=size)

    def get(self, name: str) -> bytes:
        data = self._send("get", name, lambda: self._inner.get(name), len)
        self._job.count(downloaded=len(data))
        return data

    def get_into(self, name: str, offset: int, buffer: memoryview) -> int:
        count = self._send("get", name, lambda: self._inner.get_into(name, offset, buffer), int)
        self._job.count(downloaded=count)
        return count


def _outcome(error: BaseException) -> str:
    if isinstance(error, ObjectMissingError | ObjectExistsError):
        return "ok"  # the store has answered
    if isinstance(error, CancelledError | KeyboardInterrupt):
        return "cancelled"
    return "throttled" if isinstance(error, ThrottledError) else "failed"

"""Holding a store's traffic to a job's limits, smoothly and as they are at the time."""

import contextvars
from collections.abc import Callable, Iterator

from blockhaul.runtime.buffers import KIB, MIB, Bytes
from blockhaul.runtime.job import Job
from blockhaul.stores.base import Store
from blockhaul.stores.wrapper import Reply, StoreWrapper

_SECONDS_SENT_AT_ONCE = 0.02
_MOST_SENT_AT_ONCE = 8 * MIB  # so that a new limit is soon felt
_SECONDS_FETCHED_AT_ONCE = 0.2

_sender: contextvars.ContextVar[Job | None] = contextvars.ContextVar("sender", default=None)


def requesting_job() -> Job | None:
    """For a back end: the job whose request this thread is making, if there is one."""
    return _sender.get()


def portions(data: Bytes, least: int) -> Iterator[memoryview]:
    """For a back end: `data` in the pieces to send, each when the upload limit allows it."""
    job, view = _sender.get(), memoryview(data)
    while view:
        size = min(len(view), _MOST_SENT_AT_ONCE)
        if job:
            size = job.next_portion("upload", size, _SECONDS_SENT_AT_ONCE, least)
        piece, view = view[:size], view[size:]
        yield piece


class ThrottledStore(StoreWrapper):
    def __init__(self, inner: Store, job: Job) -> None:
        super().__init__(inner)
        self._job = job

    def _send(self, verb: str, name: str, request: Callable[[], Reply]) -> Reply:
        self._job.pace_cpu()
        token = _sender.set(self._job)
        try:
            return request()
        finally:
            _sender.reset(token)

    def get(self, name: str) -> bytes:
        """Its size is not known beforehand, so later downloads wait for it."""
        data = super().get(name)
        self._job.pace("download", len(data))
        return data

    def get_into(self, name: str, offset: int, buffer: memoryview) -> int:
        """In short ranges. Reading a long one slowly would let the kernel fetch megabytes ahead."""
        done = 0
        while True:
            rest = len(buffer) - done
            size = self._job.next_portion("download", rest, _SECONDS_FETCHED_AT_ONCE, 4 * KIB)
            piece = buffer[done:][:size]
            count = super().get_into(name, offset + done, piece)
            done += count
            if count < len(piece) or done == len(buffer):
                return done

"""Counts a job's requests and the bytes that they move."""

from collections.abc import Callable

from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.job import Job
from blockhaul.stores.base import Store
from blockhaul.stores.wrapper import Reply, StoreWrapper


class MeteredStore(StoreWrapper):
    def __init__(self, inner: Store, job: Job) -> None:
        super().__init__(inner)
        self._job = job

    def _send(self, verb: str, name: str, request: Callable[[], Reply]) -> Reply:
        self._job.count(**{verb: 1})
        return request()

    def put(self, name: str, data: Bytes, *, if_absent: bool = False) -> None:
        super().put(name, data, if_absent=if_absent)
        self._job.count(uploaded=len(data))

    def get(self, name: str) -> bytes:
        data = super().get(name)
        self._job.count(downloaded=len(data))
        return data

    def get_into(self, name: str, offset: int, buffer: memoryview) -> int:
        count = super().get_into(name, offset, buffer)
        self._job.count(downloaded=count)
        return count

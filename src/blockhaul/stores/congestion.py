"""What is known of the way to a store, and the wrapper that learns it and keeps within it."""

from collections.abc import Callable

from blockhaul.runtime.buffers import KIB, MIB, Bytes
from blockhaul.runtime.job import Job
from blockhaul.stores.base import Store
from blockhaul.stores.window import Window
from blockhaul.stores.wrapper import Reply, StoreWrapper

_LEAST_BULK_UPLOAD = MIB  # a smaller one says more about the latency than about the link
_PRICE_OF_A_REQUEST = 256 * KIB  # so that many small downloads count as progress too


class Link:
    """Shared by the jobs on one repository. A lease or a listing never queues behind a pack."""

    def __init__(self) -> None:
        self.uploads = Window(4)
        self.downloads = Window(32)
        self.others = Window(64)

    def upload_rate(self, job: Job) -> float | None:
        """The bytes a second that a job can count on, if anything is known yet."""
        rates = [rate for rate in (self.uploads.rate, job.budget.limits.upload) if rate]
        return min(rates) / job.budget.jobs_running if rates else None


class CongestionStore(StoreWrapper):
    def __init__(self, inner: Store, job: Job, link: Link) -> None:
        super().__init__(inner)
        self._job = job
        self._link = link

    def _send(self, verb: str, name: str, request: Callable[[], Reply]) -> Reply:
        with self._link.others.slot(_PRICE_OF_A_REQUEST, self._job.check):
            return request()

    def put(self, name: str, data: Bytes, *, if_absent: bool = False) -> None:
        if len(data) < _LEAST_BULK_UPLOAD:
            return super().put(name, data, if_absent=if_absent)
        with self._link.uploads.slot(len(data), self._job.check):
            return self._inner.put(name, data, if_absent=if_absent)

    def get_into(self, name: str, offset: int, buffer: memoryview) -> int:
        with self._link.downloads.slot(len(buffer) + _PRICE_OF_A_REQUEST, self._job.check):
            return self._inner.get_into(name, offset, buffer)

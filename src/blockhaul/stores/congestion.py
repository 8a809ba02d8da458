"""How many requests are in flight."""

from collections.abc import Callable

from blockhaul.runtime.job import Job
from blockhaul.stores.base import Store
from blockhaul.stores.wrapper import Reply, StoreWrapper


class CongestionStore(StoreWrapper):
    def __init__(self, inner: Store, job: Job) -> None:
        super().__init__(inner)
        self._job = job

    def _send(self, verb: str, name: str, request: Callable[[], Reply]) -> Reply:
        return request()

"""Opening another tool's repository: within a job's limits, with retries, and unable to write."""

from collections.abc import Callable

from blockhaul.importers.base import Archive
from blockhaul.runtime.errors import DeniedError
from blockhaul.runtime.job import Job
from blockhaul.stores.base import Store
from blockhaul.stores.metered import MeteredStore
from blockhaul.stores.retrying import RetryingStore, RetryPolicy
from blockhaul.stores.throttled import ThrottledStore
from blockhaul.stores.wrapper import Reply, StoreWrapper


class ReadOnlyStore(StoreWrapper):
    def __init__(self, inner: Store) -> None:
        super().__init__(inner)
        self.read_only = True

    def _send(self, verb: str, name: str, request: Callable[[], Reply]) -> Reply:
        if verb not in ("get", "list"):
            raise DeniedError(f"{self.location} is another tool's, and is never written to")
        return request()


def open_archive(
    tool: str, backend: Store, password: Callable[[], str], job: Job, retry: RetryPolicy
) -> Archive:
    """Only the reader that is needed is loaded."""
    attempts = ThrottledStore(MeteredStore(backend, job), job)
    store = ReadOnlyStore(RetryingStore(attempts, job, retry, reached=False))
    if tool == "restic":
        from blockhaul.importers.restic import open_restic

        return open_restic(store, password)
    if tool == "kopia":
        from blockhaul.importers.kopia import open_kopia

        return open_kopia(store, password)
    from blockhaul.importers.cinder import open_cinder

    return open_cinder(store)

"""How large packs grow, and how many may wait, on a link of the speed that has been seen."""

import threading

from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import MIB

_FIRST_SIZE = 4 * MIB  # whose upload shows what the link can do
_LEAST_SIZE = 2 * MIB
_FIRST_SECONDS = 0.5  # of the link's time in a pack, while the link may be waiting for one
_MOST_SECONDS = 8.0  # so that little is lost when an upload breaks


class PackPace:
    """Safe to call from many threads."""

    def __init__(self, repo: Repo) -> None:
        self._link = repo.link
        self._job = repo.job
        self._budget = repo.job.budget
        self._changed = threading.Condition()
        self._queued = 0  # packs that are closed and not yet durable
        self._bytes_since_idle = 0

    @property
    def rate(self) -> float | None:
        return self._link.upload_rate(self._job)

    @property
    def pack_size(self) -> int:
        if (rate := self.rate) is None:
            return _FIRST_SIZE
        grown = max(rate * _FIRST_SECONDS, self._bytes_since_idle / (8 * self._budget.workers))
        return int(min(max(min(grown, rate * _MOST_SECONDS), _LEAST_SIZE), self._budget.pack_size))

    @property
    def fullness(self) -> float:
        """From 0, where the link is idle, to 1, where the workers wait for it."""
        return min(1.0, self._queued / self._most_queued)

    @property
    def seconds_to_fill(self) -> float:
        """For about how long the link is idle after a pause, if the workers only just keep up."""
        rate = self.rate
        return self._budget.workers * self.pack_size / rate if rate else 0.0

    @property
    def _most_queued(self) -> int:
        """More would not fill the link further, and would only be compressed less."""
        workers = self._budget.workers
        wanted = self._link.uploads.size + workers if self.rate else workers + 1
        return min(wanted, self._budget.pack_buffers - workers + 1)

    def wait_for_room(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queued < self._most_queued)

    def note_closed(self, size: int) -> None:
        with self._changed:
            self._queued += 1
            self._bytes_since_idle += size

    def note_ended(self) -> None:
        """An upload is durable, or has failed."""
        with self._changed:
            self._queued -= 1
            self._changed.notify_all()

    def note_idle(self) -> None:
        self._bytes_since_idle = 0

"""CPU time that no job has been charged for yet."""

import threading
import time
from collections.abc import Callable


class _Clock:
    def __init__(self, read: Callable[[], float]) -> None:
        self._read = read
        self._lock = threading.Lock()
        self._mark: float | None = read()

    def start(self) -> None:
        """On a thread that begins to work for a job."""

    def lap(self) -> float:
        with self._lock:
            before, self._mark = self._mark, self._read()
            return 0.0 if before is None else self._mark - before

    def skip(self) -> None:
        """Charge nobody up to the next lap. This spares a system call that holds the GIL."""
        with self._lock:
            self._mark = None


class _ThreadClock(_Clock, threading.local):
    """A program's own threads are no job's business, so each thread answers for itself."""

    def start(self) -> None:
        self.lap()


clock: _Clock = _ThreadClock(time.thread_time)


def count_whole_process() -> None:
    """For a process that runs nothing but jobs. This takes in the threads of libraries too."""
    global clock
    clock = _Clock(time.process_time)

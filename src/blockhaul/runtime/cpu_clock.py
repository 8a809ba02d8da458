"""CPU time that no job has been charged for yet."""

import threading
import time


class _ThreadClock(threading.local):
    """A program's own threads are no job's business, so each thread answers for itself."""

    def __init__(self) -> None:
        self._read = time.thread_time()

    def start(self) -> None:
        self._read = time.thread_time()

    def lap(self) -> float:
        before, self._read = self._read, time.thread_time()
        return self._read - before


class _ProcessClock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._read = time.process_time()

    def start(self) -> None:
        pass

    def lap(self) -> float:
        with self._lock:
            before, self._read = self._read, time.process_time()
            return self._read - before


clock: _ThreadClock | _ProcessClock = _ThreadClock()


def count_whole_process() -> None:
    """For a process that runs nothing but jobs. This takes in the threads of libraries too."""
    global clock
    clock = _ProcessClock()

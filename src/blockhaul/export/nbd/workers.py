"""One connection's threads, and the bound on what its requests hold.

Only the thread that receives calls these methods. Workers tell it through a queue what they have
finished, so the counts need no lock. This is not `runtime.pool`, whose future for each request
would cost more than a small read does.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue

from blockhaul.export.request_buffers import Buffers
from blockhaul.runtime.buffers import MIB
from blockhaul.wire.nbd import Request

MAX_THREADS = 16
MAX_REQUESTS = 128
MAX_BYTES = 8 * MIB


class Workers:
    """`serve` must not raise."""

    def __init__(self, serve: Callable[[Request, memoryview], None], buffers: Buffers) -> None:
        self._serve = serve
        self._buffers = buffers
        self._threads: list[threading.Thread] = []
        self._waiting: SimpleQueue[tuple[Request, memoryview] | None] = SimpleQueue()
        self._finished: SimpleQueue[int] = SimpleQueue()
        self._requests = self._bytes = 0

    def take(self, size: int) -> memoryview:
        """A buffer for `submit` or `give`. While there is no room, the client's socket fills."""
        needed = Buffers.cost(size)
        while (
            not self._finished.empty()
            or self._requests == MAX_REQUESTS
            or self._bytes + needed > MAX_BYTES
        ):
            self._bytes -= self._finished.get()
            self._requests -= 1
        self._requests += 1
        self._bytes += needed
        return self._buffers.take(size)

    def give(self, buffer: memoryview) -> None:
        cost = Buffers.cost(len(buffer))
        self._buffers.give(buffer)
        self._finished.put(cost)

    def submit(self, request: Request, buffer: memoryview) -> None:
        if len(self._threads) < min(self._requests, MAX_THREADS):
            thread = threading.Thread(target=self._work, name="blockhaul-nbd", daemon=True)
            thread.start()
            self._threads.append(thread)
        self._waiting.put((request, buffer))

    def close(self) -> None:
        """Return once all that was submitted has been served."""
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while task := self._waiting.get():
            self._serve(*task)
            self.give(task[1])
            del task  # or an idle worker would keep a buffer that the pool has let go

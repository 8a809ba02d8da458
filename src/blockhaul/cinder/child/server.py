"""One order from its arrival to its last event. Those that move data wait for a seat, in turn."""

import contextlib
import gc
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from blockhaul.api import BlockhaulError, Cancellation, CancelledError, Observer, Progress
from blockhaul.cinder.budget import shared_budget
from blockhaul.cinder.child.repositories import Repositories
from blockhaul.cinder.child.sweeper import Sweeper
from blockhaul.cinder.child.work import Work
from blockhaul.cinder.messages import (
    Advanced,
    BackUp,
    Check,
    Done,
    Event,
    Failed,
    Order,
    Restore,
    Settings,
    line,
)
from blockhaul.runtime.pool import Threads

LOG = logging.getLogger(__name__)

_REPORT_EVERY = 0.5
_SECONDS_TO_STOP = 5
_LIGHT_ORDERS = 8
_STOPPED = "blockhaul's engine was told to stop, as at a shutdown of cinder-backup; try again"


class _Line(Observer):
    """The socket of one order."""

    cancellation: Cancellation

    def __init__(self, connection: socket.socket) -> None:
        self.cancellation = Cancellation()
        self.label = "check"
        self.ended = threading.Event()
        self._connection = connection
        self._sending = threading.Lock()
        self._next_report = 0.0

    def progress(self, progress: Progress) -> None:
        if time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _REPORT_EVERY
            self.send(Advanced(progress.done, progress.total))

    def warning(self, message: str) -> None:
        LOG.warning("%s: %s", self.label, message)

    def send(self, event: Event) -> None:
        with self._sending, contextlib.suppress(OSError):  # its reader sees that the driver is gone
            self._connection.sendall(line(event))


class Server:
    def __init__(self, settings: Settings) -> None:
        self._seats = Threads(settings.jobs, "seat")
        self._others = Threads(_LIGHT_ORDERS, "order")
        repositories, budget = Repositories(settings), shared_budget(settings)
        sweeper = Sweeper(settings.notes, repositories, budget, self._seats)
        self._work = Work(settings, repositories, budget, sweeper)
        self._lines: set[_Line] = set()
        self._is_stopping = False
        threading.Thread(target=sweeper.run, name="sweeper", daemon=True).start()

    def serve(self, descriptor: int, volume: int | None = None) -> None:
        with socket.socket(fileno=descriptor) as connection, contextlib.ExitStack() as stack:
            if volume is not None:
                stack.callback(os.close, volume)
            connection.setblocking(True)
            with connection.makefile("rb") as reader:
                text = reader.readline()
            if not text.endswith(b"\n"):
                return
            order: Order = msgspec.json.decode(text, type=Order)
            own = _Line(connection)
            own.label = own.label if isinstance(order, Check) else order.place.name
            self._lines.add(own)

            def end(ended: Future[Done | Failed]) -> None:
                stack.close()  # before the driver hears of it, and detaches the volume
                own.send(Failed("it was cancelled") if ended.cancelled() else ended.result())
                self._lines.discard(own)
                own.ended.set()

            pool = self._seats if isinstance(order, BackUp | Restore) else self._others
            running = pool.submit(self._outcome, lambda: self._work.run(order, volume, own), own)
            running.add_done_callback(end)
            with contextlib.suppress(OSError):
                connection.recv(1)
            own.cancellation.cancel()
            running.cancel()
            own.ended.wait()

    def stop(self) -> None:
        """Let the jobs give up their leases, so that no prune has to wait for them."""
        self._is_stopping = True
        lines, deadline = list(self._lines), time.monotonic() + _SECONDS_TO_STOP
        for each in lines:
            each.cancellation.cancel()
        for each in lines:
            each.ended.wait(deadline - time.monotonic())

    def _outcome(self, work: Callable[[], Done], own: _Line) -> Done | Failed:
        try:
            return work()
        except BlockhaulError as error:
            is_stopped = self._is_stopping and isinstance(error, CancelledError)
            return Failed(_STOPPED if is_stopped else str(error))
        except MemoryError:
            return Failed("out of memory; allow cinder-backup more, or lower [blockhaul] memory")
        except Exception as error:
            LOG.exception("%s failed", own.label)
            return Failed(f"{type(error).__name__}: {error}; cinder-backup's log shows where")
        finally:
            gc.collect()  # a job's buffers hang on cycles, and the next job needs their room

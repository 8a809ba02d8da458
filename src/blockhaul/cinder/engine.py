"""The driver's end of its child. It only waits on sockets, so under eventlet it stalls nothing."""

import contextlib
import logging
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

import msgspec

from blockhaul.cinder.messages import Advanced, Done, Event, Failed, Order, Settings, line
from blockhaul.runtime.errors import BlockhaulError, CancelledError

LOG = logging.getLogger(__name__)

Watch = Callable[[Advanced | None], bool]
"""Hears of the latest progress about once a second. It returns False to cancel the order."""

_WATCH_EVERY = 1.0
_SECONDS_TO_CANCEL = 180  # outlasts a request to Ceph or the store
_SECONDS_TO_EXIT = 10
_LEVELS = {"INFO": logging.INFO, "WARNING": logging.WARNING, "ERROR": logging.ERROR}


class _Child:
    def __init__(self, settings: Settings) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "blockhaul.cinder.child"],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=theirs.fileno(),
                start_new_session=True,  # it stops when we do, and no sooner
            )
        LOG.info("blockhaul's engine is process %d", self.process.pid)
        with contextlib.suppress(ConnectionError):  # its log will say why
            self._control.sendall(line(settings))
        threading.Thread(target=self._relay_log, name="blockhaul-log", daemon=True).start()

    def connect(self, volume: int | None) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):  # then `ours` ends at once
            descriptors = [theirs.fileno(), *([] if volume is None else [volume])]
            while True:
                try:
                    socket.send_fds(self._control, [b"."], descriptors)
                    break
                except BlockingIOError:  # eventlet does not wait for this call
                    time.sleep(0.05)
        return ours

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)
        self.cause_of_death()

    def cause_of_death(self) -> str:
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        while (status := self.process.poll()) is None and time.monotonic() < deadline:
            time.sleep(0.05)
        who = f"blockhaul's engine (process {self.process.pid})"
        if status == -signal.SIGKILL:
            return (
                f"{who} was killed by SIGKILL; try again, and if the kernel's log says that memory "
                "ran out, lower [blockhaul] memory"
            )
        if status and status < 0:
            return f"{who} was killed by {signal.Signals(-status).name}; try again"
        how = "dropped the job" if status is None else f"ended with status {status}"
        return f"{who} {how}; see cinder-backup's log, and try again"

    def _relay_log(self) -> None:
        with contextlib.suppress(OSError), self._control, self._control.makefile("rb") as lines:
            for raw in lines:
                text = raw.decode(errors="replace").rstrip()
                level, _, message = text.partition(" ")
                LOG.log(
                    _LEVELS.get(level, logging.WARNING), "%s", message if level in _LEVELS else text
                )
        self.cause_of_death()  # reaps it


class Engine:
    """A child is started for the first order, and another for the first after its death."""

    def __init__(self, settings: Callable[[], Settings]) -> None:
        self._settings = settings
        self._child: _Child | None = None
        self._lock = threading.Lock()

    def run(self, order: Order, volume: int | None = None, watch: Watch = lambda _: True) -> Done:
        """Whatever the outcome, the child has let go of the volume by then."""
        with self._lock:
            if self._child is None or self._child.process.poll() is not None:
                self._child = _Child(self._settings())
            child = self._child
            connection = child.connect(volume)
        with connection:
            outcome, was_cancelled = _follow(child, connection, order, watch)
        if isinstance(outcome, Done):
            return outcome
        raise (CancelledError if was_cancelled else BlockhaulError)(outcome.reason)

    def close(self) -> None:
        """The child also ends by itself once this process is gone."""
        with self._lock:
            if self._child:
                self._child.stop()


def _follow(
    child: _Child, connection: socket.socket, order: Order, watch: Watch
) -> tuple[Done | Failed, bool]:
    with contextlib.suppress(ConnectionError):
        connection.sendall(line(order))
    connection.settimeout(_WATCH_EVERY)
    received, progress, deadline = bytearray(), None, None
    next_watch = time.monotonic() + _WATCH_EVERY
    while True:
        try:
            if not (data := connection.recv(1 << 16)):
                break
            received += data
        except TimeoutError:
            pass
        except ConnectionError:
            break
        *whole, received = received.split(b"\n")
        for text in whole:
            try:
                event: Event = msgspec.json.decode(text, type=Event)
            except (ValueError, RecursionError) as error:  # as after an upgrade under a service
                event = Failed(
                    f"blockhaul's engine is not understood ({error}); restart the service"
                )
            if not isinstance(event, Advanced):
                return event, deadline is not None
            progress = event
        if deadline is None and time.monotonic() >= next_watch:
            if not watch(progress):
                deadline = time.monotonic() + _SECONDS_TO_CANCEL
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)
            next_watch = time.monotonic() + _WATCH_EVERY
        elif deadline is not None and time.monotonic() > deadline:
            LOG.error("blockhaul's engine does not stop a cancelled job, so it is killed")
            child.process.kill()
    return Failed(child.cause_of_death()), deadline is not None

"""Running a gateway. With several processes, this one only starts them, and again if one dies."""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from blockhaul.gateway.settings import GatewaySettings
from blockhaul.gateway.setup import Setup
from blockhaul.gateway.worker import SIGNALS, work
from blockhaul.runtime.errors import BlockhaulError, UsageError

_READY = b"\0"
_AWAITED = {*SIGNALS, signal.SIGCHLD}
_SECONDS_BEFORE_A_RESTART = 0.5
_log = logging.getLogger(__name__)


class Endpoints(NamedTuple):
    s3: str
    metrics: str | None


def serve(settings: GatewaySettings, on_ready: Callable[[Endpoints], None]) -> None:
    if threading.current_thread() is not threading.main_thread():
        raise UsageError("a gateway takes signals, so run it in the main thread")
    with contextlib.ExitStack() as stack:
        setup = Setup(settings, stack)
        endpoints = Endpoints(setup.endpoint, setup.metrics_endpoint)
        for number in SIGNALS:
            stack.callback(signal.signal, number, signal.getsignal(number))
        if settings.processes == 1:
            work(setup, 0, lambda: on_ready(endpoints), None)
        else:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            with contextlib.closing(_Children(setup)) as children:
                for process in range(settings.processes):
                    children.start(process)
                on_ready(endpoints)
                children.supervise()


class _Children:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._numbers: dict[int, int] = {}  # by process id
        self._lifeline, self._our_end = os.pipe()

    def start(self, process: int) -> None:
        """Returns once it serves."""
        from_child, to_parent = os.pipe()
        if (pid := os.fork()) == 0:
            self._be(process, to_parent)
        os.close(to_parent)
        self._numbers[pid] = process
        with open(from_child, "rb", buffering=0) as pipe:
            answer = pipe.read(4096)
        if answer != _READY:
            raise BlockhaulError(answer.decode() or "a process of the gateway died as it started")

    def supervise(self) -> None:
        while (number := signal.sigwait(_AWAITED)) not in (signal.SIGTERM, signal.SIGINT):
            for pid in list(self._numbers):
                if number == signal.SIGHUP:
                    os.kill(pid, number)
                elif (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    self._restart(self._numbers.pop(pid), os.waitstatus_to_exitcode(ended[1]))

    def close(self) -> None:
        """The children drain when the pipe closes, and so also if this process is killed."""
        os.close(self._our_end)
        os.close(self._lifeline)
        self._setup.listener.close()
        for pid in self._numbers:
            os.waitpid(pid, 0)

    def _restart(self, process: int, status: int) -> None:
        _log.warning("process %d ended with status %d, and is started again", process, status)
        time.sleep(_SECONDS_BEFORE_A_RESTART)
        for watched in self._setup.watched:  # else revoked keys would work again
            try:
                watched.refresh(force=True)
            except UsageError as error:
                raise BlockhaulError(f"cannot start process {process} again: {error}") from None
        self.start(process)

    def _be(self, process: int, to_parent: int) -> None:
        status = 1
        try:
            os.close(self._our_end)
            work(self._setup, process, lambda: _tell(to_parent, _READY), self._lifeline)
            status = 0
        except Exception as error:
            if not _tell(to_parent, str(error).encode(errors="replace")):  # it had been serving
                _log.warning("process %d failed: %r", process, error)
        finally:
            os._exit(status)


def _tell(pipe: int, message: bytes) -> bool:
    with contextlib.suppress(OSError):
        os.write(pipe, message)
        return True
    return False

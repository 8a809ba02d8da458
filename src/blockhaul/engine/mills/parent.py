"""Starting mills, and a worker's line to one. A mill that ends fails the job."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from blockhaul.engine.mills.messages import Order, receive, send
from blockhaul.runtime.errors import BlockhaulError
from blockhaul.runtime.shared_memory import SharedRegion

_Reply = TypeVar("_Reply")
_KEPT_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME")  # and no secret
_NEXT_STEP = "nothing is lost. Check the machine's memory, or use threads alone with --processes 1"


class Line:
    def __init__(self, channel: socket.socket, process: subprocess.Popen[bytes]) -> None:
        self._channel = channel
        self._process = process

    def send(self, request: Order, *fds: int) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` says why
            send(self._channel, request, *fds)

    def receive(self, kind: type[_Reply]) -> _Reply:
        try:
            return msgspec.msgpack.decode(receive(self._channel)[0], type=kind)
        except ConnectionError:
            status = self._process.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        except (ValueError, RecursionError) as error:
            how = f"sent a reply that cannot be read ({error})"
        raise BlockhaulError(f"worker process {self._process.pid} {how}; {_NEXT_STEP}")


class Mills:
    """A line for each worker, spread evenly over the processes."""

    def __init__(self, memory: SharedRegion, processes: int, workers: int) -> None:
        self.memory = memory
        self._idle: list[Line] = []
        with contextlib.ExitStack() as stack:
            for number in range(min(processes, workers)):
                self._start(len(range(number, workers, processes)), stack)
            self.close = stack.pop_all().close

    @contextlib.contextmanager
    def line(self) -> Iterator[Line]:
        line = self._idle.pop()
        try:
            yield line
        finally:
            self._idle.append(line)

    def _start(self, lines: int, stack: contextlib.ExitStack) -> None:
        variables = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
        with contextlib.ExitStack() as far_ends:
            pairs = [socket.socketpair() for _ in range(lines)]
            channels = [stack.enter_context(near) for near, _ in pairs]
            fds = [self.memory.fd, *(far_ends.enter_context(far).fileno() for _, far in pairs)]
            command = [sys.executable, "-P", "-m", "blockhaul.engine.mills.child", *map(str, fds)]
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    env=variables,
                    pass_fds=fds,
                    process_group=0,  # out of reach of Ctrl-C
                )
            except OSError as error:
                raise BlockhaulError(
                    f"cannot start a worker process with {sys.executable!r}: {error.strerror}; "
                    + _NEXT_STEP
                ) from None
        stack.callback(process.wait)
        stack.callback(process.kill)
        self._idle += (Line(channel, process) for channel in channels)

"""A client for QEMU's machine protocol.

A QMP socket serves one client at a time. So a session is short, and it is also a lock: no other
run sees the steps of one session half done.
"""

import contextlib
import json
import os
import socket
import struct
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from blockhaul.runtime.backoff import pauses
from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.text import path_text
from blockhaul.volumes.qemu.replies import checked_result

GREETING_TIMEOUT = 30.0
COMMAND_TIMEOUT = 120.0  # some commands wait for the guest's I/O
_LONGEST_REPLY = 64 << 20
_POLL = 0.05
_CREDENTIALS = struct.Struct("iII")

Json = dict[str, Any]


class RefusedError(VolumeError):
    """QEMU answered a command with an error."""

    def __init__(self, command: str, kind: str, reason: str) -> None:
        super().__init__(f"QEMU refused {command}: {reason}; see QEMU's log")
        self.is_unknown_command = kind == "CommandNotFound"
        self.reason = reason


class GoneError(VolumeError):
    """Nothing listens on the socket, or QEMU closed it."""


class Qmp:
    def __init__(self, connection: socket.socket, label: str) -> None:
        self._socket = connection
        self._label = label
        self._received = bytearray()
        self._count = 0
        self.version = (0, 0)
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        self.pid: int = _CREDENTIALS.unpack(peer)[0]

    def greet(self, deadline: float, sleep: Callable[[float], None]) -> None:
        while (message := self._next(_POLL)) is None or "event" in message:
            if time.monotonic() > deadline:
                raise _no_greeting(self._label)
            sleep(0)
        try:
            version = message["QMP"]["version"]["qemu"]
            self.version = (int(version["major"]), int(version["minor"]))
        except (KeyError, OverflowError, TypeError, ValueError):
            raise self._not_qmp() from None
        self.call("qmp_capabilities")

    def call(
        self, command: str, arguments: Mapping[str, Any] | None = None, fds: Sequence[int] = ()
    ) -> Any:
        self._count += 1
        request = {"execute": command, "arguments": arguments or {}, "id": self._count}
        line = json.dumps(request).encode() + b"\n"
        deadline = time.monotonic() + COMMAND_TIMEOUT
        try:
            self._socket.settimeout(COMMAND_TIMEOUT)
            sent = socket.send_fds(self._socket, [line], fds) if fds else 0
            if sent < len(line):
                self._socket.sendall(line[sent:], socket.MSG_NOSIGNAL)
        except OSError as error:
            raise self._gone() from error
        # Events pass by, and so does the late reply to a command that was interrupted.
        while (reply := self._next(1.0)) is None or reply.get("id") != self._count:
            if time.monotonic() > deadline:
                raise VolumeError(
                    f"QEMU did not answer {command} on {self._label} within "
                    f"{COMMAND_TIMEOUT:.0f} s; check the VM's storage"
                )
        match reply:
            case {"error": {"class": str(kind), "desc": str(reason)}}:
                raise RefusedError(command, kind, reason)
            case {"return": result} if "error" not in reply:
                return checked_result(command, result)
        raise self._not_qmp()

    def transaction(self, actions: Sequence[tuple[str, Json]]) -> None:
        self.call("transaction", {"actions": [{"type": k, "data": data} for k, data in actions]})

    def until(self, what: str, is_done: Callable[[], bool]) -> None:
        deadline, pause = time.monotonic() + COMMAND_TIMEOUT, pauses(0.001, _POLL)
        while not is_done():
            if time.monotonic() > deadline:
                raise VolumeError(f"QEMU did not {what} in time; check the VM's storage")
            time.sleep(next(pause))

    def _next(self, timeout: float) -> Json | None:
        self._socket.settimeout(timeout)
        while b"\n" not in self._received:
            try:
                more = self._socket.recv(1 << 16)
            except TimeoutError:
                return None
            except OSError as error:
                raise self._gone() from error
            if not more:
                raise self._gone()
            self._received += more
            if len(self._received) > _LONGEST_REPLY:
                raise self._not_qmp()
        line, _, self._received = self._received.partition(b"\n")
        try:
            message = json.loads(line.decode(errors="replace"))
        except (ValueError, RecursionError):
            raise self._not_qmp() from None
        if not isinstance(message, dict):
            raise self._not_qmp()
        return message

    def _gone(self) -> GoneError:
        return GoneError(f"QEMU closed {self._label}; check that the VM still runs")

    def _not_qmp(self) -> VolumeError:
        return VolumeError(
            f"{self._label} does not speak QMP; give a socket from QEMU's -qmp option, "
            "not from -monitor or -qmp-pretty"
        )


@contextlib.contextmanager
def session(path: str, sleep: Callable[[float], None] = time.sleep) -> Iterator[Qmp]:
    """Waits for its turn. `sleep` may raise to end that wait."""
    label, deadline = path_text(path), time.monotonic() + GREETING_TIMEOUT
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        while not _connect(connection, path):
            if time.monotonic() > deadline:
                raise _no_greeting(label)
            sleep(_POLL)
        qmp = Qmp(connection, label)
        qmp.greet(deadline, sleep)
        yield qmp


def _connect(connection: socket.socket, path: str) -> bool:
    try:
        handle = os.open(path, os.O_PATH)  # an address holds only 107 bytes of a path
        try:
            connection.connect(f"/proc/self/fd/{handle}")
        finally:
            os.close(handle)
    except BlockingIOError:  # the queue of waiting clients is full
        return False
    except OSError as error:
        problem = f"cannot connect to {path_text(path)}: {error.strerror}"
        if isinstance(error, PermissionError):
            raise VolumeError(f"{problem}; run as a user who may write to that socket") from error
        raise GoneError(f"{problem}; check the path, and that the VM runs") from error
    return True


def _no_greeting(label: str) -> VolumeError:
    return VolumeError(
        f"no QMP greeting came from {label} within {GREETING_TIMEOUT:.0f} s. A socket serves one "
        "client at a time; give QEMU another -qmp socket for backups"
    )

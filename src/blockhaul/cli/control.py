"""The socket through which `blockhaul limit` changes a running command's limits.

It is abstract, so it leaves no file, and anyone may connect. So each end asks the kernel who the
other is: only the command's own user and root are served.
"""

import contextlib
import dataclasses
import os
import re
import socket
import struct
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from blockhaul.api import BlockhaulError, Budget, UsageError
from blockhaul.cli.output import say
from blockhaul.runtime.units import counted

_NAME = "blockhaul-limits-"
_LONGEST_MESSAGE = 4096
_PATIENCE = 5.0

Changes = Mapping[str, float | None]


class Running(msgspec.Struct):
    pid: int
    command: str
    limits: dict[str, float | None]
    error: str | None = None


class _Peer(NamedTuple):
    pid: int
    user: int
    group: int


@contextlib.contextmanager
def listening(command: str, budget: Budget) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            # Containers that share a network have the same process ids.
            listener.bind(f"\0{_NAME}{os.getpid()}-{os.urandom(8).hex()}")
            listener.listen()
        except OSError as error:
            say(f"warning: `blockhaul limit` cannot reach this job: {error.strerror}")
        else:
            stack.callback(listener.shutdown, socket.SHUT_RDWR)
            threading.Thread(target=_serve, args=(listener, command, budget), daemon=True).start()
        yield


def ask_all(pid: int | None, changes: Changes) -> list[Running]:
    """Those of this user's commands that have the process id, or all of them, once changed."""
    sockets = os.fsdecode(Path("/proc/net/unix").read_bytes())
    names = set(
        re.findall(rf"(?m) @({_NAME}{'[0-9]+' if pid is None else pid}-[0-9a-f]+)$", sockets)
    )
    found = filter(None, (_ask(name, pid, changes) for name in names))
    return sorted(found, key=lambda each: each.pid)


def _ask(name: str, pid: int | None, changes: Changes) -> Running | None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(_PATIENCE)
        try:
            connection.connect(f"\0{name}")
        except OSError:  # it has ended since
            return None
        peer = _peer(connection)
        if not peer.pid or pid not in (None, peer.pid) or os.geteuid() not in (0, peer.user):
            return None
        try:
            connection.send(msgspec.json.encode(changes))
            running = msgspec.json.decode(connection.recv(_LONGEST_MESSAGE), type=Running)
        except TimeoutError:
            return Running(peer.pid, "?", {}, "it does not answer; check that it is not stopped")
        except (OSError, ValueError, RecursionError):
            return None
        return msgspec.structs.replace(running, pid=peer.pid)


def _serve(listener: socket.socket, command: str, budget: Budget) -> None:
    while True:
        try:
            connection, _ = listener.accept()
        except OSError:
            return
        with connection, contextlib.suppress(OSError, ValueError):
            if _peer(connection).user in (0, os.geteuid()):
                connection.settimeout(_PATIENCE)
                request = connection.recv(_LONGEST_MESSAGE)
                error = _apply(msgspec.json.decode(request, type=dict[str, float | None]), budget)
                reply = Running(os.getpid(), command, limits_of(budget), error)
                connection.send(msgspec.json.encode(reply))


def limits_of(budget: Budget) -> dict[str, float | None]:
    return dataclasses.asdict(budget.limits) | {"cpus": budget.limits.cpus or budget.cpus}


def _apply(changes: Changes, budget: Budget) -> str | None:
    """All of them or none. Returns why not."""
    try:
        if unknown := changes.keys() - limits_of(budget).keys():
            raise UsageError(f"it has no limit called {min(unknown)!r:.40}; upgrade it")
        trial = dataclasses.replace(budget.limits)
        for name, value in changes.items():
            setattr(trial, name, value)
        if (changes.get("cpus") or 0) > budget.cores:
            raise UsageError(
                f"it began with workers for {counted(budget.cores, 'core')}, and cannot use more; "
                "give fewer, or run it again"
            )
    except BlockhaulError as error:
        return str(error)
    for name, value in changes.items():
        setattr(budget.limits, name, value)
    return None


def _peer(connection: socket.socket) -> _Peer:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return _Peer(*struct.unpack("iII", credentials))

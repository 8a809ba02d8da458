"""QEMU's one NBD server, which runs share. One that we start listens in a private directory."""

import contextlib
import os
import re
import socket
import tempfile
from pathlib import Path

from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.file import explained
from blockhaul.volumes.qemu.qmp import Qmp, RefusedError

# QMP cannot tell where the server listens, so an object in QEMU holds the path for other runs.
_NOTE = "blockhaul-nbd"
_SOCKET = re.compile(r".*/blockhaul-\w+/nbd", re.DOTALL)
_OPTION = re.compile(rb"\0--?nbd-server[\0=](?:[^\0]*,)?addr\.path=((?:[^\0,]|,,)+)")


def start_server(qmp: Qmp) -> str:
    """The path of its socket."""
    if path := _noted_path(qmp):
        return path
    with explained("create a directory for QEMU's NBD socket"):
        path = os.path.join(tempfile.mkdtemp(prefix="blockhaul-", dir=_short_directory()), "nbd")
    qmp.call("object-add", {"qom-type": "secret", "id": _NOTE, "data": path})
    try:
        _listen(qmp, path)
    except RefusedError as error:
        _forget(qmp, path)
        if "already running" not in error.reason:
            raise
        return _users_server(qmp)
    return path


def stop_server_if_idle(qmp: Qmp) -> None:
    if not (path := _noted_path(qmp)):
        return
    if any(export["type"] == "nbd" for export in qmp.call("query-block-exports")):
        return
    with contextlib.suppress(RefusedError):  # a run died before it started the server
        qmp.call("nbd-server-stop")
    _forget(qmp, path)


def remove_socket(path: str) -> None:
    if _SOCKET.fullmatch(path) and not os.path.islink(os.path.dirname(path)):
        with contextlib.suppress(OSError):
            if Path(path).is_socket():
                os.unlink(path)
            os.rmdir(os.path.dirname(path))


def _listen(qmp: Qmp, path: str) -> None:
    """QEMU gets an open socket, so it needs no right to our directory, or even a view of it."""
    with socket.socket(socket.AF_UNIX) as listener, explained("create QEMU's NBD socket"):
        listener.bind(path)
        listener.listen(socket.SOMAXCONN)
        try:
            qmp.call("getfd", {"fdname": _NOTE}, [listener.fileno()])
            address = {"type": "fd", "data": {"str": _NOTE}}
        except RefusedError as error:
            if not error.is_unknown_command:  # as it is to qemu-storage-daemon
                raise
            os.unlink(path)
            address = {"type": "unix", "data": {"path": path}}
    try:
        qmp.call("nbd-server-start", {"addr": address})
    except RefusedError:
        with contextlib.suppress(RefusedError):
            qmp.call("closefd", {"fdname": _NOTE})
        raise


def _users_server(qmp: Qmp) -> str:
    if path := os.environ.get("BLOCKHAUL_QEMU_NBD"):
        return path
    with contextlib.suppress(OSError):
        if option := _OPTION.search(Path(f"/proc/{qmp.pid}/cmdline").read_bytes()):
            return os.path.join(f"/proc/{qmp.pid}/cwd", os.fsdecode(option[1].replace(b",,", b",")))
    raise VolumeError(
        "QEMU has room for one NBD server, and another program has started it; wait until that "
        "has ended, or set BLOCKHAUL_QEMU_NBD to the path of the server's socket"
    )


def _noted_path(qmp: Qmp) -> str | None:
    try:
        return str(qmp.call("qom-get", {"path": f"/objects/{_NOTE}", "property": "data"}))
    except RefusedError:
        return None


def _forget(qmp: Qmp, path: str) -> None:
    remove_socket(path)
    qmp.call("object-del", {"id": _NOTE})


def _short_directory() -> str:
    directory = tempfile.gettempdir()
    return directory if directory.isascii() and len(directory) < 80 else "/tmp"

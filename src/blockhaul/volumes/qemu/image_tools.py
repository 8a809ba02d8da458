"""Running qemu-img, qemu-io and qemu-nbd.

They are never killed outright: an image that was not closed loses every bitmap in it, also those
of other programs.
"""

import contextlib
import os
import re
import select
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO

from blockhaul.runtime.environment import for_tool
from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.shared_memory import memory_file
from blockhaul.volumes.file import explained

_PATIENCE = 600  # seconds; closing an image syncs it

# The listening socket comes as stdout, and goes to qemu-nbd by socket activation. A line on stdin
# asks qemu-nbd to stop. It forgets a signal that comes while it starts, so once stdin is closed,
# as it is however we end, the shell keeps asking.
_SERVER = """
exec 3>&1 4<&0 1>&2 </dev/null
sh -c 'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@"' sh "$@" 4<&- &
server=$!
exec 3>&-
{
    while read -r _ <&4; do kill $server; done
    while kill $server 2>/dev/null; do sleep 0.1; done
} &
watcher=$!
wait $server
status=$?
kill $watcher 2>/dev/null
wait
exit $status
"""


class ToolError(VolumeError):
    def __init__(self, action: str, words: str) -> None:
        self.words = words
        super().__init__(f"cannot {action}: {words}; check the image with `qemu-img check`")


def require_tools() -> None:
    for program in ("qemu-img", "qemu-nbd", "qemu-io"):
        if shutil.which(program) is None:
            raise VolumeError(
                f"image files need {program}; install the package qemu-utils (Debian, Ubuntu) "
                "or qemu-img (Fedora, RHEL)"
            )


def path_of(fd: int) -> str:
    """By which our children open one of our files, whether or not it has a name."""
    return f"/proc/{os.readlink('/proc/self')}/fd/{fd}"


def run(action: str, *arguments: str) -> bytes:
    with (
        _unnamed_file() as output,
        contextlib.closing(_Child(action, arguments, subprocess.DEVNULL, output.fileno())) as child,
    ):
        child.finish()
        output.seek(0)
        return output.read()


@contextlib.contextmanager
def qemu_nbd(action: str, arguments: Sequence[str]) -> Iterator[str]:
    """Yields its socket, which has no name, so that nobody else can connect or find it left."""
    with contextlib.ExitStack() as stack:
        with (
            explained(action),
            socket.socket(socket.AF_UNIX) as listener,
            tempfile.TemporaryDirectory() as folder,
        ):
            stack.callback(os.close, near := os.open(folder, os.O_PATH))
            listener.bind(name := f"{path_of(near)}/socket")  # TMPDIR may be too long a path
            stack.callback(os.close, handle := os.open(name, os.O_PATH))
            listener.listen()
            command = ["/bin/sh", "-c", _SERVER, "blockhaul", "qemu-nbd", *arguments]
            server = _Child(action, command, subprocess.PIPE, listener.fileno())
            stack.callback(server.close)
        try:
            yield path_of(handle)
        except VolumeError as error:
            if isinstance(error.__cause__, ConnectionError):
                server.finish()  # if it failed to start, it knows why
            raise
        server.finish()


def _unnamed_file() -> IO[bytes]:
    return open(memory_file(), "w+b")


class _Child:
    def __init__(self, action: str, arguments: Sequence[str], stdin: int, stdout: int) -> None:
        self._action = action
        self._log = _unnamed_file()
        self._is_stuck = False
        # Popen waits by sleeping, which would double the cost of a short command.
        self._life, held = os.pipe()
        try:
            self._process = subprocess.Popen(
                arguments,
                stdin=stdin,
                stdout=stdout,
                stderr=self._log,
                pass_fds=[held],
                env=for_tool(LC_ALL="C"),
                start_new_session=True,  # Ctrl-C is for us
            )
        except OSError as error:
            self._release()
            raise VolumeError(f"cannot run {arguments[0]}: {error.strerror}; check it") from error
        finally:
            os.close(held)

    def finish(self) -> None:
        if not self._has_ended():
            raise ToolError(self._action, f"process {self._process.pid} is stuck")
        if self._process.returncode:
            self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2000))
            text = re.sub(r"(?m)^qemu-\w+: ", "", self._log.read().decode(errors="replace"))
            raise ToolError(self._action, " ".join(text.split()).rstrip(".") or "QEMU was killed")

    def close(self) -> None:
        try:
            self._has_ended()
        finally:
            self._release()

    def _release(self) -> None:
        os.close(self._life)
        self._log.close()

    def _has_ended(self) -> bool:
        poll = select.poll()
        poll.register(self._life, select.POLLIN)
        if (stdin := self._process.stdin) and not stdin.closed:
            with stdin, contextlib.suppress(BrokenPipeError):
                os.write(stdin.fileno(), b"\n")
                poll.poll(500)
        self._is_stuck = self._is_stuck or not poll.poll(_PATIENCE * 1000)
        if not self._is_stuck:
            try:
                self._process.wait(_PATIENCE)
            except subprocess.TimeoutExpired:
                self._is_stuck = True
        return not self._is_stuck

"""Directories, streams and the output of commands as sources."""

import contextlib
import math
import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from typing import BinaryIO, cast

from blockhaul.runtime.environment import for_users_command
from blockhaul.runtime.errors import UsageError, VolumeError
from blockhaul.runtime.text import host_name, path_text, system_text
from blockhaul.trees.excludes import Excludes, WalkRules, mistaken
from blockhaul.trees.local import LocalTree
from blockhaul.trees.stream import StreamTree
from blockhaul.volumes.claims import claim_on_host
from blockhaul.volumes.file import explained, file_identity
from blockhaul.volumes.source import Capture, CapturedTree, Request, Source

_STREAM = "stream"
# An interrupt may come before there is a process id to kill, so the command waits for our word.
_ON_OUR_WORD = 'read -r _ && exec "$@" </dev/null'
# A snapshot of a disk in use may hold a file's new times with its old data, for this many seconds.
_WRITE_BACK = 300


class DirectorySource(Source):
    """`exclude` is in gitignore syntax. With `one_file_system`, mount points are left empty.

    For a mounted snapshot of a disk, give the time at which that was taken as `snapshot_time`.
    """

    is_file = True

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        exclude: Sequence[str] = (),
        one_file_system: bool = False,
        snapshot_time: datetime | None = None,
    ) -> None:
        self._settled_before = (
            (snapshot_time.timestamp() - _WRITE_BACK) * 10**9 if snapshot_time else math.inf
        )
        self._path = os.path.abspath(path)
        self._label = path_text(self._path)
        self.identity = file_identity(path)
        self._exclude = (exclude,) if isinstance(exclude, str) else tuple(exclude)
        self._one_file_system = one_file_system
        if self._exclude:
            Excludes(self._exclude)  # refuses a wrong one
        os.close(self._open())

    def claim(self, request: Request) -> AbstractContextManager[object]:
        return claim_on_host(request.owner, self._label, f"{self.identity} {request.name}")

    @contextlib.contextmanager
    def capture(self, request: Request) -> Iterator[Capture]:
        for pattern in self._exclude:
            if meant := mistaken(pattern, self._path):
                request.warn(
                    f"the exclude {pattern!r} fits nothing in {self._label}, since patterns count "
                    f"from that directory; write {meant!r}"
                )
        skipped = set()
        with contextlib.suppress(OSError):
            status = os.stat(request.repository)
            skipped.add((status.st_dev, status.st_ino))
        rules = WalkRules(
            self._exclude, self._one_file_system, frozenset(skipped), self._settled_before
        )
        root = self._open()
        try:
            name = os.path.basename(self._label) or "root"
            yield Capture([], trees=[CapturedTree(name, LocalTree(root, rules))])
        finally:
            os.close(root)

    def _open(self) -> int:
        with explained(f"open the directory {self._label}"):
            # The dot asks for the right to enter it too.
            return os.open(f"{self._path}/.", os.O_RDONLY | os.O_DIRECTORY)


class StreamSource(Source):
    """Its end is taken for the end of the data, even if its writer failed."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.identity = f"{host_name()}:-"

    def capture(self, request: Request) -> contextlib.nullcontext[Capture]:
        tree = StreamTree(self._stream)
        return contextlib.nullcontext(Capture([], trees=[CapturedTree(_STREAM, tree)]))


class CommandSource(Source):
    """What a shell command prints. If it fails, no snapshot is made.

    A command may hold a secret, so neither its snapshot nor any message repeats it.
    """

    def __init__(self, command: str) -> None:
        if not command.strip() or "\0" in command:
            raise UsageError("the command is empty; give a shell command that prints the data")
        self._command = system_text(command)
        self.identity = f"{host_name()}:command"

    @contextlib.contextmanager
    def capture(self, request: Request) -> Iterator[Capture]:
        import shutil  # these are slow to import
        import subprocess

        def require_success() -> None:
            if status := process.wait():
                how = f"status {status}" if status > 0 else f"signal {-status}"
                raise VolumeError(
                    f"the command ended with {how}, so no snapshot was made; see its messages"
                )

        # Without pipefail, `dump | gzip` would succeed when the dump fails.
        if (shell := shutil.which("bash")) is None:
            request.warn("bash is not installed, so a failure within a pipeline goes unseen")
        words = [shell, "-o", "pipefail"] if shell else ["/bin/sh"]
        with subprocess.Popen(
            [*words, "-c", _ON_OUR_WORD, "blockhaul", *words, "-c", self._command],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=for_users_command(),
            start_new_session=True,
        ) as process:
            try:
                with contextlib.suppress(BrokenPipeError):  # its status will say why
                    cast(BinaryIO, process.stdin).write(b"\n")
                tree = StreamTree(cast(BinaryIO, process.stdout), require_success)
                yield Capture([], trees=[CapturedTree(_STREAM, tree)])
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait()  # after an interrupt, Popen itself would not

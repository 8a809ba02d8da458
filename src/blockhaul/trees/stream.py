"""A stream as a tree: one file without a name, which can be read once."""

import contextlib
import fcntl
import os
import select
import stat
from collections.abc import Callable, Iterator
from typing import BinaryIO

from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.job import Job
from blockhaul.trees.base import Content, Item, OnProblem, Reading, Tree


class StreamTree(Tree, Content):
    """`at_end` raises if the stream, now ended, is not whole."""

    is_stream = True

    def __init__(self, stream: BinaryIO, at_end: Callable[[], None] = lambda: None) -> None:
        self._stream = stream
        self._at_end = at_end
        self._has_ended = False
        self._check: Callable[[], None] = lambda: None
        self._poll = None
        with contextlib.suppress(OSError, AttributeError):
            if stat.S_ISFIFO(os.fstat(fd := stream.fileno()).st_mode):
                if not hasattr(stream, "peek"):  # a buffer would hide bytes from the poll
                    self._poll = select.poll()
                    self._poll.register(fd, select.POLLIN)
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, MIB)

    def walk(self, job: Job, on_problem: OnProblem) -> Iterator[Item]:
        self._check = job.check
        yield Item(b"", stat.S_IFREG | 0o600, xattrs={}, is_sparse=True)

    def open(self, item: Item, old_stamp: bytes = b"") -> contextlib.nullcontext[Content]:
        return contextlib.nullcontext(self)

    def read_into(self, buffer: memoryview) -> int:
        while not self._has_ended:
            self._check()
            if self._poll and not self._poll.poll(200):
                continue
            try:
                count: int | None = self._stream.readinto(buffer)  # type: ignore[attr-defined]
            except OSError as error:
                raise VolumeError(
                    f"cannot read the stream: {error.strerror or error}; no snapshot was made"
                ) from error
            if count:
                return count
            if count is None:  # it does not block, and has nothing yet
                select.select([self._stream], [], [], 0.2)
            self._has_ended = count == 0
        return 0

    def finish(self) -> Reading:
        self._at_end()
        return Reading()

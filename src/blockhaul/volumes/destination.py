"""Where a restore goes: a locator, a volume that the caller has opened, or a stream."""

import contextlib
import io
import os
import select
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Job
from blockhaul.runtime.text import path_text
from blockhaul.volumes.backend import Target, TargetRules
from blockhaul.volumes.base import WritableVolume
from blockhaul.volumes.file import explained, volume_error
from blockhaul.volumes.locator import Locator, backend_of, local_path
from blockhaul.volumes.target import check_fits, check_parent, open_target

Destination = Locator | BinaryIO | WritableVolume

_WRITE = "write to the output"
_LOOK_UP_EVERY = 200  # milliseconds


def path_of(destination: Destination) -> str | None:
    """None unless it names a file, a device or a directory of this machine."""
    if isinstance(destination, str | os.PathLike) and not backend_of(destination):
        return local_path(destination)
    return None


@contextlib.contextmanager
def open_volume(
    job: Job, destination: Locator | WritableVolume, size: int, rules: TargetRules
) -> Iterator[Target]:
    if isinstance(destination, WritableVolume):
        if not rules.overwrite:
            raise UsageError("a volume that exists is restored only with overwrite=True")
        check_fits("the target", destination.size, size)
        yield Target(destination, is_new=False, keeps_tail=True)
        if not rules.dry_run:
            destination.flush()
        return
    text = os.fspath(destination)
    if (backend := backend_of(destination)) is None:
        check_parent(Path(text))
        opener: AbstractContextManager[Target] = open_target(Path(text), size, rules)
    elif backend.target is None:
        raise UsageError(
            f"a running machine ({text.partition(':')[0]}:) is no target; shut it down, and "
            "restore to its disk with --overwrite"
        )
    else:
        opener = backend.target(text, size, rules, job)
    with opener as target:
        yield target


@contextlib.contextmanager
def open_stream(path: Path) -> Iterator[BinaryIO]:
    """For a path that `is_stream`."""
    with explained(f"write to {path_text(path)}"), path.open("wb") as stream:
        yield stream


class Output:
    """A caller's stream, of any kind that has `write` and `flush`."""

    def __init__(self, job: Job, stream: BinaryIO) -> None:
        self._job = job
        self._stream = stream

    def write(self, data: Bytes) -> None:
        try:
            while data:  # an unbuffered stream may take a part
                taken: int | None = self._stream.write(data)
                if taken is not None:
                    data = memoryview(data)[taken:]
                elif isinstance(self._stream, io.RawIOBase):  # only there does None mean "not yet"
                    self._wait_for_room()
                else:
                    return
        except OSError as error:
            raise volume_error(_WRITE, error) from error

    def flush(self) -> None:
        """If the stream is a file or a disk, what was written is durable afterwards."""
        with explained(_WRITE):
            self._stream.flush()
            with contextlib.suppress(io.UnsupportedOperation, AttributeError):
                mode = os.fstat(self._stream.fileno()).st_mode
                if stat.S_ISREG(mode) or stat.S_ISBLK(mode):
                    os.fsync(self._stream.fileno())

    def _wait_for_room(self) -> None:
        self._job.check()
        with contextlib.suppress(io.UnsupportedOperation):
            poll = select.poll()
            poll.register(self._stream, select.POLLOUT)
            poll.poll(_LOOK_UP_EVERY)

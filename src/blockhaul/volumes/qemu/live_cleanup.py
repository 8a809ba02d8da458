"""Leaving a running machine as it was found, however a backup of it ends."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterator

from blockhaul.runtime.errors import BlockhaulError
from blockhaul.runtime.guard import Guard
from blockhaul.runtime.shared_memory import memory_file
from blockhaul.volumes.source import Request


@contextlib.contextmanager
def tidying(request: Request, label: str) -> Iterator[None]:
    """A failure in here must neither undo a commit nor hide an earlier error."""
    try:
        yield
    except BlockhaulError as error:
        request.warn(f"could not tidy up on {label}, which the next backup will do: {error}")


@contextlib.contextmanager
def if_killed(module: str, *arguments: str, first: str = ":") -> Iterator[int]:
    """Run a module of ours if this process dies within the context.

    That never happens before the shell command `first` has ended, whose status this yields.
    """
    with open(memory_file(), "wb", buffering=0) as flag:
        command = shlex.join([sys.executable, "-P", "-m", module, *arguments])
        guard = Guard(first, f"test -s /proc/{os.getpid()}/fd/{flag.fileno()} || exec {command}")
        try:
            yield guard.first_status()
        finally:
            flag.write(b"done")
            guard.finish()

"""The directory that a tree is restored into: its descriptors, and what it would not take."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.job import Job
from blockhaul.runtime.text import path_text
from blockhaul.trees.base import shown
from blockhaul.trees.target import Maker, sync_filesystem
from blockhaul.volumes.file import explained, volume_error


class Landing:
    """`maker` is for the thread that walks the tree."""

    def __init__(self, directory: Path, stack: contextlib.ExitStack) -> None:
        self._directory = directory
        self._stack = stack
        self._refusals: dict[str, tuple[bytes, int]] = {}
        with contextlib.suppress(FileExistsError):
            directory.mkdir(0o700)
        self.root = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        stack.callback(os.close, self.root)
        self._devices = {os.fstat(self.root).st_dev: self.root}  # a descriptor on each filesystem
        self.maker = stack.enter_context(Maker(self.root, self.refuse))

    def make_directory(self, path: bytes) -> bool:
        """Returns whether it existed. Then it may be another filesystem, to be synced too."""
        if existed := self.maker.directory(path):
            folder, name = self.maker.parent_of(path)
            device = os.stat(name, dir_fd=folder, follow_symlinks=False).st_dev
            if device not in self._devices:
                self._devices[device] = os.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                self._stack.callback(os.close, self._devices[device])
        return existed

    def refuse(self, path: bytes, what: str) -> None:
        first, count = self._refusals.get(what, (path, 0))
        self._refusals[what] = first, count + 1

    @contextlib.contextmanager
    def naming(self, path: bytes) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.error(path, error) from error

    def error(self, path: bytes, error: OSError) -> VolumeError:
        return volume_error(f"restore {path_text(self._directory)}/{shown(path)}", error)

    def finish(self, job: Job) -> None:
        for fd in self._devices.values():
            sync_filesystem(fd)
        for what, (first, count) in self._refusals.items():
            more = f" and {count - 1:,} more" * (count > 1)
            job.warn(
                f"{what}, for {shown(first)}{more}; restore as root, to a filesystem that has them"
            )


@contextlib.contextmanager
def landing_in(job: Job, directory: Path) -> Iterator[Landing]:
    """If the context ends without an exception, all that was written is durable."""
    with explained(f"restore into {path_text(directory)}"), contextlib.ExitStack() as stack:
        landing = Landing(directory, stack)
        yield landing
        landing.finish(job)

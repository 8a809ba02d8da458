"""Restoring any `Tree` into a directory: another tool's, or the files inside a disk.

Directories are made ahead of the threads that write small files. Hard links and the directories'
metadata come last, so that no mode keeps this user from making an entry.
"""

import contextlib
import stat
from collections.abc import Container, Iterator
from pathlib import Path
from typing import cast

from blockhaul.engine.files.landing import landing_in
from blockhaul.runtime.budget import FETCH_SIZE
from blockhaul.runtime.buffers import MIB, BufferPool, allocate, is_zero
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.trees.base import Item, OnProblem, Tree
from blockhaul.trees.target import Described, Maker, OpenFile
from blockhaul.volumes.throttled import pace_operations

_MOST_FILES = 256


class DirectoryWriter:
    """The tree's items must have their xattrs. Directories in `above` that exist are left alone."""

    def __init__(self, job: Job, tree: Tree, directory: Path, above: Container[bytes] = ()) -> None:
        self._above = above
        self._heirs: list[Item] = []  # they may have inherited the default ACL of one of those
        self._job = job
        self._tree = tree
        self._directory = directory
        self._buffers = BufferPool(FETCH_SIZE, job.budget.fetchers)
        self._buffer = allocate(MIB)
        self._folders: list[tuple[Item, bool]] = []  # and whether each may have other xattrs
        self._links: list[tuple[bytes, bytes]] = []
        self._unmade: set[bytes] = set()

    def run(self, pool: Pool, on_problem: OnProblem) -> None:
        with landing_in(self._job, self._directory) as self._landing:
            maker = self._landing.maker
            with pool:  # its threads must end before the descriptors do
                pool.run(self._write_small, self._batches(maker, on_problem))
            for first, path in self._links:
                if first not in self._unmade:
                    with self._landing.naming(path):
                        maker.link(first, path)
            for item, existed in [*((heir, True) for heir in self._heirs), *self._folders[::-1]]:
                with self._landing.naming(item.path):
                    maker.finish_existing(cast(Described, item), is_new=not existed)

    def _batches(self, maker: Maker, on_problem: OnProblem) -> Iterator[list[Item]]:
        """Of small files. All else is made on the way."""
        batch, size = list[Item](), 0
        for item in self._tree.walk(self._job, on_problem):
            if stat.S_ISREG(item.mode) and self._is_heir(item):
                self._heirs.append(item)
            if item.link not in (None, item.path):
                self._links.append((item.link or b"", item.path))
            elif stat.S_ISREG(item.mode) and item.size <= FETCH_SIZE and not item.is_sparse:
                if size + item.size > FETCH_SIZE or len(batch) == _MOST_FILES:
                    yield batch
                    batch, size = [], 0
                batch.append(item)
                size += item.size
            else:
                with self._landing.naming(item.path):
                    self._make(maker, item)
        yield batch

    def _make(self, maker: Maker, item: Item) -> None:
        if stat.S_ISREG(item.mode):
            self._write_large(maker, item)
        elif not stat.S_ISDIR(item.mode):
            if not maker.special(cast(Described, item)):
                self._unmade.add(item.path)
        else:
            existed = self._landing.make_directory(item.path)
            if not (existed and item.path in self._above):
                if is_unclean := existed or self._is_heir(item):
                    maker.open_up(item.path)
                self._folders.append((item, is_unclean))

    def _is_heir(self, item: Item) -> bool:
        return item.path.rpartition(b"/")[0] in self._above

    def _write_large(self, maker: Maker, item: Item) -> None:
        with self._tree.open(item) as content, self._file(maker, item) as file:
            position = 0
            while count := (read := content.read_into(self._buffer)) or content.skip_hole():
                self._write(file, self._buffer[:read], position)
                position += count

    def _write_small(self, items: list[Item]) -> None:
        landing = self._landing
        with self._buffers.borrow() as data, Maker(landing.root, landing.refuse) as maker:
            self._tree.read_small(items, data)
            place = 0
            for item in items:
                with self._landing.naming(item.path), self._file(maker, item) as file:
                    self._write(file, data[place : place + item.size], 0)
                place += item.size

    def _write(self, file: OpenFile, data: memoryview, offset: int) -> None:
        """Zeros become holes, of which the other tools keep no record."""
        if not is_zero(data):
            pace_operations(self._job, len(data))
            file.write(data, offset)
            self._job.count(written=len(data))
        self._job.advance(len(data))

    @contextlib.contextmanager
    def _file(self, maker: Maker, item: Item) -> Iterator[OpenFile]:
        file = maker.start_file(cast(Described, item))
        try:
            yield file
            maker.finish_file(file, has_holes=True)
        except BaseException:
            maker.discard(file)
            raise

"""Restoring a tree into a directory.

Directories are made ahead of the threads that fetch and write the files. Their metadata, and hard
links, follow behind.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from blockhaul.engine.files.chunks import data_size, grouped
from blockhaul.engine.files.compare import Comparer
from blockhaul.engine.files.extras import delete_extras, make_room
from blockhaul.engine.files.landing import landing_in
from blockhaul.engine.files.milling import lay_out
from blockhaul.engine.files.selection import Links, Selection, find
from blockhaul.engine.files.small_writer import SmallWriter
from blockhaul.engine.restore_member import RestoreRun
from blockhaul.repository.listings import Chunk, Entry
from blockhaul.runtime.budget import FETCH_SIZE
from blockhaul.runtime.buffers import BufferPool
from blockhaul.runtime.pool import Pool
from blockhaul.trees.base import is_within
from blockhaul.trees.excludes import WalkRules
from blockhaul.trees.local import LocalTree
from blockhaul.trees.target import OpenFile
from blockhaul.volumes.throttled import pace_operations

_MOST_ENTRIES = 512
_OWNER_CAN_PASS = 0o500


@dataclass
class _Task:
    """Small files, or a part of a large one. `then` is done once all before it is."""

    files: list[Entry] = field(default_factory=list)
    size: int = 0
    part: tuple[OpenFile, int, list[Chunk]] | None = None
    then: list[Callable[[], None]] = field(default_factory=list)


@dataclass
class _Folder:
    path: bytes
    entry: Entry | None  # None if it is to be left as it is
    existed: bool


class DirectoryRestore:
    def __init__(self, run: RestoreRun, selection: Selection, directory: Path) -> None:
        self._job = run.repo.job
        self._repo = run.repo
        self._selection = selection
        self._directory = directory
        self._deletes = run.delete
        self._links = Links()
        # These may be made in a directory that is left as it is, and inherit its default ACL.
        self._heirs = {*selection.paths, *self._above_chosen()}
        self._unfinished: set[OpenFile] = set()
        self._unmade: set[bytes] = set()
        self._shut: list[_Folder] = []  # they would keep this user from making links to their files

    def run(self) -> None:
        job, selection = self._job, self._selection
        job.begin(selection.member.name, 0 if any(selection.paths) else selection.member.data_size)
        with landing_in(job, self._directory) as self._landing, contextlib.ExitStack() as stack:
            root, self._maker = self._landing.root, self._landing.maker
            if self._deletes:  # first, to make room
                delete_extras(job, self._landing, selection)
            stack.callback(self._discard_unfinished)
            self._existing = LocalTree(root, WalkRules())
            self._comparer = Comparer(self._repo, selection.listing, self._existing)
            self._small = stack.enter_context(SmallWriter(job, root, self._landing.refuse))
            threads = self._small.threads
            self._buffers = BufferPool(FETCH_SIZE, threads, self._small.allocate)
            with Pool(job, threads, "fetch") as pool:
                for task in pool.map(self._work, self._tasks(), ahead=2 * threads):
                    for step in task.then:
                        step()
            for folder in self._shut:
                self._finish_folder(folder, may_wait=False)

    def _discard_unfinished(self) -> None:
        for file in self._unfinished:
            self._maker.discard(file)

    def _tasks(self) -> Iterator[_Task]:
        task, folders = _Task(), list[_Folder]()
        for entry in self._selection.entries():
            while folders and not is_within(entry.path, folders[-1].path):
                task.then.append(self._finishing(folders.pop()))
            with self._landing.naming(entry.path):
                self._make_parents(entry.path, folders)
                if stat.S_ISDIR(entry.mode):
                    folders.append(self._make_folder(entry.path, entry))
                elif first := self._links.first_name(entry):
                    task.then.append(self._linking(first, entry.path))
                elif not stat.S_ISREG(entry.mode):
                    if not self._maker.special(entry):
                        self._unmade.add(entry.path)
                elif folders[-1].existed and self._is_there(entry):
                    self._maker.finish_existing(entry, is_new=False)
                elif entry.lists or (size := data_size(entry.chunks)) > FETCH_SIZE:
                    yield task
                    yield from self._large(entry)
                    task = _Task()
                else:
                    if task.size + size > FETCH_SIZE:
                        yield task
                        task = _Task()
                    task.files.append(entry)
                    task.size += size
            if entry.path in self._heirs and stat.S_ISREG(entry.mode):
                task.then.append(self._finishing(_Folder(entry.path, entry, existed=True)))
            if len(task.files) + len(task.then) >= _MOST_ENTRIES:
                yield task
                task = _Task()
        task.then += map(self._finishing, reversed(folders))
        yield task

    def _large(self, entry: Entry) -> Iterator[_Task]:
        if self._deletes:
            coming = sum(each.entry.size for each in self._unfinished)
            make_room(self._landing, entry.path, coming + entry.size)
        file = self._maker.start_file(entry)
        self._unfinished.add(file)
        for offset, chunks in grouped(self._selection.listing.chunks(entry)):
            yield _Task(size=data_size(chunks), part=(file, offset, chunks))

        def finish() -> None:
            with self._landing.naming(entry.path):
                self._maker.finish_file(file, has_holes=True)
            self._unfinished.remove(file)

        yield _Task(then=[finish])

    def _make_parents(self, path: bytes, folders: list[_Folder]) -> None:
        """Those above a chosen path, and those whose entries are lost."""
        while path and (not folders or folders[-1].path != path.rpartition(b"/")[0]):
            start = len(folders[-1].path) + 1 if folders else None
            parent = b"" if start is None else path[: path.index(b"/", start)]
            folder = self._make_folder(parent, None)
            is_ours = not folder.existed and parent in self._above_chosen()
            folder.entry = find(self._selection.listing, parent) if is_ours else None
            folders.append(folder)

    def _above_chosen(self) -> set[bytes]:
        parts = (path.split(b"/") for path in self._selection.paths)
        return {b"/".join(each[:count]) for each in parts for count in range(1, len(each))}

    def _make_folder(self, path: bytes, entry: Entry | None) -> _Folder:
        existed = self._landing.make_directory(path)
        if (existed and entry) or (not existed and path in self._heirs):
            self._maker.open_up(path)
        return _Folder(path, entry, existed)

    def _is_there(self, entry: Entry) -> bool:
        """One that has other names is replaced, since those may lie outside the target."""
        folder, name = self._maker.parent_of(entry.path)
        try:
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            return False
        is_alone = stat.S_ISREG(status.st_mode) and status.st_nlink == 1
        item = self._existing.find(entry.path) if is_alone else None
        return bool(item and self._comparer.reading_if_same(item, entry))

    def _finishing(self, folder: _Folder) -> Callable[[], None]:
        return lambda: self._finish_folder(folder, may_wait=True)

    def _finish_folder(self, folder: _Folder, *, may_wait: bool) -> None:
        if (entry := folder.entry) is None:
            return
        if may_wait and (entry.mode & _OWNER_CAN_PASS != _OWNER_CAN_PASS or not entry.path):
            self._shut.append(folder)
            return
        with self._landing.naming(entry.path):
            is_new = not folder.existed and entry.path not in self._heirs
            self._maker.finish_existing(entry, is_new=is_new)

    def _linking(self, first: bytes, path: bytes) -> Callable[[], None]:
        def link() -> None:
            if first not in self._unmade:
                with self._landing.naming(path):
                    self._maker.link(first, path)

        return link

    def _work(self, task: _Task) -> _Task:
        if not (task.files or task.part):
            return task
        reader = self._selection.reader
        with self._buffers.borrow() as data:
            if task.part:
                file, offset, chunks = task.part
                if reader.read(chunks, data):
                    self._selection.lose(file.entry.path)
                pace_operations(self._job, task.size)
                with self._landing.naming(file.entry.path):
                    lay_out(chunks, data, offset, file.write)
            else:
                lost = reader.read((chunk for each in task.files for chunk in each.chunks), data)
                for entry in task.files if lost else ():
                    if any(chunk.ref in lost for chunk in entry.chunks):
                        self._selection.lose(entry.path)
                if failure := self._small.write(task.files, data):
                    raise self._landing.error(
                        failure[0], OSError(failure[1], os.strerror(failure[1]))
                    )
        self._job.count(written=task.size)
        self._job.advance(task.size)
        return task

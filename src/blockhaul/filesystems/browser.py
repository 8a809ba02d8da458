"""Finding and walking paths in a disk. What cannot be read is left out, and told of by name."""

import contextlib
import os
import stat
import struct
from collections.abc import Iterator
from typing import NamedTuple

from blockhaul.filesystems.base import Filesystem, FilesystemError, Node, damaged
from blockhaul.filesystems.layout import Layout, NoFilesystemError
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Job
from blockhaul.trees.base import MADE_UP, Item, UnreadableError, is_tree_path, shown

_MOST_NAMED = 100
_TYPES = (
    stat.S_IFREG,
    stat.S_IFDIR,
    stat.S_IFLNK,
    stat.S_IFCHR,
    stat.S_IFBLK,
    stat.S_IFIFO,
    stat.S_IFSOCK,
)


class Entry(NamedTuple):
    node: Node
    filesystem: Filesystem | None
    """None for a directory that holds filesystems, or for one of them before it is opened."""

    @property
    def path(self) -> bytes:
        return self.node.item.path

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.node.item.mode)


class Browser:
    """For one thread. Directories that no filesystem holds have the time `made_up_at`."""

    def __init__(self, job: Job, layout: Layout, name: str, made_up_at: int) -> None:
        self._job = job
        self._layout = layout
        self._name = name
        self._made_up_at = made_up_at
        self._opened: dict[bytes, Filesystem | None] = {}
        self._problems = 0

    def trail(self, path: bytes) -> list[Entry]:
        """The root, and each entry on the way to a path."""
        with self.insisting(b""):
            trail = [self._entered(self._made_up(b""))]
        place = b""  # of the filesystem
        for name in path.split(b"/") if path else ():
            parent = trail[-1]
            below = _joined(parent.path, name)
            if target := parent.node.item.target:
                raise UsageError(
                    f"{spelled(parent.path)} is a link to {shown(target)}; give the real path"
                )
            with self.insisting(below):
                if parent.filesystem is None:
                    found, place = self._layout.has(below), below
                    trail += [self._entered(self._made_up(below))] if found else []
                else:
                    inner = below[len(place) :].lstrip(b"/")
                    number = (
                        parent.filesystem.child(parent.node.number, inner)
                        if parent.is_directory
                        else None
                    )
                    trail += [] if number is None else [_entry(parent.filesystem, number, below)]
            if trail[-1] is parent:
                raise UsageError(
                    f"{self._name} has no {spelled(below)}; `blockhaul ls SNAPSHOT "
                    f"{spelled(parent.path)}` shows what it has"
                )
        return trail

    def children(self, directory: Entry) -> Iterator[Entry]:
        """In order. No filesystem is opened."""
        path, filesystem = directory.path, directory.filesystem
        if filesystem is None:
            with self.excusing(path):
                names = sorted(filter(_is_name, self._layout.names(path)))
                yield from (self._made_up(_joined(path, name)) for name in names)
            return
        numbers: dict[bytes, int] = {}
        with self.excusing(path):
            for name, number in filesystem.children(
                directory.node.number, lambda cause: self.refuse(path, cause)
            ):
                self._job.check()
                if not _is_name(name) or numbers.setdefault(name, number) != number:
                    raise damaged("a directory holds an impossible name")
        for name in sorted(numbers):
            self._job.check()
            entry, below = None, _joined(path, name)
            with self.excusing(below):
                entry = _entry(filesystem, numbers[name], below)
            if entry:
                yield entry

    def walk(self, top: Entry) -> Iterator[Entry]:
        """It and all below it, in the order of `sort_key`."""
        seen: set[tuple[Filesystem, int]] = set()
        levels = [iter([top])]
        while levels:
            if (entry := next(levels[-1], None)) is None:
                levels.pop()
            elif not entry.is_directory:
                yield entry
            elif opened := self._directory(entry, seen):
                yield opened
                levels.append(self.children(opened))

    def _directory(self, entry: Entry, seen: set[tuple[Filesystem, int]]) -> Entry | None:
        with self.excusing(entry.path):
            entry = self._entered(entry)
            if entry.filesystem:
                if (entry.filesystem, entry.node.number) in seen:
                    raise damaged("a directory has two names")
                seen.add((entry.filesystem, entry.node.number))
            return entry
        return None

    def refuse(self, path: bytes, cause: str) -> None:
        self._problems += 1
        if self._problems <= _MOST_NAMED:
            self._job.warn(f"cannot read {spelled(path)}: {cause}")

    def note_lacks(self, entry: Entry) -> None:
        for cause in entry.node.lacks:
            self.refuse(entry.path, f"not all of it, since {cause}")

    def finish(self, done: str) -> None:
        """No result may pass for a whole one."""
        if count := self._problems:
            named = f"the first {_MOST_NAMED}" if count > _MOST_NAMED else "each"
            raise FilesystemError(
                f"{count:,} {'path' if count == 1 else 'paths'} of {self._name} could not be read, "
                f"and the rest is {done}; a warning names {named}, with what to do"
            )

    @contextlib.contextmanager
    def insisting(self, path: bytes) -> Iterator[None]:
        try:
            with _parsing():
                yield
        except UnreadableError as error:
            where = spelled(path) if path else self._name
            wrong = UsageError if isinstance(error, NoFilesystemError) else FilesystemError
            what = (
                f"{where} is a volume with no paths"
                if wrong is UsageError
                else f"cannot read {where}"
            )
            raise wrong(f"{what}: {error}") from error

    @contextlib.contextmanager
    def excusing(self, path: bytes) -> Iterator[None]:
        try:
            with _parsing():
                yield
        except NoFilesystemError:
            self._job.warn(
                f"{spelled(path)} is left out: it holds no filesystem that blockhaul knows"
            )
        except UnreadableError as error:
            self.refuse(path, str(error))

    def _made_up(self, path: bytes) -> Entry:
        item = Item(
            path, stat.S_IFDIR | 0o755, os.geteuid(), os.getegid(), self._made_up_at, xattrs={}
        )
        item.device = 0 if path else MADE_UP
        return Entry(Node(0, item), None)

    def _entered(self, entry: Entry) -> Entry:
        if entry.filesystem:
            return entry
        if entry.path not in self._opened:
            self._opened[entry.path] = self._layout.open(entry.path)
        if (filesystem := self._opened[entry.path]) is None:
            return entry
        if not (root := _entry(filesystem, filesystem.root, entry.path)).is_directory:
            raise damaged("its root is no directory")
        return root


def spelled(path: bytes) -> str:
    return shown(b"/" + path)


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except struct.error as error:
        raise damaged("a structure is cut short") from error


def _entry(filesystem: Filesystem, number: int, path: bytes) -> Entry:
    node = filesystem.node(number)
    item = node.item
    item.path = path
    texts = item.target + b"".join(item.xattrs or ())
    if (
        stat.S_IFMT(item.mode) not in _TYPES
        or 0 in texts
        or stat.S_ISLNK(item.mode) != bool(item.target)
    ):
        raise damaged(f"inode {number} is impossible")
    if item.size >> 63 or abs(item.mtime) >> 72:
        raise damaged(f"inode {number} has an impossible size or time")
    return Entry(node, filesystem)


def _is_name(name: bytes) -> bool:
    return bool(name) and b"/" not in name and is_tree_path(name)


def _joined(directory: bytes, name: bytes) -> bytes:
    return directory + b"/" + name if directory else name

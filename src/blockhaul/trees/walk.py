"""Walking a directory in order.

Where the filesystem is slow to answer, threads list and stat ahead. Where it answers from memory,
they would only queue for the GIL.
"""

import os
import stat
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.trees.base import FIRST_MTIME, LAST_MTIME, Item, OnProblem
from blockhaul.trees.excludes import Excludes, WalkRules
from blockhaul.trees.folders import Folders, by_name, read_xattrs
from blockhaul.trees.waiting import blocks_read, is_remote

MAX_PATH = 1 << 16
_AT_ONCE = 128  # names
_THREADS = 16
_MOST_AHEAD = 64  # directories
_MEMORY = 16  # how many batches count as slow after one that was
_STAMP = struct.Struct("!qQ")
_LAST_CTIME = (1 << 63) - 1
_SECOND = 10**9
_TICK = 20_000_000  # the kernel's clock for files moves in steps of up to 10 ms

_Found = list[tuple[Item, int] | tuple[bytes, str]]  # an item and its links, or a problem


class _Listing(NamedTuple):
    names: list[bytes]
    first: _Found
    problem: str | None = None


def cause_of(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "it vanished"
    return f"it cannot be read ({error.strerror})"


def times_of(status: os.stat_result) -> tuple[int, int]:
    """The mtime and the ctime, or the nearest that can be stored. NTFS's zero is in 1601."""
    mtime, ctime = status.st_mtime_ns, status.st_ctime_ns
    if FIRST_MTIME <= mtime <= LAST_MTIME and FIRST_MTIME <= ctime <= _LAST_CTIME:
        return mtime, ctime
    return min(max(FIRST_MTIME, mtime), LAST_MTIME), min(max(FIRST_MTIME, ctime), _LAST_CTIME)


def describe(folder: int, name: bytes, path: bytes, status: os.stat_result, now: int) -> Item:
    """Its handle is its device, inode and ctime."""
    mode, (mtime, changed) = status.st_mode, times_of(status)
    item = Item(path, mode, status.st_uid, status.st_gid, mtime)
    item.handle = status.st_dev, status.st_ino, changed
    if stat.S_ISREG(mode):
        item.size = status.st_size
        item.is_sparse = status.st_blocks * 512 + 4096 <= item.size
        # A later write within the same tick would leave the ctime as it is.
        if not 0 <= now - changed <= (_TICK if changed % _SECOND else 2 * _SECOND):
            item.stamp = _STAMP.pack(changed, status.st_ino)
        return item
    item.xattrs = read_xattrs(by_name(folder, name))
    if stat.S_ISLNK(mode):
        item.target = os.readlink(name, dir_fd=folder)
    elif stat.S_ISBLK(mode) or stat.S_ISCHR(mode):
        item.device = status.st_rdev
    return item


class Walk:
    def __init__(self, root: int, rules: WalkRules, job: Job, on_problem: OnProblem) -> None:
        self._root = root
        self._rules = rules
        self._excludes = Excludes(rules.exclude) if rules.exclude else None
        self._job = job
        self._on_problem = on_problem
        self._device = os.fstat(root).st_dev
        self._links: dict[object, tuple[bytes, int]] = {}  # the first name, and how many are left
        self._ahead: dict[bytes, Future[_Listing]] = {}
        self._slow_for = 0

    def items(self) -> Iterator[Item]:
        root = describe(self._root, b".", b"", os.fstat(self._root), 0)
        yield root
        with Pool(self._job, _THREADS, "walk") as self._pool:
            stack = [self._children(root)]
            while stack:
                for item in stack[-1]:
                    yield item
                    if self._is_entered(item):
                        stack.append(self._children(item))
                        break
                else:
                    stack.pop()

    def _is_entered(self, item: Item) -> bool:
        if not stat.S_ISDIR(item.mode):
            return False
        device, inode, _ = identity_of(item)
        is_foreign = self._rules.one_file_system and device != self._device
        return not is_foreign and (device, inode) not in self._rules.skipped

    def _children(self, directory: Item) -> Iterator[Item]:
        ahead = self._ahead.pop(directory.path, None)
        listing = ahead.result() if ahead else self._list(directory)
        if listing.problem:
            self._on_problem(directory.path, listing.problem)
        for found in self._batches(directory.path, listing):
            self._job.check()
            if self._slow_for > 0:
                self._look_ahead(found)
            for item, more in found:
                if isinstance(item, bytes) or isinstance(more, str):
                    self._on_problem(item, more)  # type: ignore[arg-type]
                    continue
                if more > 1 and not stat.S_ISDIR(item.mode):
                    self._link(item, more)
                yield item

    def _batches(self, path: bytes, listing: _Listing) -> Iterator[_Found]:
        yield listing.first
        pending: deque[Callable[[], _Found]] = deque()
        for start in range(_AT_ONCE, len(listing.names), _AT_ONCE):
            names = listing.names[start : start + _AT_ONCE]
            if self._slow_for > 0 or pending:
                pending.append(self._pool.submit(self._stat, path, names).result)
                while len(pending) > _THREADS * (self._slow_for > 0):
                    yield pending.popleft()()
            else:
                yield self._stat(path, names)
        yield from (result() for result in pending)

    def _look_ahead(self, found: _Found) -> None:
        for item, _ in found:
            if isinstance(item, Item) and self._is_entered(item) and len(self._ahead) < _MOST_AHEAD:
                self._ahead[item.path] = self._pool.submit(self._list, item)

    def _link(self, item: Item, count: int) -> None:
        inode = identity_of(item)[:2]
        item.link, left = self._links.pop(inode, (item.path, count))
        if left > 1:
            self._links[inode] = item.link, left - 1

    def _list(self, directory: Item) -> _Listing:
        try:
            before = blocks_read()
            with Folders(self._root) as folders:
                folder, name = folders.parent_of(directory.path)
                fd = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
            try:
                names = sorted(map(os.fsencode, os.listdir(fd)))
                first = self._stat_in(fd, directory.path, names[:_AT_ONCE])
                self._note_pace(identity_of(directory)[0], before)
                return _Listing(names, first)
            finally:
                os.close(fd)
        except OSError as error:
            return _Listing([], [], cause_of(error))

    def _stat(self, path: bytes, names: list[bytes]) -> _Found:
        prefix = path + b"/" if path else b""
        try:
            with Folders(self._root) as folders:
                before, folder = blocks_read(), folders.parent_of(prefix + names[0])[0]
                found = self._stat_in(folder, path, names)
                self._note_pace(os.fstat(folder).st_dev, before)
                return found
        except OSError as error:
            return [(prefix + name, cause_of(error)) for name in names]

    def _note_pace(self, device: int, blocks_before: int) -> None:
        is_slow = blocks_read() > blocks_before or is_remote(device)
        self._slow_for = _MEMORY if is_slow else self._slow_for - 1

    def _stat_in(self, folder: int, path: bytes, names: list[bytes]) -> _Found:
        prefix, excludes, now = path + b"/" if path else b"", self._excludes, time.time_ns()
        if len(prefix) > MAX_PATH and names:
            return [(path, f"what is in it has paths of over {MAX_PATH:,} bytes")]
        found: _Found = []
        for name in names:
            path = prefix + name
            try:
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                if not (excludes and excludes.has(path, is_directory=stat.S_ISDIR(status.st_mode))):
                    item = describe(folder, name, path, status, now)
                    if status.st_ctime_ns >= self._rules.settled_before:
                        item.stamp = b""
                    found.append((item, status.st_nlink))
            except OSError as error:
                if not (excludes and excludes.has(path, is_directory=False)):
                    found.append((path, cause_of(error)))
        return found


def identity_of(item: Item) -> tuple[int, int, int]:
    return item.handle  # type: ignore[return-value]

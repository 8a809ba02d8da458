"""Chosen paths of a disk, as a tree to restore."""

import contextlib
from collections.abc import Iterator, Sequence

from blockhaul.filesystems.base import Filesystem
from blockhaul.filesystems.browser import Browser, Entry
from blockhaul.runtime.budget import FETCH_SIZE
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.trees.base import Content, Item, OnProblem, Tree, UnreadableError
from blockhaul.volumes.base import Extent, Volume

_MOST_NAME = 255
_MOST_AHEAD = 8

_Piece = tuple[int, memoryview]
"""An offset in a file, and the data there."""


class DiskTree(Tree):
    """Paths come in order, and none is within another. A wrong one is refused at once."""

    def __init__(self, job: Job, browser: Browser, paths: Sequence[bytes]) -> None:
        self._job = job
        self._browser = browser
        trails = [browser.trail(path) for path in paths]
        self._above = [trail[:-1] for trail in trails]
        self._chosen = [trail[-1] for trail in trails]
        self.above = {entry.path for trail in self._above for entry in trail}
        """The directories that only lead to what is chosen."""
        for entry in self._chosen:
            if entry.node.content:
                with browser.insisting(entry.path):
                    entry.node.content()

    def walk(self, job: Job, on_problem: OnProblem) -> Iterator[Item]:
        """Problems go to the browser."""
        passed: set[bytes] = set()
        firsts: dict[tuple[Filesystem | None, int], bytes] = {}
        for above, chosen in zip(self._above, self._chosen, strict=True):
            yield from (entry.node.item for entry in above if entry.path not in passed)
            passed.update(entry.path for entry in above)
            for entry in self._browser.walk(chosen):
                if self._prepare(entry):
                    node = entry.node
                    if node.name_count > 1 and not entry.is_directory:
                        node.item.link = firsts.setdefault(
                            (entry.filesystem, node.number), entry.path
                        )
                    yield node.item

    def _prepare(self, entry: Entry) -> bool:
        """All that can refuse a file is done before any of it is written."""
        item = entry.node.item
        with self._browser.excusing(entry.path):
            if max(map(len, entry.path.split(b"/"))) > _MOST_NAME:
                raise UnreadableError("a name in it is too long for Linux; copy it with Windows")
            if entry.node.content:
                item.handle = content = entry.node.content()
                item.is_sparse = content.data_size() < content.size
            self._browser.note_lacks(entry)
            return True
        return False

    @contextlib.contextmanager
    def open(self, item: Item, old_stamp: bytes = b"") -> Iterator[Content]:
        """A failure of its content stops the restore: a stream cannot take back half a file."""
        volume = content_of(item)

        def read(piece: Extent) -> _Piece:
            with self._browser.insisting(item.path):
                volume.read_into(data := memoryview(bytearray(piece.length)), piece.offset)
            return piece.offset, data

        pieces = (
            Extent(offset, min(FETCH_SIZE, extent.end - offset))
            for extent in volume.extents(0, item.size)
            for offset in range(extent.offset, extent.end, FETCH_SIZE)
        )
        if volume.data_size() <= FETCH_SIZE:
            yield _Content(map(read, pieces), item.size)
            return
        ahead = min(_MOST_AHEAD, max(2, self._job.budget.fetchers // 4))
        with Pool(self._job, ahead, "ahead") as pool:
            yield _Content(pool.map(read, pieces, ahead), item.size)


def content_of(item: Item) -> Volume:
    assert isinstance(item.handle, Volume)
    return item.handle


class _Content(Content):
    def __init__(self, pieces: Iterator[_Piece], size: int) -> None:
        self._pieces = pieces
        self._end = size, memoryview(b"")
        self._position = self._start = 0
        self._data = memoryview(b"")

    def read_into(self, buffer: memoryview) -> int:
        if not self._data:
            self._start, self._data = next(self._pieces, self._end)
        if self._position < self._start:
            return 0
        count = min(len(buffer), len(self._data))
        buffer[:count], self._data = self._data[:count], self._data[count:]
        self._position += count
        return count

    def skip_hole(self) -> int:
        length = max(0, self._start - self._position)
        self._position += length
        return length

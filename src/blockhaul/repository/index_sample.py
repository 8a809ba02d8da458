"""As much of the index as a budget holds: every hint whose id lies below a threshold.

Ids are uniform, so that is a fair sample, it is the head of each file, and it thins out by
dropping its highest buckets. A hint is only ever a reason to read a table page.
"""

import bisect
import math
import struct
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence

from blockhaul.repository.blobs import BlobId, Ref
from blockhaul.repository.index_files import HINT_SIZE, HINTS_PER_PAGE, IndexFile
from blockhaul.repository.repo import Repo
from blockhaul.runtime.errors import DamageError, ObjectMissingError
from blockhaul.runtime.pool import Pool

_BUCKET_SHIFT = 2  # of the id's first two bytes
_BUCKETS = 1 << 16 >> _BUCKET_SHIFT
_STORED_HINT = struct.Struct(">H4sH")
_HINT_PAGES_AT_ONCE = 32
_CACHED_PAGES = 32
_MOST_CANDIDATES = 4

_Places = dict[BlobId, tuple[Ref, str]]


class IndexSample:
    """For one thread at a time. A file that is damaged or gone only costs dedupe."""

    def __init__(self, repo: Repo, memory: int) -> None:
        self._repo = repo
        self._capacity = memory // HINT_SIZE
        self._count = 0
        self._limit = _BUCKETS if self._capacity else 0
        # An entry is four more bytes of the id, and a page number that runs across the files.
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._files: list[IndexFile] = []
        self._first_pages = [0]
        self._pages: OrderedDict[int, _Places] = OrderedDict()
        self._paged: _Places = {}  # all that is in the pages

    def load(self, files: Sequence[IndexFile]) -> None:
        if total := sum(file.count for file in files):
            fitting = math.ceil(_BUCKETS * self._capacity / total)
            self._thin_to(min(self._limit, fitting))
        reads = []
        for file in files:
            first_page = self._register(file)
            expected = file.count * self._limit / _BUCKETS
            head = math.ceil((expected + 4 * math.sqrt(expected)) / HINTS_PER_PAGE)
            pages = range(min(head, file.hint_pages))
            for start in pages[::_HINT_PAGES_AT_ONCE]:
                reads.append((file, first_page, pages[start : start + _HINT_PAGES_AT_ONCE]))

        def read(request: tuple[IndexFile, int, range]) -> tuple[int, bytes]:
            file, first_page, pages = request
            try:
                return first_page, file.read_hints(self._repo, pages)
            except (DamageError, ObjectMissingError) as error:
                self._pass_over(file, error)
                return first_page, b""

        fetchers = self._repo.job.budget.fetchers
        with Pool(self._repo.job, fetchers, "index") as pool:
            for first_page, hints in pool.map(read, reads, ahead=fetchers):
                self._insert(first_page, hints)

    def add(self, file: IndexFile, hints: bytes) -> None:
        """Take in a file that was just written."""
        self._insert(self._register(file), hints)

    def find(self, block: BlobId) -> Iterator[tuple[Ref, str]]:
        """Places that held the block, each with the name tag of the snapshot that wrote it."""
        if found := self._paged.get(block):
            yield found
        bucket = self._buckets.get(int.from_bytes(block[:2]) >> _BUCKET_SHIFT)
        end = len(bucket or b"")
        for _ in range(_MOST_CANDIDATES):
            if not bucket or (end := bucket.rfind(block[2:6], 0, end)) < 0:
                return
            if end % HINT_SIZE == 0:
                page = self._page(int.from_bytes(bucket[end + 4 : end + 8]))
                if found := page.get(block):
                    yield found

    def _register(self, file: IndexFile) -> int:
        self._files.append(file)
        self._first_pages.append(self._first_pages[-1] + file.table_pages)
        return self._first_pages[-2]

    def _insert(self, first_page: int, hints: bytes) -> None:
        buckets, limit = self._buckets, self._limit
        for head, rest, page in _STORED_HINT.iter_unpack(hints):
            if (bucket := head >> _BUCKET_SHIFT) >= limit:
                break
            buckets[bucket] += rest + (first_page + page).to_bytes(4)
            self._count += 1
        while self._count > self._capacity and self._limit > 1:
            self._thin_to(self._limit - 1)

    def _thin_to(self, limit: int) -> None:
        for bucket in range(limit, self._limit):
            self._count -= len(self._buckets.pop(bucket, b"")) // HINT_SIZE
        self._limit = limit

    def _page(self, number: int) -> _Places:
        """Loads the next page too: blocks that were written together tend to recur together."""
        if number not in self._pages:
            position = bisect.bisect_right(self._first_pages, number, hi=len(self._files)) - 1
            file, page = self._files[position], number - self._first_pages[position]
            self._pages[number] = {}
            try:
                for offset, table in enumerate(file.read_tables(self._repo, range(page, page + 2))):
                    places = {ref.id: (ref, table.origin) for ref in table.refs}
                    self._pages[number + offset] = places
                    self._paged.update(places)
            except (DamageError, ObjectMissingError) as error:
                self._pass_over(file, error)
        self._pages.move_to_end(number)
        while len(self._pages) > _CACHED_PAGES:
            for block in self._pages.popitem(last=False)[1]:
                self._paged.pop(block, None)
        return self._pages[number]

    def _pass_over(self, file: IndexFile, error: Exception) -> None:
        if isinstance(error, DamageError):  # a missing one was merged by a prune
            self._repo.job.warn(
                f"{file.name} is damaged, so some blocks may be stored twice; it is safe to delete"
            )

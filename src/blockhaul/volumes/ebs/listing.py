"""A listing of a snapshot's blocks, entered at any index, of which only a few pages are kept."""

import bisect
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import pairwise

from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.ebs.client import Reply
from blockhaul.volumes.ebs.refusals import RefusedError

_END = 1 << 31  # past any block index
PAGE_SIZE = 10_000
KEPT_TOKENS = 60_000  # 29 GiB of data, in about 12 MiB
_PAGE_WEIGHT = 4  # in tokens
RENEWALS = 10  # of an expired token, in a row: a new one too may expire before it is used
_REPEATS = 3

Entries = list[tuple[int, str | None]]
"""Block indexes, each with its token if it has one."""


@dataclass(frozen=True)
class _Page:
    """All that the listing has from `start` to before `end`."""

    start: int
    end: int
    indexes: list[int]
    tokens: list[str | None]
    next_token: str | None

    def token(self, index: int) -> str | None:
        position = bisect.bisect_left(self.indexes, index)
        return self.tokens[position] if self.indexes[position : position + 1] == [index] else None


class Listing:
    """Safe to call from many threads. A page that is kept never waits for one that is fetched."""

    def __init__(
        self,
        request: Callable[[Reply], tuple[Entries, str | None]],
        turn: AbstractContextManager[object],
    ) -> None:
        """`request` takes the paging parameters. `turn` is held while it runs."""
        self._request = request
        self._turn = turn
        self._lock = threading.Lock()
        self._pages: OrderedDict[int, _Page] = OrderedDict()  # by start; they do not overlap
        self._starts: list[int] = []
        self._weight = 0

    def runs(self, start: int, end: int) -> Iterator[range]:
        """The listed indexes within a range, in order. Runs may touch."""
        while start < end:
            page = self._page(start)
            first, last = (bisect.bisect_left(page.indexes, edge) for edge in (start, end))
            run = range(0)
            for index in page.indexes[first:last]:
                if run and index != run.stop:
                    yield run
                    run = range(0)
                run = range(run.start if run else index, index + 1)
            if run:
                yield run
            start = page.end

    def token(self, index: int) -> str | None:
        return self._page(index).token(index)

    def forget(self, index: int, token: str | None = None) -> None:
        """Drop a block's page. With a `token`, only if no other thread has renewed it since."""
        with self._lock:
            page = self._before(index)
            if page and index < page.end and token in (None, page.token(index)):
                self._drop(page)

    def _page(self, index: int) -> _Page:
        if page := self._kept(index):
            return page
        with self._turn:
            if page := self._kept(index):
                return page
            with self._lock:
                before = self._before(index)
            page = self._fetch(index, before.next_token if before and before.end == index else None)
            with self._lock:
                self._keep(page)
            return page

    def _kept(self, index: int) -> _Page | None:
        with self._lock:
            page = self._before(index)
            if page is None or index >= page.end:
                return None
            self._pages.move_to_end(page.start)
            return page

    def _before(self, index: int) -> _Page | None:
        position = bisect.bisect_right(self._starts, index)
        return self._pages[self._starts[position - 1]] if position else None

    def _keep(self, page: _Page) -> None:
        first, last = (bisect.bisect_left(self._starts, edge) for edge in (page.start, page.end))
        for start in self._starts[first:last]:
            self._drop(self._pages[start])
        self._pages[page.start] = page
        bisect.insort(self._starts, page.start)
        self._weight += len(page.indexes) + _PAGE_WEIGHT
        while self._weight > KEPT_TOKENS and len(self._pages) > 1:
            self._drop(next(iter(self._pages.values())))

    def _drop(self, page: _Page) -> None:
        del self._pages[page.start]
        del self._starts[bisect.bisect_left(self._starts, page.start)]
        self._weight -= len(page.indexes) + _PAGE_WEIGHT

    def _fetch(self, start: int, page_token: str | None) -> _Page:
        """A short or empty page proves nothing. Only one with no next token is the last."""
        restarts = repeats = 0
        while True:
            place = {"NextToken": page_token} if page_token else {"StartingBlockIndex": start}
            try:
                entries, following = self._request({"MaxResults": PAGE_SIZE, **place})
            except RefusedError as error:
                if error.reason != "INVALID_PAGE_TOKEN" or restarts == RENEWALS:
                    raise
                page_token, restarts = None, restarts + 1
                continue
            if entries or not following:
                break
            repeats = repeats + 1 if following == page_token else 0
            if repeats > _REPEATS:
                raise VolumeError("EBS repeats an empty page of a listing; try again later")
            page_token = following
        indexes = [index for index, _ in entries]
        if any(a >= b for a, b in pairwise([start - 1, *indexes, _END])):
            raise VolumeError("EBS listed blocks out of order; check the endpoint, and try again")
        end = indexes[-1] + 1 if following else _END
        return _Page(start, end, indexes, [token for _, token in entries], following)

"""What the parent had in a large file, near the place that is being read."""

import bisect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice

from msgspec.structs import replace

from blockhaul.repository.blobs import BlobId, Ref
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.listings import Chunk, Entry
from blockhaul.runtime.buffers import GIB
from blockhaul.runtime.lru import Lru
from blockhaul.trees.base import Moved

_AHEAD = 4 * GIB  # what has moved further is left to the index
_MOST_KNOWN = 1 << 15


class OldChunks:
    def __init__(self, parent: ListingReader, old: Entry, is_usable: Callable[[Ref], bool]) -> None:
        self.known: dict[BlobId, Ref] = {}
        self._parent = parent
        self._old = old
        self._is_usable = is_usable
        self._rest = parent.chunks(old)
        self._loaded = 0
        self._order: deque[BlobId] = deque()
        self._starts = [0, *accumulate(child.size for child in old.lists)]
        self._lists: Lru[int, dict[int, Chunk]] = Lru(4)

    def move_to(self, position: int) -> None:
        while self._loaded < position + _AHEAD and (more := list(islice(self._rest, 256))):
            for chunk in more:
                self._loaded += chunk.size
                if chunk.ref and chunk.ref.id not in self.known and self._is_usable(chunk.ref):
                    self.known[chunk.ref.id] = chunk.ref
                    self._order.append(chunk.ref.id)
            while len(self._order) > _MOST_KNOWN:
                del self.known[self._order.popleft()]

    def carried(self, unchanged: Sequence[Moved], position: int) -> Iterator[Chunk]:
        """The chunks that are sure to follow, if one of the parent's starts just there."""
        if found := bisect.bisect_right(unchanged, position, key=lambda run: run.offset):
            run = unchanged[found - 1]
            offset, end = run.old_offset + position - run.offset, run.old_offset + run.length
            while (chunk := self._at(offset)) and chunk.ref and offset + chunk.size <= end:
                if not self._is_usable(chunk.ref):
                    return
                yield chunk
                offset += chunk.size

    def _at(self, offset: int) -> Chunk | None:
        number = bisect.bisect_right(self._starts, offset) - 1
        if (chunks := self._lists.get(number)) is None:
            part = replace(self._old, lists=self._old.lists[number : number + 1])
            listed = list(self._parent.chunks(part))
            starts = accumulate((chunk.size for chunk in listed), initial=self._starts[number])
            self._lists.put(number, chunks := dict(zip(starts, listed, strict=False)))
        return chunks.get(offset)

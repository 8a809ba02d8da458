"""Trees whose files are stored as pieces: a snapshot's, or another tool's."""

import bisect
import contextlib
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from typing import Generic, Protocol, TypeVar

from blockhaul.runtime.buffers import MIB, Bytes, fill_zeros
from blockhaul.runtime.pool import Pool
from blockhaul.trees.base import Content, Item, Moved, Reading, Tree

_AT_ONCE = 4 * MIB
_MOST_AHEAD = 24 * MIB


class PieceLike(Protocol):
    @property
    def offset(self) -> int: ...
    @property
    def length(self) -> int: ...
    @property
    def key(self) -> Hashable:
        """Equal keys mean equal bytes."""


Piece = TypeVar("Piece", bound=PieceLike)


class PiecedTree(Tree, Generic[Piece]):
    stamps_are_hashes = True

    def __init__(self, fetchers: Pool) -> None:
        self._fetchers = fetchers

    @abstractmethod
    def pieces(self, item: Item) -> Iterable[Piece]:
        """In order. The gaps hold zeros."""

    @abstractmethod
    def fetch(self, pieces: Sequence[Piece]) -> Sequence[Bytes]:
        """Each is checked, and of its piece's length. Called from many threads."""

    def earlier_pieces(self, path: bytes, stamp: bytes) -> Iterable[Piece]:
        """Of the file with that stamp in the tree that `build_on` named, if it is known."""
        return ()

    def open(self, item: Item, old_stamp: bytes = b"") -> contextlib.nullcontext[Content]:
        pieces = list(self.pieces(item))
        content = _Pieced(item.size, pieces, self.fetch, self._fetchers)
        if old_stamp:
            content.unchanged = moved(pieces, self.earlier_pieces(item.path, old_stamp))
        return contextlib.nullcontext(content)

    def read_small(self, items: Sequence[Item], buffer: memoryview) -> list[Reading]:
        places, pieces, start = [], [], 0
        for item in items:
            for piece in self.pieces(item):
                places.append(start + piece.offset)
                pieces.append(piece)
            start += item.size
        fill_zeros(buffer[:start])
        for place, piece, data in zip(places, pieces, self.fetch(pieces), strict=True):
            buffer[place : place + piece.length] = data
        return [Reading(item.size) for item in items]


def moved(new: Iterable[PieceLike], old: Iterable[PieceLike]) -> list[Moved]:
    """The ranges of `new` that `old` has too, joined where both go on."""
    keys = {piece.offset: piece.key for piece in old}
    offsets = {key: offset for offset, key in reversed(keys.items())}
    runs: list[Moved] = []
    for piece in new:
        last = runs[-1] if runs and runs[-1].offset + runs[-1].length == piece.offset else None
        if last and keys.get(last.old_offset + last.length) == piece.key:
            runs[-1] = last._replace(length=last.length + piece.length)
        elif piece.key in offsets:
            runs.append(Moved(piece.offset, piece.length, offsets[piece.key]))
    return runs


class _Pieced(Content, Generic[Piece]):
    """It fetches ahead, but not into what is unchanged, which is likely to be skipped."""

    def __init__(
        self,
        size: int,
        pieces: list[Piece],
        fetch: Callable[[Sequence[Piece]], Sequence[Bytes]],
        pool: Pool,
    ) -> None:
        self._size = size
        self._pieces = pieces
        self._fetch = fetch
        self._pool = pool
        self._position = 0
        self._asked: deque[tuple[range, Future[Sequence[Bytes]]]] = deque()

    def read_into(self, buffer: memoryview) -> int:
        number = self._next_number()
        if number == len(self._pieces) or (piece := self._pieces[number]).offset > self._position:
            return 0
        while self._asked and number not in self._asked[0][0]:
            self._asked.popleft()
        self._ask(number)
        numbers, fetched = self._asked[0]
        data = memoryview(fetched.result()[number - numbers.start])
        part = data[self._position - piece.offset :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def skip_hole(self) -> int:
        number, start = self._next_number(), self._position
        end = self._pieces[number].offset if number < len(self._pieces) else self._size
        self._position = max(start, end)
        return self._position - start

    def seek(self, offset: int) -> None:
        self._position = offset

    def _next_number(self) -> int:
        return bisect.bisect_right(self._pieces, self._position, key=lambda p: p.offset + p.length)

    def _ask(self, needed: int) -> None:
        pieces, start = self._pieces, self._asked[-1][0].stop if self._asked else needed
        while start < len(pieces) and (
            start == needed
            or (
                pieces[start].offset - self._position < _MOST_AHEAD
                and not self._is_unchanged(pieces[start])
            )
        ):
            end = start + 1
            while (
                end < len(pieces)
                and pieces[end].offset + pieces[end].length - pieces[start].offset <= _AT_ONCE
                and not self._is_unchanged(pieces[end])
            ):
                end += 1
            fetching = self._pool.submit(self._fetch, pieces[start:end])
            self._asked.append((range(start, end), fetching))
            start = end

    def _is_unchanged(self, piece: Piece) -> bool:
        found = bisect.bisect_right(self.unchanged, piece.offset, key=lambda run: run.offset)
        return found > 0 and piece.offset < sum(self.unchanged[found - 1][:2])

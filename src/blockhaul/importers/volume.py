"""A file in another tool's repository as a volume. It is fetched ahead, in the order of offsets."""

import bisect
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from blockhaul.importers.base import Archive, Node, Piece
from blockhaul.runtime.buffers import KIB, MIB, fill_zeros
from blockhaul.runtime.lru import Lru
from blockhaul.runtime.pool import Pool
from blockhaul.volumes.base import Extent, Volume

_AT_ONCE = 4 * MIB
_AHEAD = 16 * MIB
_CACHE_PER_READER = 24 * MIB
_LEAST_WEIGHT = 16 * KIB


class _Asked(NamedTuple):
    batch: Future[list[bytes]]
    place: int
    weight: int


class ForeignVolume(Volume):
    """Pieces are cached by key, since Kopia stores all zeros as one piece, repeated.

    Each of `readers` may go through a part of its own.
    """

    holes_are_certain = True

    def __init__(self, archive: Archive, file: Node, fetchers: Pool, readers: int = 1) -> None:
        self.size = file.size
        self._archive = archive
        self._fetchers = fetchers
        self._pieces = list(archive.pieces(file))
        self._expected = self._pieces
        largest = max(map(_weight, self._pieces), default=0)
        room = max(max(2, readers) * _CACHE_PER_READER, 4 * largest)
        self._cache: Lru[str, _Asked] = Lru(room, lambda it: it.weight)
        self._met: set[int] = set()  # the offsets of the pieces that were asked for
        self._lock = threading.Lock()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        end = offset + len(buffer)
        needed = list(_within(self._pieces, offset, end))
        with self._lock:
            wanted = [*needed, *self._ahead_of(end)]
            asked = self._ask(wanted)
            self._met.update(piece.offset for piece in wanted)
        done = 0
        for piece in needed:
            start, found = max(piece.offset, offset), asked[piece.key]
            data = memoryview(found.batch.result()[found.place])
            part = data[start - piece.offset : end - piece.offset]
            fill_zeros(buffer[done : start - offset])
            done = start - offset + len(part)
            buffer[start - offset : done] = part
        fill_zeros(buffer[done:])

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        start = end = offset
        for piece in _within(self._pieces, offset, offset + length) if length else ():
            if piece.offset > end:
                if end > start:
                    yield Extent(start, end - start)
                start = piece.offset
            end = min(piece.offset + piece.length, offset + length)
        if end > start:
            yield Extent(start, end - start)

    def data_size(self) -> int:
        return sum(piece.length for piece in self._pieces)

    def changes_from(self, earlier: Iterable[Piece]) -> list[Extent]:
        """From now on, only these are fetched ahead. A piece that has moved is a change."""
        differing = set(earlier).symmetric_difference(self._pieces)
        self._expected = [piece for piece in self._pieces if piece in differing]
        return [Extent(piece.offset, piece.length) for piece in differing]

    def _ahead_of(self, offset: int) -> Iterator[Piece]:
        room = _AHEAD
        for piece in _within(self._expected, offset, self.size):
            if room <= 0:
                return
            room -= _weight(piece)
            # One that was met and has left the cache is likely another reader's, who is done.
            if piece.offset not in self._met or self._cache.get(piece.key):
                yield piece

    def _ask(self, pieces: Sequence[Piece]) -> dict[str, _Asked]:
        asked = {piece.key: found for piece in pieces if (found := self._cache.get(piece.key))}
        missing = {piece.key: piece for piece in pieces if piece.key not in asked}
        for batch in _batches(missing.values()):
            fetching = self._fetchers.submit(self._archive.read, batch)
            for place, piece in enumerate(batch):
                asked[piece.key] = _Asked(fetching, place, _weight(piece))
                self._cache.put(piece.key, asked[piece.key])
        return asked


def _within(pieces: Sequence[Piece], start: int, end: int) -> Iterator[Piece]:
    first = bisect.bisect_right(pieces, start, key=lambda piece: piece.offset + piece.length)
    last = bisect.bisect_left(pieces, end, key=lambda piece: piece.offset)
    return (pieces[number] for number in range(first, last))


def _weight(piece: Piece) -> int:
    return max(piece.length, _LEAST_WEIGHT)


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, size = list[Piece](), 0
    for piece in pieces:
        if batch and size + piece.length > _AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += piece.length
    if batch:
        yield batch

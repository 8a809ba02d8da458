"""From bad locations to the paths, and the ranges of files, that depend on them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from blockhaul.engine.files.stored import Lookup, placed
from blockhaul.repository.blobs import Ref
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.listings import Child, Chunk
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.snapshots import Member
from blockhaul.trees.base import shown
from blockhaul.volumes.base import Extent


class Loss(NamedTuple):
    path: bytes
    extent: Extent | None
    """None if it is not known where in the file."""
    ref: Ref | None = None
    """If it is a chunk that is bad, and not a node."""
    goes_on: bool = False
    """Whether an unknown number of the following paths are lost too."""

    @property
    def label(self) -> str:
        return shown(self.path) + " and what follows it" * self.goes_on


class Losses:
    """Of one member. Nodes for which `is_clean` holds are not read."""

    def __init__(
        self,
        nodes: NodeReader,
        member: Member,
        is_bad: Callable[[Ref], bool],
        is_clean: Callable[[Ref], bool],
    ) -> None:
        self._listing = ListingReader(nodes, member, lambda child, error: None)
        self._lookup = Lookup(nodes, member, lambda child, error: None)
        self._is_bad = is_bad
        self._is_clean = is_clean
        self._last_large: bytes | None = None

    def find(self) -> Iterator[Loss]:
        """In order."""
        top = self._listing.member.top
        return self._below(self._listing.top_level, [Child(b"", 0, top)] if top else [])

    def _below(self, level: int, children: Sequence[Child]) -> Iterator[Loss]:
        unclean = [child for child in children if not self._is_clean(child.ref)]
        read = self._listing.read(
            level, [c for c in unclean if not (c.size or self._is_bad(c.ref))]
        )
        for child in unclean:
            if child.size:
                yield from self._large(child.path)
            elif node := read.get(child.ref):
                for entry in node.entries:
                    yield from self._chunks(entry.path, entry.chunks, 0)
                yield from self._below(level - 1, node.children) if node.children else ()
            else:
                yield Loss(child.path, None, goes_on=True)

    def _large(self, path: bytes) -> Iterator[Loss]:
        """A leaf of chunks does not know its offset, so the file is taken as a whole."""
        if path == self._last_large:
            return
        self._last_large, entry, offset = path, self._lookup.find(path), 0
        if entry is None or not entry.is_whole:
            yield Loss(path, None)
            return
        for child in entry.lists:
            if not self._is_clean(child.ref):
                read = {} if self._is_bad(child.ref) else self._listing.read(1, [child])
                if node := read.get(child.ref):
                    yield from self._chunks(path, node.chunks, offset)
                else:
                    yield Loss(path, Extent(offset, child.size))
            offset += child.size

    def _chunks(self, path: bytes, chunks: Iterable[Chunk], offset: int) -> Iterator[Loss]:
        for piece in placed(chunks, offset):
            if self._is_bad(piece.ref):
                yield Loss(path, Extent(piece.offset, piece.length), piece.ref)

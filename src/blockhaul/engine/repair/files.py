"""One file of a donor as a volume. It is looked up when first read, and is zeros if absent."""

import bisect
import functools
import stat

from blockhaul.engine.files.chunks import ChunkReader
from blockhaul.engine.files.stored import Lookup, Piece, pieces_of, read_pieces
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.snapshots import Member
from blockhaul.runtime.buffers import fill_zeros
from blockhaul.runtime.job import Job
from blockhaul.trees.base import Dense, Tree
from blockhaul.volumes.base import MAX_VOLUME_SIZE, Volume
from blockhaul.volumes.throttled import ThrottledContent


class StoredFiles:
    """What the files of one member share."""

    def __init__(self, nodes: NodeReader, member: Member) -> None:
        self.repo = nodes.repo
        self.lookup = Lookup(nodes, member)
        self.reader = ChunkReader(nodes.repo)


class StoredFile(Volume):
    size = MAX_VOLUME_SIZE

    def __init__(self, files: StoredFiles, path: bytes) -> None:
        self.repo = files.repo
        self._files = files
        self._path = path

    def pieces(self, offset: int, length: int) -> list[Piece]:
        first = bisect.bisect_right(self._all, offset, key=lambda each: each.offset + each.length)
        end = bisect.bisect_left(self._all, offset + length, key=lambda each: each.offset)
        return self._all[first:end]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        fill_zeros(buffer)
        pieces = self.pieces(offset, len(buffer))
        for piece, data in zip(pieces, read_pieces(self._files.reader, pieces), strict=True):
            place = max(0, piece.offset - offset)
            part = data[max(0, offset - piece.offset) :][: len(buffer) - place]
            buffer[place : place + len(part)] = part

    @functools.cached_property
    def _all(self) -> list[Piece]:
        entry = self._files.lookup.find(self._path)
        return list(pieces_of(self._files.lookup, entry)) if entry else []


class SourceFile(Volume):
    size = MAX_VOLUME_SIZE

    def __init__(self, tree: Tree, path: bytes, job: Job) -> None:
        self._tree = tree
        self._path = path
        self._job = job

    def read_into(self, buffer: memoryview, offset: int) -> None:
        fill_zeros(buffer)
        if (item := self._tree.find(self._path)) and stat.S_ISREG(item.mode):
            with self._tree.open(item) as content:
                content.seek(offset)
                Dense(ThrottledContent(content, self._job)).fill(buffer)

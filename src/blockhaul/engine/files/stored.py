"""A snapshot's tree or stream as the source of a backup. A stamp is a hash of chunk ids."""

import copy
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

import msgspec
from blake3 import blake3

from blockhaul.engine.files.chunks import ChunkReader
from blockhaul.repository.blobs import Ref
from blockhaul.repository.listing_reader import ListingReader, OnLost, raise_lost
from blockhaul.repository.listings import Child, Chunk, Entry, ListingNode
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.snapshots import STREAM, Member
from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.job import Job
from blockhaul.runtime.lru import Lru
from blockhaul.runtime.pool import Pool
from blockhaul.trees.base import Item, OnProblem, shown
from blockhaul.trees.pieced import PiecedTree

_STAMP_SIZE = 16


class Piece(NamedTuple):
    """A chunk that is no hole, at its place in a file."""

    offset: int
    length: int
    ref: Ref

    @property
    def key(self) -> bytes:
        return self.ref.id


def placed(chunks: Iterable[Chunk], offset: int = 0) -> Iterator[Piece]:
    for chunk in chunks:
        if chunk.ref:
            yield Piece(offset, chunk.size, chunk.ref)
        offset += chunk.size


def pieces_of(listing: ListingReader, entry: Entry) -> Iterator[Piece]:
    if not entry.is_whole:
        raise DamageError(f"the chunks of {shown(entry.path)} do not add up")
    return placed(listing.chunks(entry))


def read_pieces(reader: ChunkReader, pieces: Sequence[Piece]) -> list[memoryview]:
    data = memoryview(bytearray(sum(piece.length for piece in pieces)))
    reader.read((Chunk(piece.length, piece.ref) for piece in pieces), data)
    parts, place = [], 0
    for piece in pieces:
        parts.append(data[place : place + piece.length])
        place += piece.length
    return parts


def stamp_of(entry: Entry) -> bytes:
    parts = [(part.size, part.ref and part.ref.id) for part in entry.lists or entry.chunks]
    return blake3(msgspec.msgpack.encode((bool(entry.lists), parts))).digest(_STAMP_SIZE)


class Lookup(ListingReader):
    """For many calls of `find`, from any thread. It keeps the nodes that it read last."""

    def __init__(self, nodes: NodeReader, member: Member, on_lost: OnLost = raise_lost) -> None:
        super().__init__(nodes, member, on_lost)
        self._recent: Lru[Ref, ListingNode] = Lru(32)

    def read(self, level: int, children: Sequence[Child]) -> dict[Ref, ListingNode]:
        found = {c.ref: node for c in children if (node := self._recent.get(c.ref))}
        for ref, node in super().read(level, [c for c in children if c.ref not in found]).items():
            self._recent.put(ref, node)
            found[ref] = node
        return {  # a reader writes to the entries that it gets
            ref: msgspec.structs.replace(node, entries=list(map(copy.copy, node.entries)))
            for ref, node in found.items()
        }


class SnapshotTree(PiecedTree[Piece]):
    """`member_of` gives the member that a token names, if it is in the same repository."""

    def __init__(
        self,
        nodes: NodeReader,
        member: Member,
        fetchers: Pool,
        member_of: Callable[[str], Member | None] = lambda token: None,
    ) -> None:
        super().__init__(fetchers)
        self.is_stream = member.kind == STREAM
        self._nodes = nodes
        self._listing = ListingReader(nodes, member)
        self._reader = ChunkReader(nodes.repo)
        self._member_of = member_of
        self._earlier: Member | None = None
        self._lookup: Lookup | None = None

    def walk(self, job: Job, on_problem: OnProblem) -> Iterator[Item]:
        for entry in self._listing.entries():
            job.check()
            yield item_of(entry)

    def pieces(self, item: Item) -> Iterable[Piece]:
        return pieces_of(self._listing, cast(Entry, item.handle))

    def fetch(self, pieces: Sequence[Piece]) -> Sequence[Bytes]:
        return read_pieces(self._reader, pieces)

    def build_on(self, token: str) -> None:
        self._earlier, self._lookup = self._member_of(token), None

    def earlier_pieces(self, path: bytes, stamp: bytes) -> Iterable[Piece]:
        if self._earlier is None:
            return ()
        try:
            self._lookup = self._lookup or Lookup(self._nodes, self._earlier)
            old = self._lookup.find(path)
            return list(pieces_of(self._lookup, old)) if old and stamp_of(old) == stamp else ()
        except DamageError:  # the earlier snapshot's, which only costs more reading
            return ()


def item_of(entry: Entry) -> Item:
    item = Item(entry.path, entry.mode, entry.uid, entry.gid, entry.mtime, entry.size)
    item.target, item.device, item.link = entry.target, entry.device, entry.link
    item.xattrs, item.handle = entry.xattrs, entry
    if stat.S_ISREG(entry.mode):
        item.stamp = stamp_of(entry)
        item.is_sparse = bool(entry.lists) or not all(chunk.ref for chunk in entry.chunks)
    return item

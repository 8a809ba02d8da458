"""Writing a tree's listing. Content decides where nodes end, so a change rewrites few of them."""

import copy
import zlib
from collections.abc import Iterable
from typing import Self

import msgspec

from blockhaul.repository.blobs import Ref
from blockhaul.repository.compression import Compressor
from blockhaul.repository.listing_reader import fingerprint
from blockhaul.repository.listings import (
    MOST_INLINE,
    Child,
    Chunk,
    Entry,
    ListingNode,
    listing_node_id,
)
from blockhaul.repository.pack_writer import PackWriter
from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import KIB
from blockhaul.runtime.lru import Lru

_FANOUT = 64  # on average
_MOST_CHUNKS = 512
_FULL = 48 * KIB
_ROW_SIZE = 90  # of an entry, a child or a chunk, roughly


class NodeStore:
    """Stores nodes, except those that the parent was just seen to have, byte for byte."""

    def __init__(self, repo: Repo, packs: PackWriter) -> None:
        self._packs = packs
        self._hash_key = repo.keyring.hash_key("listing")
        self._compressor = Compressor()
        self.forget()

    def forget(self) -> None:
        # An inner node is read long before its successor is complete.
        self._known: list[Lru[bytes, Ref]] = [Lru(4096), Lru(4096)]

    def remember(self, ref: Ref, level: int, print_: bytes) -> None:
        self._known[level > 1].put(print_, ref)

    def put(self, node: ListingNode) -> Ref:
        plain = msgspec.msgpack.encode(node)
        if ref := self._known[node.level > 1].get(fingerprint(plain)):
            return ref
        node_id = listing_node_id(self._hash_key, plain)
        with self._packs.lane() as lane:
            return lane.add(node_id, *self._compressor.compress(plain))[0]


class ChunkList:
    """The chunks of one large file, as they come."""

    def __init__(self, nodes: NodeStore, path: bytes) -> None:
        self._nodes = nodes
        self._path = path
        self._lists: list[Child] = []
        self._pending: list[Chunk] = []
        self.size = 0

    def add(self, chunk: Chunk) -> None:
        pending = self._pending
        self.size += chunk.size
        if chunk.ref is None and pending and pending[-1].ref is None:
            pending[-1] = Chunk(pending[-1].size + chunk.size, None)
            return
        pending.append(chunk)
        may_end = chunk.ref and (self._lists or len(pending) > MOST_INLINE)
        is_end = chunk.ref and not chunk.ref.id[0] % (2 * _FANOUT)
        if may_end and (is_end or len(pending) >= _MOST_CHUNKS):
            self._lists += self.stored(pending)
            self._pending = []

    def finish(self) -> tuple[tuple[Chunk, ...], tuple[Child, ...]]:
        """An entry's `chunks` and `lists`."""
        if not self._lists and len(self._pending) <= MOST_INLINE:
            return tuple(self._pending), ()
        return (), self.so_far()

    def so_far(self) -> tuple[Child, ...]:
        return (*self._lists, *self.stored(self._pending))

    def stored(self, chunks: Iterable[Chunk]) -> list[Child]:
        """As one leaf, or none."""
        node = ListingNode(1, chunks=list(chunks))
        size = sum(chunk.size for chunk in node.chunks)
        return [Child(self._path, size, self._nodes.put(node))] if size else []


class ListingWriter:
    """Takes entries in order."""

    def __init__(self, nodes: NodeStore) -> None:
        self._nodes = nodes
        self._entries: list[Entry] = []
        self._children: list[list[Child]] = [[]]  # those of level 1 first
        self._weights = [0, 0]  # of the entries, and then of each list of children

    def copy(self) -> Self:
        twin = copy.copy(self)
        twin._entries, twin._weights = self._entries.copy(), self._weights.copy()
        twin._children = [each.copy() for each in self._children]
        return twin

    def add(self, entry: Entry) -> None:
        if lists := entry.lists:
            entry = msgspec.structs.replace(entry, lists=())
        self._entries.append(entry)
        weight = len(entry.path) + len(entry.target) + _ROW_SIZE * (1 + len(entry.chunks))
        if entry.xattrs or entry.link:
            weight += len(msgspec.msgpack.encode((entry.xattrs, entry.link)))
        self._weights[0] += weight
        if lists or self._weights[0] >= _FULL or not zlib.crc32(entry.path, 1) % _FANOUT:
            self._close(0)
            for child in lists:
                self._push(1, child)

    def add_node(self, level: int, child: Child) -> None:
        for below in range(level):
            self._close(below)
        self._push(level, child)

    def finish(self) -> tuple[int, Ref]:
        """The top and its level. There must have been an entry."""
        self._close(0)
        level = 1
        while len(self._children[level - 1]) != 1 or any(self._children[level:]):
            self._close(level)
            level += 1
        return level, self._children[level - 1][0].ref

    def _push(self, level: int, child: Child) -> None:
        while len(self._children) < level:
            self._children.append([])
            self._weights.append(0)
        pending = self._children[level - 1]
        pending.append(child)
        self._weights[level] += len(child.path) + _ROW_SIZE
        if len(pending) > 1 and (self._weights[level] >= _FULL or not child.ref.id[0] % _FANOUT):
            self._close(level)

    def _close(self, level: int) -> None:
        """Make a node of what is pending at a level, where entries are level 0."""
        if level == 0 and self._entries:
            node, path = ListingNode(1, entries=self._entries), self._entries[0].path
            self._entries = []
        elif 0 < level <= len(self._children) and (children := self._children[level - 1]):
            node, path = ListingNode(level + 1, children), children[0].path
            self._children[level - 1] = []
        else:
            return
        self._weights[level] = 0
        self._push(level + 1, Child(path, 0, self._nodes.put(node)))

"""Reading a tree's listing, in order. Only the nodes that are needed are fetched, many at once."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from blake3 import blake3
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.repository.blobs import Ref
from blockhaul.repository.listings import (
    Child,
    Chunk,
    Entry,
    ListingNode,
    check_chunk,
    decode_listing_node,
)
from blockhaul.repository.map_reader import NodeReader, top_level_of
from blockhaul.repository.pack_reader import spans
from blockhaul.repository.snapshots import VOLUME, Member
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.errors import DamageError, UsageError
from blockhaul.runtime.pool import batched, side_by_side
from blockhaul.trees.base import is_tree_path, shown, sort_key

_FIRST_BATCH, _MOST_AT_ONCE = 2, 128  # leaves
_GAP = 64 * KIB
_END = b"\xff" * 1024  # above every sort key, as no name is that long

OnLost = Callable[[Child, DamageError], None]
"""Hears of a node that is unreadable, which then counts as absent."""
Wanted = Callable[[Child, bytes], bool]
"""Whether to read a node, given the sort key of the first path after it. Both ends may be in it."""


def raise_lost(child: Child, error: DamageError) -> None:
    raise error


class ListingReader:
    """One member's. `on_read` hears of each node: its reference, level and `fingerprint`."""

    def __init__(
        self,
        nodes: NodeReader,
        member: Member,
        on_lost: OnLost = raise_lost,
        on_read: Callable[[Ref, int, bytes], None] | None = None,
    ) -> None:
        if member.kind == VOLUME:
            raise UsageError(f"{member.name} is a volume, and has no paths; restore all of it")
        self.top_level = top_level_of(nodes.repo, member)
        self.member = member
        self._nodes = nodes
        self._on_lost = on_lost
        self._on_read = on_read

    def entries(self, within: bytes = b"", wanted: Wanted | None = None) -> Iterator[Entry]:
        """A path and all below it. With `wanted`, only the entries of the nodes that it wants."""
        low = sort_key(within)
        high = low + b"\1" if within else _END

        def is_needed(child: Child, after: bytes) -> bool:
            is_in_range = sort_key(child.path) < high and after >= low
            return is_in_range and (wanted is None or wanted(child, after))

        previous = None
        for entry in self._entries(self.leaves(is_needed)):
            key = sort_key(entry.path)
            if not is_tree_path(entry.path) or (previous is not None and key <= previous):
                raise DamageError(f"the snapshot holds the wrong path {shown(entry.path)!r}")
            previous = key
            if low <= key < high:
                yield entry

    def find(self, path: bytes) -> Entry | None:
        key = sort_key(path)
        return next(self.entries(path, lambda child, _: sort_key(child.path) <= key), None)

    def chunks(self, entry: Entry) -> Iterator[Chunk]:
        """Those of a lost node come as one hole."""
        for chunk in entry.chunks:
            check_chunk(chunk)
            yield chunk
        for child, node in self._read_in_order(1, entry.lists):
            if node and sum(chunk.size for chunk in node.chunks) != child.size:
                raise DamageError(f"the chunks of {shown(entry.path)} do not add up")
            for chunk in node.chunks if node else [Chunk(child.size, None)]:
                check_chunk(chunk)
                yield chunk

    def leaves(self, wanted: Wanted) -> Iterator[Child]:
        top = self.member.top
        return self._below(self.top_level, [(Child(b"", 0, top), _END)] if top else [], wanted)

    def after(self, path: bytes) -> Iterator[tuple[int, Child] | Entry]:
        """All that follows a path: first single entries, then whole nodes with their levels."""
        key, top = sort_key(path), self.member.top
        later: list[tuple[int, Child]] = []
        child = Child(b"", 0, top) if top else None
        for level in range(self.top_level, 0, -1):
            if not child or child.size or not (node := self.read(level, [child]).get(child.ref)):
                break
            yield from (entry for entry in node.entries if sort_key(entry.path) > key)
            earlier = [each for each in node.children if sort_key(each.path) <= key]
            later[:0] = ((level - 1, each) for each in node.children[len(earlier) :])
            child = earlier[-1] if earlier else None
        yield from later

    def read(self, level: int, children: Sequence[Child]) -> dict[Ref, ListingNode]:
        repo, hash_key = self._nodes.repo, self._nodes.repo.keyring.hash_key("listing")
        found: dict[Ref, ListingNode] = {}
        damaged: dict[Ref, DamageError] = {}

        def visit(ref: Ref, cipher: AESGCM, sealed: memoryview) -> None:
            plain = self._nodes.plain(ref, cipher, sealed)
            node = decode_listing_node(hash_key, ref.id, plain)
            if node.level != level:
                raise DamageError("is a node of another level")
            found[ref] = node
            if self._on_read:
                self._on_read(ref, level, fingerprint(plain))

        def fetch(span: list[Ref]) -> None:
            self._nodes.packs.fetch(span, visit, damaged.__setitem__)

        requests = list(spans({child.ref for child in children}, size=2 * MIB, gap=_GAP))
        if len(requests) == 1:
            fetch(requests[0])
        elif requests:
            side_by_side(repo.job, "map", fetch, requests)
        for child in children:
            if child.ref in damaged:
                self._on_lost(child, damaged[child.ref])
        return found

    def _below(
        self, level: int, ranges: Iterable[tuple[Child, bytes]], wanted: Wanted
    ) -> Iterator[Child]:
        chosen = (each for each in ranges if wanted(*each))
        if level == 1:
            return (child for child, _ in chosen)
        return self._below(level - 1, self._children(level, chosen), wanted)

    def _children(
        self, level: int, ranges: Iterable[tuple[Child, bytes]]
    ) -> Iterator[tuple[Child, bytes]]:
        for batch in batched(ranges, 16):
            read = self.read(level, [child for child, _ in batch])
            for parent, end in batch:
                if node := read.get(parent.ref):
                    afters = [*(sort_key(child.path) for child in node.children[1:]), end]
                    yield from zip(node.children, afters, strict=True)

    def _entries(self, leaves: Iterable[Child]) -> Iterator[Entry]:
        """The last of a leaf is held back, since its chunk lists may follow."""
        held: Entry | None = None
        lists: list[Child] = []
        for child, node in self._read_in_order(1, leaves, skip_lists=True):
            if child.size:
                lists += [child] if held and held.path == child.path else []
            elif node and node.entries:
                if held:
                    held.lists, lists = tuple(lists), []
                    yield held
                *others, held = node.entries
                for entry in others:
                    entry.lists = ()
                    yield entry
        if held:
            held.lists = tuple(lists)
            yield held

    def _read_in_order(
        self, level: int, children: Iterable[Child], *, skip_lists: bool = False
    ) -> Iterator[tuple[Child, ListingNode | None]]:
        for batch in _growing(children, skip_lists=skip_lists):
            read = self.read(level, [child for child in batch if not (skip_lists and child.size)])
            yield from ((child, read.get(child.ref)) for child in batch)


def fingerprint(plain: bytes | memoryview) -> bytes:
    """Unlike a node's id, it covers locations and stamps."""
    return blake3(plain).digest()


def _growing(children: Iterable[Child], *, skip_lists: bool) -> Iterator[list[Child]]:
    """A reader that wants little gets it soon, and one that wants all makes few requests."""
    batch, count, most = [], 0, _FIRST_BATCH
    for child in children:
        batch.append(child)
        count += not (skip_lists and child.size)
        if count == most:
            yield batch
            batch, count, most = [], 0, min(8 * most, _MOST_AT_ONCE)
    if batch:
        yield batch

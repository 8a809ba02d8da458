"""Where two listings differ. Nodes with equal ids are passed over, and no chunk is read."""

import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from msgspec.structs import replace

from blockhaul.repository.blobs import Ref
from blockhaul.repository.listing_reader import ListingReader
from blockhaul.repository.listings import Child, Chunk, Entry, ListingNode
from blockhaul.runtime.errors import DamageError
from blockhaul.trees.base import shown, sort_key

Change = Literal["added", "removed", "modified", "metadata"]
_AT_ONCE = 64  # nodes


@dataclass(frozen=True)
class PathDiff:
    path: str
    change: Change
    """`modified` in content, kind, target or device. `metadata` if only in something else."""


class _Node(NamedTuple):
    level: int  # 0 for a leaf of chunks, whose id says all
    child: Child

    @property
    def path(self) -> bytes:
        return self.child.path

    @property
    def identity(self) -> tuple[bytes, bytes]:
        return self.child.path, self.child.ref.id


class _Side:
    """What is left of a listing, as a stack with the next path on top."""

    def __init__(self, listing: ListingReader | None) -> None:
        self._listing = listing
        self._ahead: dict[Ref, ListingNode] = {}
        self.rest: list[_Node | Entry] = []
        if listing and (top := listing.member.top):
            self.rest.append(_Node(listing.top_level, Child(b"", 0, top)))

    @property
    def level(self) -> int:
        return top.level if isinstance(top := self.rest[-1], _Node) else 0

    def open(self, other: "_Side") -> None:
        """Replace the top node with its content. Neighbours that differ too are read with it."""
        top = self.rest.pop()
        assert self._listing
        assert isinstance(top, _Node)
        if top.child.ref not in self._ahead:
            theirs = {each.identity for each in other.rest if isinstance(each, _Node)}
            near = (each for each in self.rest[-_AT_ONCE:] if isinstance(each, _Node))
            more = [n.child for n in near if n.level == top.level == 1 and n.identity not in theirs]
            self._ahead = self._listing.read(top.level, [top.child, *more])
        node = self._ahead[top.child.ref]
        self.rest += reversed(node.entries)
        self.rest += (_Node(0 if c.size else top.level - 1, c) for c in reversed(node.children))


def changed_paths(old: ListingReader | None, new: ListingReader | None) -> Iterator[PathDiff]:
    for path, group in groupby(_changes(_Side(old), _Side(new)), lambda each: each[0]):
        first, *of_lists = (change for _, change in group)
        yield PathDiff(shown(path), "modified" if of_lists and first == "metadata" else first)


def _changes(old: _Side, new: _Side) -> Iterator[tuple[bytes, Change]]:
    """In order. For a large file, one for its entry and one for each leaf of chunks."""
    while old.rest or new.rest:
        keys = {side: sort_key(side.rest[-1].path) for side in (old, new) if side.rest}
        first = [side for side, key in keys.items() if key == min(keys.values())]
        tops = [side.rest[-1] for side in first]
        match tops:
            case [_Node() as one, _Node() as other] if one.identity == other.identity:
                del old.rest[-1], new.rest[-1]
                continue
        if (highest := max(first, key=lambda side: side.level)).level:
            highest.open(new if highest is old else old)
            continue
        for side in first:
            side.rest.pop()
        match tops:
            case [Entry() as before, Entry() as after]:
                if change := _change(before, after):
                    yield after.path, change
            case [Entry() as only]:
                yield only.path, "removed" if first == [old] else "added"
            case _:
                yield tops[0].path, "modified"


def _change(old: Entry, new: Entry) -> Change | None:
    def content(entry: Entry) -> object:
        chunks = list(map(_key, entry.chunks))
        return stat.S_IFMT(entry.mode), entry.size, entry.target, entry.device, chunks

    def metadata(entry: Entry) -> object:
        return entry.mode, entry.uid, entry.gid, entry.mtime, entry.xattrs, entry.link

    if content(old) != content(new):
        return "modified"
    return "metadata" if metadata(old) != metadata(new) else None


def new_ranges(old: ListingReader | None, new: ListingReader) -> Iterator[range]:
    """Of a stream: the bytes in chunks that the old one has nowhere."""
    after, before = stream_entry(new), stream_entry(old) if old else None
    shared = _ids(after.lists) & _ids(before.lists if before else ())
    known = {_key(chunk) for _, chunk in _outside(old, before, shared)} if old and before else set()
    for offset, chunk in _outside(new, after, shared):
        if _key(chunk) not in known and (old or chunk.ref):
            yield range(offset, offset + chunk.size)


def stream_entry(listing: ListingReader) -> Entry:
    if (entry := listing.find(b"")) is None or not entry.is_whole:
        raise DamageError(f"the chunks of {listing.member.name} do not add up")
    return entry


def _outside(
    listing: ListingReader, entry: Entry, shared: set[bytes]
) -> Iterator[tuple[int, Chunk]]:
    """With their offsets, the chunks that are in none of the leaves `shared`."""
    offset = 0
    runs = [(k, tuple(run)) for k, run in groupby(entry.lists, lambda c: c.ref.id in shared)]
    for is_shared, lists in runs or [(False, ())]:
        if is_shared:
            offset += sum(child.size for child in lists)
            continue
        for chunk in listing.chunks(replace(entry, lists=lists)):
            yield offset, chunk
            offset += chunk.size


def _ids(lists: Iterable[Child]) -> set[bytes]:
    return {child.ref.id for child in lists}


def _key(chunk: Chunk) -> bytes | int:
    return chunk.ref.id if chunk.ref else chunk.size

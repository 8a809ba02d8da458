"""Kopia's objects: one content, a compressed one (`Z`), or a table of other objects (`I`).

A piece's key is the id of an object of one content, then `:` and that object's length, then `:`
and the length of the piece, which is less only at the end of a padded volume.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import msgspec

from blockhaul.importers.base import Piece
from blockhaul.importers.kopia.compression import decompress
from blockhaul.importers.kopia.contents import LARGEST_CONTENT, Contents
from blockhaul.importers.kopia.parsing import damaged, parse
from blockhaul.runtime.buffers import MIB

LARGEST_METADATA = 1024 * MIB
_DEEPEST = 8  # Kopia's own tables nest two or three deep
_DIRECT = re.compile(r"Z?D?([g-z]?)((?:[0-9a-f]{2}){16,32})")

Size = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
ObjectId = Annotated[str, msgspec.Meta(pattern=r"\A[0-9A-Za-z]{0,100}\Z")]


class _Part(msgspec.Struct, frozen=True, gc=False):
    object: ObjectId = msgspec.field(name="o", default="")
    start: Size = msgspec.field(name="s", default=0)
    length: Size = msgspec.field(name="l", default=0)


class _Table(msgspec.Struct, frozen=True):
    stream: Literal["kopia:indirect"]
    entries: list[_Part] | None = None


class Objects:
    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    def pieces(self, object_id: str, length: int, wanted: int) -> Iterator[Piece]:
        """The first `wanted` bytes of an object that must hold `length`."""
        offset = 0
        for leaf, size in self._leaves(object_id, length, 0):
            if offset >= wanted:
                return
            kept = min(size, wanted - offset)
            yield Piece(offset, kept, f"{leaf}:{size}:{kept}")
            offset += size

    def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        wanted = {}
        for piece in pieces:
            leaf, size, kept = piece.key.split(":")
            wanted[piece.key] = leaf, _content_key(leaf), int(size), int(kept)
        largest = max((size for _, _, size, _ in wanted.values()), default=0)
        stored = self._contents.read((key for _, key, _, _ in wanted.values()), largest)
        found = {
            name: _expand_exactly(leaf, stored[key], size)[:kept]
            for name, (leaf, key, size, kept) in wanted.items()
        }
        return [found[piece.key] for piece in pieces]

    def whole(self, object_id: str, limit: int = LARGEST_METADATA, depth: int = 0) -> bytes:
        """A directory, a table or a link's target."""
        if not object_id.startswith("I"):
            data = _expand(object_id, self._cached(object_id), min(limit, LARGEST_CONTENT))
            _check_size(object_id, len(data), limit)
            return data
        parts = self._table(object_id, depth)
        _check_size(object_id, sum(part.length for part in parts), limit)
        joined = bytearray()
        for part in parts:
            for leaf, size in self._leaves(part.object, part.length, depth + 1):
                joined += _expand_exactly(leaf, self._cached(leaf), size)
        return bytes(joined)

    def _cached(self, leaf: str) -> bytes:
        return self._contents.read_cached(_content_key(leaf))

    def _leaves(self, object_id: str, length: int, depth: int) -> Iterator[tuple[str, int]]:
        if not object_id.startswith("I"):
            _check_size(object_id, length, LARGEST_CONTENT)
            yield object_id, length
            return
        parts = self._table(object_id, depth)
        _check_length(object_id, sum(part.length for part in parts), length)
        for part in parts:
            yield from self._leaves(part.object, part.length, depth + 1)

    def _table(self, object_id: str, depth: int) -> list[_Part]:
        what = f"object {object_id}"
        if depth >= _DEEPEST:
            raise damaged(what, "its tables nest too deep")
        parts = parse(self.whole(object_id[1:], depth=depth + 1), _Table, what).entries or []
        end = 0
        for part in parts:
            if part.start != end:
                raise damaged(what, f"its parts do not meet at byte {end}")
            end += part.length
        return [part for part in parts if part.length]


def _content_key(leaf: str) -> bytes:
    if not (match := _DIRECT.fullmatch(leaf)):
        raise damaged(f"object {leaf!r}", "that is not an id")
    return (match[1].encode() or b"\0") + bytes.fromhex(match[2])


def _expand(leaf: str, content: bytes, limit: int) -> bytes:
    return decompress(content, limit, f"object {leaf}") if leaf.startswith("Z") else content


def _expand_exactly(leaf: str, content: bytes, length: int) -> bytes:
    data = _expand(leaf, content, length)
    _check_length(leaf, len(data), length)
    return data


def _check_size(object_id: str, size: int, limit: int) -> None:
    if size > limit:
        raise damaged(f"object {object_id}", f"{size} bytes are more than the {limit} allowed")


def _check_length(object_id: str, length: int, expected: int) -> None:
    if length != expected:
        raise damaged(f"object {object_id}", f"it holds {length} bytes instead of {expected}")

"""The shape of a tree's map, its listing: all entries in the order of their paths, as a B-tree.

A leaf holds entries, or else a part of the chunk list of the large file before it. As in a
volume's map, ids leave locations out. They leave stamps out too.
"""

from typing import Annotated

import msgspec

from blockhaul.repository.blobs import BlobId, Ref, hash_blob
from blockhaul.repository.config import MAX_BLOCK_SIZE
from blockhaul.repository.keyring import Keyring
from blockhaul.repository.sealing import decode
from blockhaul.runtime.buffers import KIB, Bytes
from blockhaul.runtime.errors import DamageError
from blockhaul.volumes.base import MAX_VOLUME_SIZE

MAX_LISTING_NODE_SIZE = 1536 * KIB
MAX_XATTR_BYTES = 1024 * KIB
MAX_LEVEL = 32
MOST_INLINE = 32  # chunks in an entry
_FIRST_BYTE = 0x94  # an array of four, where a volume's node is one of two

_Size = Annotated[int, msgspec.Meta(ge=0, le=MAX_VOLUME_SIZE)]
_Length = Annotated[int, msgspec.Meta(ge=1, le=MAX_VOLUME_SIZE)]
_Unsigned = Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]


class Chunk(msgspec.Struct, frozen=True, array_like=True, gc=False):
    size: _Length
    ref: Ref | None  # None for zeros


class Child(msgspec.Struct, frozen=True, array_like=True, gc=False):
    path: bytes  # the first that it tells of
    size: _Size  # for a leaf of chunks, their bytes; else 0
    ref: Ref


class Entry(msgspec.Struct, array_like=True, gc=False):
    path: bytes
    mode: Annotated[int, msgspec.Meta(ge=0, lt=1 << 16)]
    uid: _Unsigned
    gid: _Unsigned
    mtime: int
    size: _Size
    target: bytes
    device: Annotated[int, msgspec.Meta(ge=0)]
    xattrs: dict[bytes, bytes]
    link: bytes | None
    chunks: tuple[Chunk, ...] = ()
    stamp: bytes = b""
    lists: tuple[Child, ...] = ()
    """The leaves of a large file's chunks. It is stored empty, and readers fill it in."""

    @property
    def is_whole(self) -> bool:
        """False if a node that tells of its content is lost."""
        return self.size == sum(part.size for part in self.lists or self.chunks)


class ListingNode(msgspec.Struct, array_like=True, gc=False):
    """Only one of its lists has anything."""

    level: Annotated[int, msgspec.Meta(ge=1, le=MAX_LEVEL)]
    children: list[Child] = []
    entries: list[Entry] = []
    chunks: list[Chunk] = []

    def refs(self) -> list[Ref]:
        chunks = self.chunks or [chunk for entry in self.entries for chunk in entry.chunks]
        return [each.ref for each in self.children or chunks if each.ref]


# What an id covers. Decoding into these drops the later fields of each array.
class _HashedRef(msgspec.Struct, array_like=True, gc=False):
    id: bytes


class _HashedChunk(msgspec.Struct, array_like=True, gc=False):
    size: int
    ref: _HashedRef | None


class _HashedChild(msgspec.Struct, array_like=True, gc=False):
    path: bytes
    size: int
    ref: _HashedRef


class _HashedEntry(msgspec.Struct, array_like=True, gc=False):
    path: bytes
    mode: int
    uid: int
    gid: int
    mtime: int
    size: int
    target: bytes
    device: int
    xattrs: dict[bytes, bytes]
    link: bytes | None
    chunks: list[_HashedChunk]


_HASHED = msgspec.msgpack.Decoder(
    tuple[int, list[_HashedChild], list[_HashedEntry], list[_HashedChunk]]
)


def is_listing_node(plain: Bytes) -> bool:
    return len(plain) > 0 and plain[0] == _FIRST_BYTE


def listing_node_id(hash_key: bytes, plain: Bytes) -> BlobId:
    return hash_blob(hash_key, msgspec.msgpack.encode(_HASHED.decode(plain)))


def decode_listing_node(hash_key: bytes, node_id: BlobId, plain: Bytes) -> ListingNode:
    node = decode("is a node that", plain, ListingNode)
    try:
        if listing_node_id(hash_key, plain) != node_id:
            raise DamageError("does not match its hash")
    except msgspec.DecodeError:
        raise DamageError("is a node that is malformed") from None
    if (node.level > 1) != bool(node.children) or (
        bool(node.children) + bool(node.entries) + bool(node.chunks) != 1
    ):
        raise DamageError("is a node that is malformed")
    return node


def check_chunk(chunk: Chunk) -> None:
    if chunk.ref and chunk.size > MAX_BLOCK_SIZE:
        raise DamageError(f"a listing has a chunk of {chunk.size} bytes")


def listing_root_id(keyring: Keyring, kind: str, top: Ref | None) -> BlobId:
    return hash_blob(keyring.hash_key("listing root"), kind.encode() + (top.id if top else b""))

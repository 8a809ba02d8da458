"""The shape of a volume map: a radix tree whose level 0 is the blocks and level 1 the leaves.

Ids leave locations out, so equal content has an equal root however it was backed up. It follows
that a node's id does not name its bytes: nodes are cached and marked by location.
"""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

import msgspec

from blockhaul.repository.blobs import BlobId, Ref, hash_blob
from blockhaul.repository.keyring import Keyring
from blockhaul.repository.sealing import decode
from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import DamageError

FANOUT_BITS = 7
FANOUT = 1 << FANOUT_BITS
SLOT_MASK = FANOUT - 1
LEAF = 1

Children = dict[int, Ref]
_SLOT_BYTES = [bytes([slot]) for slot in range(FANOUT)]


class _StoredNode(msgspec.Struct, array_like=True):
    level: Annotated[int, msgspec.Meta(ge=LEAF, le=8)]
    children: dict[Annotated[int, msgspec.Meta(ge=0, lt=FANOUT)], Ref]


class Node(NamedTuple):
    ref: Ref
    children: Children


def block_count(size: int, block_size: int) -> int:
    return -(-size // block_size)


def top_level(size: int, block_size: int) -> int:
    last_block = max(block_count(size, block_size) - 1, 1)
    return -(-last_block.bit_length() // FANOUT_BITS)


def root_id(keyring: Keyring, size: int, block_size: int, top: Ref | None) -> BlobId:
    content = size.to_bytes(8) + block_size.to_bytes(4) + (top.id if top else b"")
    return hash_blob(keyring.hash_key("root"), content)


def encode_node(hash_key: bytes, level: int, children: Mapping[int, Ref]) -> tuple[BlobId, bytes]:
    node = _StoredNode(level, dict(sorted(children.items())))
    return _node_id(hash_key, node), msgspec.msgpack.encode(node)


def decode_node(hash_key: bytes, node_id: BlobId, plain: Bytes) -> tuple[int, Children]:
    """The level and the children, in the order of their slots."""
    node = decode("is a node that", plain, _StoredNode)
    if _node_id(hash_key, node) != node_id or list(node.children) != sorted(node.children):
        raise DamageError("does not match its hash")
    return node.level, node.children


def _node_id(hash_key: bytes, node: _StoredNode) -> BlobId:
    slots = b"".join([_SLOT_BYTES[slot] + ref.id for slot, ref in node.children.items()])
    return hash_blob(hash_key, bytes([node.level]) + slots)

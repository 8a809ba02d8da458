"""What a worker and its mill say to each other. Places are offsets in their shared memory."""

import msgspec

from blockhaul.repository.blobs import BlobId
from blockhaul.repository.compression import Level

LONGEST_MESSAGE = 1 << 16


class Spent(msgspec.Struct, array_like=True):
    seconds: float = 0.0
    cpu: float = 0.0


class Hash(msgspec.Struct, array_like=True, tag=0):
    key: bytes
    place: int
    length: int
    block_size: int


class Hashed(msgspec.Struct, array_like=True):
    ids: list[BlobId | None]
    """None for a block of zeros."""
    hashing: Spent


class Seal(msgspec.Struct, array_like=True, tag=1):
    """Append blocks to a pack: the first, and then as many as are sure to fit in `room`."""

    key: bytes
    nonce_prefix: bytes
    ordinal: int
    place: int
    room: int
    level: Level
    blocks: list[tuple[BlobId, int, int]]
    """Each one's id, place and length."""


class Sealed(msgspec.Struct, array_like=True):
    lengths: list[int]
    compressing: Spent
    sealing: Spent

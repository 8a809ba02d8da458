"""What a worker and its mill say to each other. Places are offsets in their shared memory."""

import socket

import msgspec

from blockhaul.repository.blobs import BlobId
from blockhaul.repository.compression import Level
from blockhaul.repository.listings import Entry
from blockhaul.trees.base import Item, Reading

_MOST_AT_ONCE = 4 << 20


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


class Gather(msgspec.Struct, array_like=True, tag=2):
    """Read small files back to back, and cut and hash them. Their root comes as a descriptor."""

    key: bytes
    seed: int
    place: int
    items: list[Item]


class Gathered(msgspec.Struct, array_like=True):
    readings: list[Reading]
    cuts: list[list[tuple[BlobId | None, int, int]]]
    reading: Spent
    hashing: Spent


class Write(msgspec.Struct, array_like=True, tag=3):
    """Make small files of data that lies back to back. Their root comes as a descriptor."""

    place: int
    entries: list[Entry]


class Written(msgspec.Struct, array_like=True):
    refusals: list[tuple[bytes, str]]
    failure: tuple[bytes, int] | None
    """A path and an errno."""
    writing: Spent


Order = Hash | Seal | Gather | Write


def send(channel: socket.socket, message: msgspec.Struct, *fds: int) -> None:
    body = msgspec.msgpack.encode(message)
    whole = len(body).to_bytes(4) + body
    sent = socket.send_fds(channel, [whole], fds) if fds else 0
    if sent < len(whole):
        channel.sendall(whole[sent:])


def receive(channel: socket.socket) -> tuple[bytes, list[int]]:
    """A message and its descriptors. ConnectionError if the other end is gone."""
    head, fds, *_ = socket.recv_fds(channel, 4, 1)
    return _rest(channel, b"", int.from_bytes(_rest(channel, head, 4))), fds


def _rest(channel: socket.socket, start: bytes, length: int) -> bytes:
    while len(start) < length:
        if not (more := channel.recv(min(length - len(start), _MOST_AT_ONCE), socket.MSG_WAITALL)):
            raise ConnectionResetError
        start += more
    return start

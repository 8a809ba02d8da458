"""The messages of the NBD protocol (fixed newstyle), each with `encode` and `decode`.

Whatever a peer sends, a decoder returns a message or raises ProtocolError.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum, IntFlag
from typing import Any, NamedTuple

from blockhaul.runtime.buffers import KIB, MIB, Bytes
from blockhaul.runtime.errors import BlockhaulError

PORT = 10809
MAX_STRING = 4096
MAX_PAYLOAD = 32 * MIB
MAX_OPTION = 64 * KIB

ALLOCATION = "base:allocation"
DIRTY_BITMAP = "qemu:dirty-bitmap:"
STATE_HOLE, STATE_ZERO = 1, 2  # of ALLOCATION; a hole need not read as zeros
STATE_DIRTY = 1

GREETING_SIZE = 18
OPTION_SIZE = 16
OPTION_REPLY_SIZE = 20
REQUEST_SIZE = 28
SIMPLE_REPLY_SIZE = 16
CHUNK_SIZE = 20

_SERVER_MAGIC, _OPTION_MAGIC = b"NBDMAGIC", b"IHAVEOPT"
_OLDSTYLE_MAGIC = (0x420281861253).to_bytes(8)
_OPTION_REPLY_MAGIC = 0x3E889045565A9
_REQUEST_MAGIC = 0x25609513
_SIMPLE_MAGIC, _CHUNK_MAGIC = 0x67446698, 0x668E33EF
_CHUNK_DONE = 1
_DATA_HEADER = struct.Struct(">IHHQIQ")


class ProtocolError(BlockhaulError):
    """The peer broke the protocol. The message says how, and reads well after its name."""


class HandshakeFlag(IntFlag):
    FIXED_NEWSTYLE = 1
    NO_ZEROES = 2


class Option(IntEnum):
    EXPORT_NAME = 1
    ABORT = 2
    LIST = 3
    STARTTLS = 5
    INFO = 6
    GO = 7
    STRUCTURED_REPLY = 8
    LIST_META_CONTEXT = 9
    SET_META_CONTEXT = 10


class Reply(IntEnum):
    ACK = 1
    SERVER = 2
    INFO = 3
    META_CONTEXT = 4
    UNSUPPORTED = 1 << 31 | 1
    POLICY = 1 << 31 | 2
    INVALID = 1 << 31 | 3
    TLS_REQUIRED = 1 << 31 | 5
    UNKNOWN_EXPORT = 1 << 31 | 6


class Info(IntEnum):
    EXPORT = 0
    NAME = 1
    BLOCK_SIZE = 3


class ExportFlag(IntFlag):
    HAS_FLAGS = 1
    READ_ONLY = 1 << 1
    FLUSH = 1 << 2
    FUA = 1 << 3
    TRIM = 1 << 5
    WRITE_ZEROES = 1 << 6
    MULTI_CONN = 1 << 8


class Command(IntEnum):
    READ = 0
    WRITE = 1
    DISCONNECT = 2
    FLUSH = 3
    TRIM = 4
    WRITE_ZEROES = 6
    BLOCK_STATUS = 7


class CommandFlag(IntEnum):  # testing an IntFlag is slow
    FUA = 1
    NO_HOLE = 1 << 1
    ONE_EXTENT = 1 << 3


class ChunkType(IntEnum):
    NONE = 0
    DATA = 1
    HOLE = 2
    BLOCK_STATUS = 5
    ERROR = 1 << 15 | 1


def unpack(layout: str, data: Bytes, what: str) -> tuple[Any, ...]:
    try:
        return struct.unpack(layout, data)
    except struct.error:
        raise ProtocolError(f"sent {what} of the wrong length") from None


def readable(text: Bytes) -> str:
    """A peer's words, made safe to print."""
    return "".join(
        c if c.isprintable() else " " for c in bytes(text[:300]).decode(errors="replace")
    )


def encode_string(text: str) -> bytes:
    data = text.encode()
    return len(data).to_bytes(4) + data


class Greeting(NamedTuple):
    flags: int

    def encode(self) -> bytes:
        return _SERVER_MAGIC + _OPTION_MAGIC + self.flags.to_bytes(2)

    @classmethod
    def decode(cls, data: Bytes) -> "Greeting":
        first, second, flags = unpack(">8s8sH", data, "a greeting")
        if first != _SERVER_MAGIC or second not in (_OPTION_MAGIC, _OLDSTYLE_MAGIC):
            raise ProtocolError("does not speak NBD")
        if second == _OLDSTYLE_MAGIC:
            raise ProtocolError("speaks only the oldstyle handshake")
        return cls(flags)


class OptionHeader(NamedTuple):
    option: int
    length: int

    def encode(self) -> bytes:
        return struct.pack(">8sII", _OPTION_MAGIC, *self)

    @classmethod
    def decode(cls, data: Bytes) -> "OptionHeader":
        magic, option, length = unpack(">8sII", data, "an option")
        if magic != _OPTION_MAGIC or length > MAX_OPTION:
            raise ProtocolError("sent a malformed option")
        return cls(option, length)


class OptionReply(NamedTuple):
    option: int
    kind: int
    length: int

    @property
    def is_error(self) -> bool:
        return bool(self.kind >> 31)

    def encode(self) -> bytes:
        return struct.pack(">QIII", _OPTION_REPLY_MAGIC, *self)

    @classmethod
    def decode(cls, data: Bytes) -> "OptionReply":
        magic, option, kind, length = unpack(">QIII", data, "a reply to an option")
        if magic != _OPTION_REPLY_MAGIC or length > MAX_OPTION:
            raise ProtocolError("sent a malformed reply to an option")
        return cls(option, kind, length)


def encode_go(export: str, wanted: Sequence[Info]) -> bytes:
    return encode_string(export) + struct.pack(f">H{len(wanted)}H", len(wanted), *wanted)


def encode_context_query(export: str, names: Sequence[str]) -> bytes:
    return encode_string(export) + len(names).to_bytes(4) + b"".join(map(encode_string, names))


class Context(NamedTuple):
    id: int
    name: str

    def encode(self) -> bytes:
        return self.id.to_bytes(4) + self.name.encode()

    @classmethod
    def decode(cls, data: Bytes) -> "Context":
        (number,) = unpack(">I", data[:4], "a context")
        return cls(number, bytes(data[4:]).decode(errors="replace"))


class ExportInfo(NamedTuple):
    size: int
    flags: int

    def encode(self) -> bytes:
        return struct.pack(">QH", *self)

    @classmethod
    def decode(cls, data: Bytes) -> "ExportInfo":
        size, flags = unpack(">QH", data, "an export's size")
        return cls(size, flags if flags & ExportFlag.HAS_FLAGS else 0)


class BlockSizes(NamedTuple):
    """The defaults hold for a server that states none."""

    minimum: int = 1
    preferred: int = 4 * KIB
    maximum: int = MAX_PAYLOAD

    def encode(self) -> bytes:
        return struct.pack(">III", *self)

    @classmethod
    def decode(cls, data: Bytes) -> "BlockSizes":
        sizes = cls(*unpack(">III", data, "block sizes"))
        if sizes.minimum.bit_count() != 1 or sizes.minimum > min(64 * KIB, sizes.maximum):
            raise ProtocolError(f"stated block sizes from {sizes.minimum} to {sizes.maximum}")
        return sizes


class Request(NamedTuple):
    flags: int
    command: int
    cookie: int
    offset: int
    length: int

    def encode(self) -> bytes:
        return struct.pack(">IHHQQI", _REQUEST_MAGIC, *self)

    @classmethod
    def decode(cls, data: Bytes) -> "Request":
        magic, *fields = unpack(">IHHQQI", data, "a request")
        if magic != _REQUEST_MAGIC:
            raise ProtocolError("sent a request with the wrong magic number")
        return cls(*fields)


def is_chunk(start: Bytes) -> bool:
    """From a reply's first 4 bytes, whether it is a Chunk. If not, it should be a SimpleReply."""
    return int.from_bytes(start[:4]) == _CHUNK_MAGIC


class SimpleReply(NamedTuple):
    error: int
    cookie: int

    def encode(self) -> bytes:
        return struct.pack(">IIQ", _SIMPLE_MAGIC, *self)

    @classmethod
    def decode(cls, data: Bytes) -> "SimpleReply":
        magic, error, cookie = unpack(">IIQ", data, "a reply")
        if magic != _SIMPLE_MAGIC:
            raise ProtocolError("sent a reply with the wrong magic number")
        return cls(error, cookie)


class Chunk(NamedTuple):
    """The header of one part of a structured reply."""

    done: bool
    kind: int
    cookie: int
    length: int

    @property
    def is_error(self) -> bool:
        return bool(self.kind >> 15)

    def encode(self) -> bytes:
        return struct.pack(">IHHQI", _CHUNK_MAGIC, *self)

    @classmethod
    def decode(cls, data: Bytes) -> "Chunk":
        magic, flags, kind, cookie, length = unpack(">IHHQI", data, "a chunk")
        if magic != _CHUNK_MAGIC:
            raise ProtocolError("sent a chunk with the wrong magic number")
        return cls(bool(flags & _CHUNK_DONE), kind, cookie, length)


def data_header(done: bool, cookie: int, offset: int, length: int) -> bytes:
    """All of a data chunk but the data."""
    return _DATA_HEADER.pack(_CHUNK_MAGIC, done, ChunkType.DATA, cookie, 8 + length, offset)


class Failure(NamedTuple):
    """The payload of an error chunk. The numbers are those of Linux's errno."""

    error: int
    message: str = ""

    def encode(self) -> bytes:
        message = self.message.encode()
        return struct.pack(">IH", self.error, len(message)) + message

    @classmethod
    def decode(cls, data: Bytes) -> "Failure":
        error, length = unpack(">IH", data[:6], "an error")
        if not error or length > len(data) - 6:
            raise ProtocolError("sent a malformed error")
        return cls(error, readable(data[6 : 6 + length]))


class Status(NamedTuple):
    """The payload of a block status chunk."""

    context: int
    runs: Sequence[tuple[int, int]]
    """The length and state of each, from the request's offset on."""

    def encode(self) -> bytes:
        return self.context.to_bytes(4) + b"".join(struct.pack(">II", *run) for run in self.runs)

    @classmethod
    def decode(cls, data: Bytes) -> "Status":
        if len(data) < 12 or len(data) % 8 != 4:
            raise ProtocolError("sent a block status of the wrong length")
        runs = list(struct.iter_unpack(">II", data[4:]))
        if not all(length for length, _ in runs):
            raise ProtocolError("sent a block status with an empty extent")
        return cls(int.from_bytes(data[:4]), runs)

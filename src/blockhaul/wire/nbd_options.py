"""A server's side of NBD's handshake, as a state machine: an option in, its replies out.

Where TLS is required, nothing is told or agreed before it has begun.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from blockhaul.runtime.buffers import Bytes
from blockhaul.wire import nbd
from blockhaul.wire.nbd import ExportFlag, HandshakeFlag, Info, Option, ProtocolError, Reply

_FLAGS = int(HandshakeFlag.FIXED_NEWSTYLE | HandshakeFlag.NO_ZEROES)
_CHANGES = ExportFlag.FLUSH | ExportFlag.FUA | ExportFlag.TRIM | ExportFlag.WRITE_ZEROES
_BARE = (Option.LIST, Option.STARTTLS, Option.STRUCTURED_REPLY)

GREETING = nbd.Greeting(_FLAGS).encode()
CLIENT_FLAGS_SIZE = 4
ALLOCATION_ID = 1


class Offer(NamedTuple):
    size: int
    read_only: bool

    def encode(self) -> bytes:
        access = ExportFlag.READ_ONLY if self.read_only else _CHANGES
        flags = ExportFlag.HAS_FLAGS | ExportFlag.MULTI_CONN | access
        return nbd.ExportInfo(self.size, flags).encode()


class Terms(NamedTuple):
    """What was agreed."""

    name: str
    size: int
    read_only: bool
    structured: bool
    has_allocation: bool


class Step(Enum):
    """What the server does once it has sent the replies, unless it has Terms."""

    READ_OPTION = auto()
    START_TLS = auto()
    CLOSE = auto()


class _RefusedError(Exception):
    def __init__(self, kind: Reply, words: str) -> None:
        self.reply = kind, words.encode()


class _Fields:
    """An option's payload, read from the front."""

    def __init__(self, data: Bytes) -> None:
        self._rest = memoryview(data)

    def number(self, size: int) -> int:
        return int.from_bytes(self._take(size))

    def string(self) -> str:
        if (length := self.number(4)) > nbd.MAX_STRING:
            raise _RefusedError(Reply.INVALID, f"a name has at most {nbd.MAX_STRING} bytes")
        return _text(self._take(length))

    def end(self) -> None:
        if self._rest:
            raise _RefusedError(Reply.INVALID, "the option is too long")

    def _take(self, length: int) -> memoryview:
        if length > len(self._rest):
            raise _RefusedError(Reply.INVALID, "the option is too short")
        taken, self._rest = self._rest[:length], self._rest[length:]
        return taken


_Replies = list[tuple[Reply, bytes]]


class Negotiation:
    """Made from the client's answer to GREETING. A lone export also goes by the empty name."""

    def __init__(self, client_flags: Bytes, offers: Mapping[str, Offer], *, tls: bool) -> None:
        (self._flags,) = nbd.unpack(">I", client_flags, "flags")
        if self._flags & ~_FLAGS:
            raise ProtocolError("does not speak NBD")
        self._offers = offers
        self._has_tls = self._awaits_tls = tls
        self._structured = False
        self._allocation_of: str | None = None

    def answer(self, option: int, payload: Bytes) -> tuple[bytes, Step | Terms]:
        if option == Option.EXPORT_NAME:
            return self._choose_by_name(_text(payload))
        try:
            replies, step = self._consider(option, _Fields(payload))
            replies.append((Reply.ACK, b""))
        except _RefusedError as refusal:
            replies, step = [refusal.reply], Step.READ_OPTION
        encoded = (nbd.OptionReply(option, kind, len(b)).encode() + b for kind, b in replies)
        return b"".join(encoded), step

    def _consider(self, option: int, fields: _Fields) -> tuple[_Replies, Step | Terms]:
        if self._awaits_tls and option not in (Option.STARTTLS, Option.ABORT):
            raise _RefusedError(Reply.TLS_REQUIRED, "this server requires TLS")
        if option in _BARE:
            fields.end()
        match option:
            case Option.ABORT:
                return [], Step.CLOSE
            case Option.STARTTLS:
                if not self._has_tls:
                    raise _RefusedError(Reply.POLICY, "this server was given no certificates")
                if not self._awaits_tls:
                    raise _RefusedError(Reply.INVALID, "TLS has begun already")
                self._awaits_tls = False
                return [], Step.START_TLS
            case Option.LIST:
                names = map(nbd.encode_string, self._offers)
                return [(Reply.SERVER, name) for name in names], Step.READ_OPTION
            case Option.STRUCTURED_REPLY:
                self._structured = True
                return [], Step.READ_OPTION
            case Option.LIST_META_CONTEXT:
                return self._list_contexts(fields), Step.READ_OPTION
            case Option.SET_META_CONTEXT:
                return self._set_contexts(fields), Step.READ_OPTION
            case Option.INFO | Option.GO:
                name, replies = self._describe(fields)
                return replies, self._terms(name) if option == Option.GO else Step.READ_OPTION
        raise _RefusedError(Reply.UNSUPPORTED, "this server lacks that option")

    def _choose_by_name(self, asked: str) -> tuple[bytes, Terms]:
        """The old way, which has no reply for a refusal."""
        if self._awaits_tls:
            raise ProtocolError("asked for an export without TLS")
        try:
            name = self._find(asked)
        except _RefusedError:
            raise ProtocolError(f"asked for {asked!r:.80}, which is not exported") from None
        padding = bytes(0 if self._flags & HandshakeFlag.NO_ZEROES else 124)
        return self._offers[name].encode() + padding, self._terms(name)

    def _describe(self, fields: _Fields) -> tuple[str, _Replies]:
        asked = fields.string()
        wanted = {fields.number(2) for _ in range(fields.number(2))}
        fields.end()
        name = self._find(asked)
        facts = {
            Info.EXPORT: self._offers[name].encode(),
            Info.BLOCK_SIZE: nbd.BlockSizes().encode(),
        }
        if Info.NAME in wanted:
            facts[Info.NAME] = name.encode()
        return name, [(Reply.INFO, kind.to_bytes(2) + fact) for kind, fact in facts.items()]

    def _list_contexts(self, fields: _Fields) -> _Replies:
        _, queries = self._queries(fields)
        if queries and queries.isdisjoint({"base:", nbd.ALLOCATION}):
            return []
        return [(Reply.META_CONTEXT, nbd.Context(0, nbd.ALLOCATION).encode())]

    def _set_contexts(self, fields: _Fields) -> _Replies:
        self._allocation_of = None  # even if this fails
        if not self._structured:
            raise _RefusedError(Reply.INVALID, "ask for structured replies first")
        name, queries = self._queries(fields)
        if nbd.ALLOCATION not in queries:
            return []
        self._allocation_of = name
        return [(Reply.META_CONTEXT, nbd.Context(ALLOCATION_ID, nbd.ALLOCATION).encode())]

    def _queries(self, fields: _Fields) -> tuple[str, set[str]]:
        asked = fields.string()
        queries = {fields.string() for _ in range(fields.number(4))}
        fields.end()
        return self._find(asked), queries

    def _find(self, asked: str) -> str:
        if asked in self._offers:
            return asked
        if not asked and len(self._offers) == 1:
            return next(iter(self._offers))
        raise _RefusedError(Reply.UNKNOWN_EXPORT, "there is no export of that name")

    def _terms(self, name: str) -> Terms:
        return Terms(name, *self._offers[name], self._structured, self._allocation_of == name)


def _text(data: Bytes) -> str:
    return bytes(data).decode(errors="surrogateescape")

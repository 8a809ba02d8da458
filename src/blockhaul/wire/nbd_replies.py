"""A client's side of NBD's transmission phase, as a state machine.

It hands out the buffer that the next bytes from the server belong in, so data lands in the
caller's own. A read succeeds only if its chunks cover its range exactly once.
"""

from collections.abc import Collection, Generator, Sequence
from dataclasses import dataclass, field
from itertools import count

from blockhaul.runtime.buffers import fill_zeros
from blockhaul.wire import nbd
from blockhaul.wire.nbd import ChunkType, Command, ProtocolError

_MAX_CHUNKS = 1 << 16


@dataclass(eq=False)
class Exchange:
    """A request, and what has come of its reply."""

    command: Command
    offset: int = 0
    length: int = 0
    buffer: memoryview = field(default=memoryview(b""))  # to read into or write from
    failure: nbd.Failure | None = None
    status: dict[int, Sequence[tuple[int, int]]] = field(default_factory=dict)  # by context
    parts: list[tuple[int, int]] = field(default_factory=list)  # of the buffer, that were filled
    chunks: int = 0


class Replies:
    """One thread may call `request` while another runs `next_reply`."""

    def __init__(self, *, structured: bool, contexts: Collection[int]) -> None:
        self._structured = structured
        self._contexts = frozenset(contexts)
        self._cookies = count(1)
        self._open: dict[int, Exchange] = {}
        self._header = memoryview(bytearray(nbd.CHUNK_SIZE))

    def request(self, exchange: Exchange) -> bytes:
        """The bytes to send. The buffer of a write follows them."""
        cookie = next(self._cookies)
        self._open[cookie] = exchange
        return nbd.Request(0, exchange.command, cookie, exchange.offset, exchange.length).encode()

    def next_reply(self) -> Generator[memoryview, None, Exchange]:
        """Fill each buffer that this yields. It returns the first exchange to be complete."""
        header = self._header
        while True:
            yield header[: nbd.SIMPLE_REPLY_SIZE]
            if not nbd.is_chunk(header):
                reply = nbd.SimpleReply.decode(header[: nbd.SIMPLE_REPLY_SIZE])
                yield from self._simple(self._find(reply.cookie), reply.error)
                return self._open.pop(reply.cookie)
            if not self._structured:
                raise ProtocolError("sent a structured reply, which was not agreed")
            yield header[nbd.SIMPLE_REPLY_SIZE :]
            chunk = nbd.Chunk.decode(header)
            yield from self._chunk(exchange := self._find(chunk.cookie), chunk)
            if chunk.done:
                self._check_complete(exchange)
                return self._open.pop(chunk.cookie)

    def _find(self, cookie: int) -> Exchange:
        if cookie not in self._open:
            raise ProtocolError("answered a request that was not made")
        return self._open[cookie]

    def _simple(self, exchange: Exchange, error: int) -> Generator[memoryview, None, None]:
        has_payload = exchange.command in (Command.READ, Command.BLOCK_STATUS)
        if exchange.chunks or (has_payload and self._structured and not error):
            raise ProtocolError("sent a simple reply in place of a structured one")
        if error:
            exchange.failure = nbd.Failure(error)
        elif exchange.command == Command.READ:
            yield exchange.buffer

    def _chunk(self, exchange: Exchange, chunk: nbd.Chunk) -> Generator[memoryview, None, None]:
        exchange.chunks += 1
        kind, length, command = chunk.kind, chunk.length, exchange.command
        if exchange.chunks > _MAX_CHUNKS:
            raise ProtocolError(f"sent a reply of over {_MAX_CHUNKS} chunks")
        if (command, kind) == (Command.READ, ChunkType.DATA) and length > 8:
            yield (offset := self._header[:8])
            yield _part(exchange, int.from_bytes(offset), length - 8)
        elif (command, kind, length) == (Command.READ, ChunkType.HOLE, 12):
            yield (hole := self._header[:12])
            fill_zeros(_part(exchange, int.from_bytes(hole[:8]), int.from_bytes(hole[8:])))
        elif (command, kind) == (Command.BLOCK_STATUS, ChunkType.BLOCK_STATUS):
            yield (payload := _payload(length, nbd.MAX_PAYLOAD))
            context, runs = nbd.Status.decode(payload)
            if context not in self._contexts or context in exchange.status:
                raise ProtocolError("sent a block status for the wrong context")
            exchange.status[context] = runs
        elif chunk.is_error:
            yield (payload := _payload(length, nbd.MAX_OPTION))
            exchange.failure = exchange.failure or nbd.Failure.decode(payload)
        elif (kind, length, chunk.done) != (ChunkType.NONE, 0, True):
            raise ProtocolError(f"sent a chunk of type {kind} and {length} bytes out of place")

    def _check_complete(self, exchange: Exchange) -> None:
        if exchange.failure:
            return
        if exchange.command == Command.BLOCK_STATUS and exchange.status.keys() != self._contexts:
            raise ProtocolError("left a context out of a block status")
        if exchange.command == Command.READ:
            reached = 0
            for start, end in [*sorted(exchange.parts), (exchange.length, 0)]:
                if start != reached:
                    raise ProtocolError("answered a read with a gap or an overlap")
                reached = end


def _part(exchange: Exchange, offset: int, length: int) -> memoryview:
    start = offset - exchange.offset
    if not 0 <= start < start + length <= exchange.length:
        raise ProtocolError("answered a read with bytes outside its range")
    exchange.parts.append((start, start + length))
    return exchange.buffer[start : start + length]


def _payload(length: int, limit: int) -> memoryview:
    if length > limit:
        raise ProtocolError(f"sent a chunk of {length} bytes")
    return memoryview(bytearray(length))

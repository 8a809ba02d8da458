"""A server's side of NBD's transmission phase: which requests stand, and the bytes of replies."""

import errno
from collections.abc import Iterable

from blockhaul.wire import nbd
from blockhaul.wire.nbd import ChunkType, Command, CommandFlag, Failure, ProtocolError, Request
from blockhaul.wire.nbd_options import ALLOCATION_ID, Terms

MAX_RUNS = 8192
"""In one block status. The client asks again for the rest."""

_FLAGS: dict[int, int] = {
    Command.READ: CommandFlag.FUA,
    Command.WRITE: CommandFlag.FUA,
    Command.FLUSH: CommandFlag.FUA,
    Command.TRIM: CommandFlag.FUA,
    Command.WRITE_ZEROES: CommandFlag.FUA | CommandFlag.NO_HOLE,
    Command.BLOCK_STATUS: CommandFlag.FUA | CommandFlag.ONE_EXTENT,
}
_TRANSFERS = frozenset({Command.READ, Command.WRITE})
_WRITES = frozenset({Command.WRITE, Command.WRITE_ZEROES})
_CHANGES = _WRITES | {Command.TRIM}
_CHUNKED = frozenset({Command.READ, Command.BLOCK_STATUS})
_NOTHING = nbd.STATE_HOLE | nbd.STATE_ZERO


def refusal(request: Request, terms: Terms) -> Failure | None:
    """Why a request may not reach the disk. ProtocolError if the connection should end."""
    flags, command, _, offset, length = request
    if length > nbd.MAX_PAYLOAD and command in _TRANSFERS:
        raise ProtocolError(f"asked to move {length} bytes at once; the limit is {nbd.MAX_PAYLOAD}")
    if command not in _FLAGS or flags & ~_FLAGS[command]:
        return Failure(errno.EINVAL, "this server lacks that command or flag")
    if command == Command.FLUSH:
        return None
    if terms.read_only and command in _CHANGES:
        return Failure(errno.EPERM, "the export is read-only")
    if offset + length > terms.size:
        code = errno.ENOSPC if command in _WRITES else errno.EINVAL
        return Failure(code, "the range goes past the end of the export")
    if not length:
        return Failure(errno.EINVAL, "the range is empty")
    if command == Command.BLOCK_STATUS and not terms.has_allocation:
        return Failure(errno.EINVAL, f"{nbd.ALLOCATION} was not chosen for this export")
    return None


def done_reply(request: Request) -> bytes:
    return nbd.SimpleReply(0, request.cookie).encode()


def failure_reply(request: Request, terms: Terms, failure: Failure) -> bytes:
    if terms.structured and request.command in _CHUNKED:
        return _last_chunk(request, ChunkType.ERROR, failure.encode())
    return nbd.SimpleReply(failure.error, request.cookie).encode()


def read_header(request: Request, terms: Terms, start: int, length: int) -> bytes:
    """What goes before the part of a read that begins `start` bytes into it."""
    if terms.structured:
        is_last = start + length == request.length
        return nbd.data_header(is_last, request.cookie, request.offset + start, length)
    return b"" if start else done_reply(request)


def status_reply(request: Request, data: Iterable[tuple[int, int]]) -> bytes:
    """From the offsets and lengths of the data in its range, of which few may be looked at."""
    most = 1 if request.flags & CommandFlag.ONE_EXTENT else MAX_RUNS
    runs: list[tuple[int, int]] = []
    position, end = request.offset, request.offset + request.length
    for offset, length in data:
        for stop, state in ((min(offset, end), _NOTHING), (min(offset + length, end), 0)):
            if stop > position:
                joined = runs.pop()[0] if runs and runs[-1][1] == state else 0
                runs.append((joined + stop - position, state))
                position = stop
        if len(runs) > most:
            break
    else:
        if position < end:
            joined = runs.pop()[0] if runs and runs[-1][1] == _NOTHING else 0
            runs.append((joined + end - position, _NOTHING))
    status = nbd.Status(ALLOCATION_ID, runs[:most])
    return _last_chunk(request, ChunkType.BLOCK_STATUS, status.encode())


def _last_chunk(request: Request, kind: ChunkType, payload: bytes) -> bytes:
    return nbd.Chunk(True, kind, request.cookie, len(payload)).encode() + payload

"""Serving one client's requests.

The thread that receives answers reads, and small writes, of what is in memory, since a hand-over
would cost more than they do. The rest goes to workers, and is answered in any order. A long
transfer moves in pieces, so a client's numbers decide no buffer's size.
"""

import contextlib
import errno
from collections.abc import Callable, Iterator

from blockhaul.export.disk import Disk
from blockhaul.export.failures import failure_text, is_full
from blockhaul.export.nbd.stream import Stream
from blockhaul.export.nbd.workers import Workers
from blockhaul.export.request_buffers import Buffers
from blockhaul.runtime.buffers import KIB, MIB, fill_zeros
from blockhaul.runtime.errors import BlockhaulError
from blockhaul.wire import nbd_requests as replies
from blockhaul.wire.nbd import REQUEST_SIZE, Command, CommandFlag, Failure, Request
from blockhaul.wire.nbd_options import Terms

_CHUNK = MIB
_PIECE = 4 * MIB  # of a write or a simple reply, which are best not split
_BATCH = 32 * KIB  # small replies leave together


class Connection:
    def __init__(
        self,
        stream: Stream,
        disk: Disk,
        terms: Terms,
        buffers: Buffers,
        warn: Callable[[str], None],
    ) -> None:
        self._stream = stream
        self._disk = disk
        self._terms = terms
        self._warn = warn
        self._workers = Workers(self._serve, buffers)
        self._batch = memoryview(bytearray(2 * _BATCH + KIB))
        self._batched = 0
        self._fault: BaseException | None = None

    def run(self) -> None:
        """Until the client says goodbye, or it raises why not. No request outlives it."""
        try:
            self._receive()
        except BaseException as error:
            self._end(error)
        self._workers.close()
        if self._fault:
            try:
                raise self._fault
            finally:
                self._fault = None  # a cycle through its traceback would keep the buffers

    def _end(self, error: BaseException) -> None:
        # A failed send wakes the other threads, which then think that the client has left.
        if self._fault is None or isinstance(self._fault, ConnectionError):
            self._fault = error
        self._stream.shut_down()

    def _receive(self) -> None:
        stream = self._stream
        while self._fault is None:
            if self._batched >= _BATCH or not stream.has(REQUEST_SIZE):
                self._send_batch()
                stream.wait()
            request = Request.decode(stream.take(REQUEST_SIZE))
            failure = replies.refusal(request, self._terms)
            if request.command == Command.READ and not failure:
                self._begin_read(request)
                continue
            is_small = request.length <= _BATCH
            if request.command == Command.WRITE and is_small and not (failure or request.flags):
                self._begin_small_write(request)
                continue
            self._send_batch()
            if request.command == Command.DISCONNECT:
                return
            if request.command == Command.WRITE:
                self._begin_write(request, failure)
            elif failure:
                stream.send(replies.failure_reply(request, self._terms, failure))
            else:
                size = min(request.length, _CHUNK) if request.flags & CommandFlag.NO_HOLE else 0
                self._workers.submit(request, self._workers.take(size))

    def _begin_read(self, request: Request) -> None:
        length = request.length
        if length <= _BATCH:
            head = replies.read_header(request, self._terms, 0, length)
            start = self._batched + len(head)
            if _at_once(self._disk.read_at_once, self._batch[start : start + length], request):
                self._batch[self._batched : start] = head
                self._batched = start + length
                return
        self._send_batch()
        buffer = self._workers.take(min(length, _CHUNK if self._terms.structured else _PIECE))
        if _BATCH < length == len(buffer) and _at_once(self._disk.read_at_once, buffer, request):
            self._stream.send(replies.read_header(request, self._terms, 0, length), buffer)
            self._workers.give(buffer)
        else:
            self._workers.submit(request, buffer)

    def _begin_small_write(self, request: Request) -> None:
        if not self._stream.has(request.length):
            self._send_batch()
        data = self._stream.take(request.length)
        if _at_once(self._disk.write_at_once, data, request):
            reply = replies.done_reply(request)
            self._batch[self._batched : self._batched + len(reply)] = reply
            self._batched += len(reply)
            return
        self._send_batch()
        buffer = self._workers.take(len(data))
        buffer[:] = data
        self._workers.submit(request, buffer)

    def _send_batch(self) -> None:
        if self._batched:
            self._stream.send(self._batch[: self._batched])
            self._batched = 0

    def _begin_write(self, request: Request, failure: Failure | None) -> None:
        buffer = self._workers.take(min(request.length, _PIECE))
        if request.length <= _PIECE and not failure:
            self._stream.fill(buffer)
            self._workers.submit(request, buffer)
            return
        for start, piece in _pieces(request, buffer):
            self._stream.fill(piece)  # even if it is refused, to find the next request
            try:
                if not failure:
                    self._disk.write(piece, request.offset + start)
            except Exception as error:
                failure = self._failure(request, error)
        self._workers.give(buffer)
        if failure:
            self._stream.send(replies.failure_reply(request, self._terms, failure))
        else:  # all that is left is FUA, and the reply
            self._workers.submit(request, self._workers.take(0))

    def _serve(self, request: Request, buffer: memoryview) -> None:
        if self._fault:
            return
        try:
            if request.command == Command.READ:
                self._read(request, buffer)
            else:
                self._stream.send(self._reply_to(request, buffer))
        except BaseException as error:
            self._end(error)

    def _read(self, request: Request, buffer: memoryview) -> None:
        terms = self._terms
        is_split_simple = request.length > len(buffer) and not terms.structured
        with self._stream.sending if is_split_simple else contextlib.nullcontext():
            for start, piece in _pieces(request, buffer):
                try:
                    self._disk.read_into(piece, request.offset + start)
                except Exception as error:
                    failure = self._failure(request, error)
                    if start and is_split_simple:
                        self._stream.shut_down()
                        raise BlockhaulError("a simple reply cannot fail once begun") from None
                    self._stream.send(replies.failure_reply(request, terms, failure))
                    return
                self._stream.send(replies.read_header(request, terms, start, len(piece)), piece)

    def _reply_to(self, request: Request, buffer: memoryview) -> bytes:
        try:
            return self._carry_out(request, buffer)
        except Exception as error:
            return replies.failure_reply(request, self._terms, self._failure(request, error))

    def _carry_out(self, request: Request, buffer: memoryview) -> bytes:
        flags, command, _, offset, length = request
        disk = self._disk
        if command == Command.BLOCK_STATUS:
            return replies.status_reply(request, disk.extents(offset, length))
        if command == Command.WRITE:
            if buffer:
                disk.write(buffer, offset)
        elif flags & CommandFlag.NO_HOLE:
            fill_zeros(buffer)
            for start, piece in _pieces(request, buffer):
                if self._fault:
                    return b""
                disk.write(piece, offset + start)
        elif command != Command.FLUSH:
            disk.zero(offset, length)
        if (command == Command.FLUSH or flags & CommandFlag.FUA) and not self._terms.read_only:
            disk.flush()
        return replies.done_reply(request)

    def _failure(self, request: Request, error: Exception) -> Failure:
        length = request.length * (request.command != Command.FLUSH)
        self._warn(failure_text(Command(request.command).name, request.offset, length, error))
        code = errno.ENOSPC if is_full(error) else errno.EIO  # on ENOSPC, QEMU pauses its guest
        return Failure(code, "see the server's messages")


def _at_once(
    attempt: Callable[[memoryview, int], bool], data: memoryview, request: Request
) -> bool:
    try:
        return attempt(data, request.offset)
    except Exception:  # a worker tries again, and reports it
        return False


def _pieces(request: Request, buffer: memoryview) -> Iterator[tuple[int, memoryview]]:
    for start in range(0, request.length, len(buffer) or 1):
        yield start, buffer[: request.length - start]

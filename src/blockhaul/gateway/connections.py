"""Accepting connections, up to a limit, and dropping those that say nothing.

At the limit the one that has been idle longest makes way. If none is idle, new ones wait in the
kernel's queue, where they cost the process nothing.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
import time
from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from blockhaul.gateway import tls
from blockhaul.runtime.buffers import KIB
from blockhaul.runtime.watched import Watched

_Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]
_Connection = web.RequestHandler

_TICK = 0.1
_IDLE_ENOUGH = 0.5  # before that, its request or the end of its reply may be on the way
_SLOW_HANDSHAKE = 3.0
_LARGEST_HEAD = 32 * KIB
_MOST_PIPELINED = 4
_TCP_NOTSENT_LOWAT = 25  # portable builds of Python lack the name
_MOST_UNSENT = 256 * KIB  # in the kernel; with more, a slow download would look like a stalled one

# What aiohttp would log is a client's malformed HTTP, with its headers and a traceback.
_SILENT = logging.Logger("blockhaul.gateway", logging.CRITICAL + 1)


class _Frugal(web.RequestHandler):
    """aiohttp would hold 32 pipelined requests, each with all the headers that it allows."""

    def __init__(self, server: web.Server, timeout: float) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            logger=_SILENT,
            access_log=_SILENT,
            auto_decompress=False,
            read_bufsize=64 * KIB,
            max_line_size=12 * KIB,
            max_field_size=4 * KIB,
            max_headers=64,
            # A refused body is read and dropped, since many clients read no reply until it is sent.
            lingering_time=timeout,
        )
        # Nothing more is read while a request waits for the one before it.
        self._max_msg_queue_size, self._msg_queue_resume_size = 1, 0
        self._newest_body: StreamReader = EMPTY_PAYLOAD
        self._unfinished_head = 0

    def data_received(self, data: bytes) -> None:
        waiting, is_head = len(self._messages), self._newest_body.is_eof()
        super().data_received(data)
        self._unfinished_head += len(data) * is_head
        largest = self._unfinished_head
        if arrived := list(self._messages)[waiting:]:
            self._newest_body, self._unfinished_head = arrived[-1][1], 0
            largest = max(_size_of(message) for message, _ in arrived)
        if self.transport and (largest > _LARGEST_HEAD or len(self._messages) > _MOST_PIPELINED):
            self._messages.clear()
            self.transport.abort()


def _size_of(message: object) -> int:
    return sum(len(name) + len(value) for name, value in getattr(message, "raw_headers", ()))


class Connections(web.Server):
    def __init__(self, handler: _Handler, limit: int, timeout: float) -> None:
        super().__init__(self._handle)
        self._handler = handler
        self._limit = limit
        self._timeout = timeout
        self._open: dict[_Connection, asyncio.Transport] = {}
        self._idle_since: dict[_Connection, float] = {}  # oldest first
        self._handshakes: dict[asyncio.Task[None], float] = {}  # since when, oldest first
        self.busy = 0

    def __call__(self) -> _Connection:
        return _Frugal(self, self._timeout)

    @property
    def count(self) -> int:
        return len(self._open) + len(self._handshakes)

    def connection_made(self, handler: _Connection, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        tls.limit_queues(transport)
        self._open[handler], self._idle_since[handler] = transport, time.monotonic()

    def connection_lost(self, handler: _Connection, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        self._open.pop(handler, None)
        self._idle_since.pop(handler, None)

    async def accept(
        self, listener: socket.socket, certificate: Watched[ssl.SSLContext] | None = None
    ) -> None:
        while True:
            while self.count >= self._limit and not self._make_way():
                await asyncio.sleep(_TICK / 10)
            try:
                client = await _next_client(listener)
            except OSError:  # the client has left, or descriptors have run out
                await asyncio.sleep(_TICK)
                continue
            task = asyncio.create_task(
                self._connect(client, certificate.value if certificate else None)
            )
            self._handshakes[task] = time.monotonic()
            task.add_done_callback(self._handshakes.pop)

    async def drop_silent(self) -> None:
        """Whether between requests or within their headers."""
        while True:
            await asyncio.sleep(min(1.0, self._timeout / 4))
            await asyncio.sleep(_TICK / 10)  # if this process was held up, it reads first
            self._drop_idle(self._timeout)

    async def drain(self) -> None:
        while self.busy or self.count:
            self._drop_idle(_IDLE_ENOUGH)
            await asyncio.sleep(_TICK)

    def _make_way(self) -> bool:
        """Whether there is room now. A handshake that is cancelled takes a moment to end."""
        oldest = next(iter(self._handshakes), None)
        if oldest and self._handshakes[oldest] < time.monotonic() - _SLOW_HANDSHAKE:
            oldest.cancel()
            return False
        return bool(self._drop_idle(_IDLE_ENOUGH, most=1))

    async def _connect(self, client: socket.socket, context: ssl.SSLContext | None) -> None:
        with contextlib.suppress(OSError):
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MOST_UNSENT)
        try:
            if context:
                await tls.accept(client, self(), context, self._timeout)
            else:
                await asyncio.get_running_loop().connect_accepted_socket(self, client)
        except OSError:
            client.close()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        connection = request.protocol
        self._idle_since.pop(connection, None)
        self.busy += 1
        try:
            return await self._handler(request)
        finally:
            self.busy -= 1
            if connection in self._open:
                self._idle_since[connection] = time.monotonic()

    def _drop_idle(self, seconds: float, most: int | None = None) -> int:
        dropped, latest = 0, time.monotonic() - seconds
        while self._idle_since and dropped != most:
            connection, since = next(iter(self._idle_since.items()))
            if since > latest:
                break
            del self._idle_since[connection]
            self._open.pop(connection).abort()
            dropped += 1
        return dropped


async def _next_client(listener: socket.socket) -> socket.socket:
    """One that waits is taken at once: under load, a turn of the loop for each is far too slow."""
    try:
        client, _ = listener.accept()
    except BlockingIOError:
        client, _ = await asyncio.get_running_loop().sock_accept(listener)
    client.setblocking(False)
    return client

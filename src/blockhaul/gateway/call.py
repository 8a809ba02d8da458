"""One request and its reply. No wait for the client is without a deadline."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Mapping

from aiohttp import web
from aiohttp.http import HttpProcessingError

from blockhaul.gateway import tls
from blockhaul.gateway.refusals import S3Error
from blockhaul.runtime.buffers import KIB

_SLOWEST_UPLOAD = KIB  # bytes a second
_SENT_AT_ONCE = 256 * KIB


class Call:
    """Its attributes are what the access log and the metrics tell of it."""

    def __init__(
        self, request: web.BaseRequest, timeout: float, is_last: Callable[[], bool]
    ) -> None:
        self.began = time.monotonic()
        self.method = request.method
        self.target = request.raw_path
        self.peer = request.remote or ""
        self.headers: dict[str, str] = {}
        for spelled, value in request.headers.items():
            name = spelled.lower()
            self.headers[name] = f"{self.headers[name]},{value}" if name in self.headers else value
        self.tenant = self.key = self.code = ""
        self.is_from_a_sibling = False
        self.operation = "other"
        self.transport = "http"
        self.received = self.sent = 0
        self.response = web.StreamResponse(status=499)  # until it is answered, the client has left
        self._request = request
        self._timeout = self._allowance = timeout
        self._is_last = is_last
        self._awaits_go_ahead = self.headers.get("expect", "").lower() == "100-continue"

    @property
    def has_body(self) -> bool:
        return self.headers.get("content-length", "0") != "0" or "transfer-encoding" in self.headers

    async def receive(self) -> bytes:
        """The next part of the body, which is empty only at its end."""
        began, data = time.monotonic(), b""
        try:
            async with asyncio.timeout(self._allowance):
                if self._awaits_go_ahead:
                    self._awaits_go_ahead = False
                    await self._request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                while not (data or self._request.content.at_eof()):
                    data, _ = await self._request.content.readchunk()
        except TimeoutError:
            raise S3Error("RequestTimeout", "the body stalled, or came at under 1 KiB/s") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise S3Error("IncompleteBody", "the body's HTTP framing is malformed") from None
        except OSError:
            raise ConnectionError from None
        earned = len(data) / _SLOWEST_UPLOAD - (time.monotonic() - began)
        self._allowance = min(self._timeout, self._allowance + earned)
        return data

    async def reply(
        self, status: int, headers: Mapping[str, str] | None = None, body: bytes = b""
    ) -> None:
        kind = {"content-type": "application/xml"} if body else {}
        await self.begin(status, {**kind, **(headers or {})}, len(body))
        if self.method != "HEAD":
            await self.send(memoryview(body))
        await self.end()

    async def begin(self, status: int, headers: Mapping[str, str], length: int) -> None:
        self.response = web.StreamResponse(status=status, headers=headers)
        self.response.headers["Server"] = "blockhaul"
        if status not in (204, 304):
            self.response.content_length = length
        unsure_of_the_body = self._awaits_go_ahead and self.has_body
        if (
            unsure_of_the_body
            or self.code in ("RequestTimeout", "IncompleteBody")
            or self._is_last()
        ):
            self.response.force_close()
        async with self._sending():
            await self.response.prepare(self._request)

    async def send(self, data: memoryview) -> None:
        step = tls.PIECE_SIZE if self._request.secure else _SENT_AT_ONCE
        for start in range(0, len(data), step):
            async with self._sending():
                # A copy, since the transport keeps what it could not send, and buffers are reused.
                await self.response.write(bytes(data[start : start + step]))

    async def end(self) -> None:
        async with self._sending():
            await self.response.write_eof()

    def abort(self) -> None:
        """The only way to tell a client that a reply which has begun is not whole."""
        if transport := self._request.transport:
            transport.abort()

    @contextlib.asynccontextmanager
    async def _sending(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._timeout):
                yield
        except OSError:  # which a time-out is too
            raise ConnectionError from None

"""Where the content of a put comes from: the request's body, however it is framed."""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping

from blockhaul.gateway.call import Call
from blockhaul.gateway.checksums import check_payload_hash
from blockhaul.gateway.chunked import ChunkDecoder
from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.signatures import PAYLOAD_HASH, Signed
from blockhaul.runtime.buffers import MIB

_IS_SIGNED = {
    "STREAMING-UNSIGNED-PAYLOAD-TRAILER": False,
    "STREAMING-AWS4-HMAC-SHA256-PAYLOAD": True,
    "STREAMING-AWS4-HMAC-SHA256-PAYLOAD-TRAILER": True,
}


class Content(ABC):
    size: int
    piece_size = MIB

    @abstractmethod
    async def fill(self, buffer: memoryview) -> None:
        """With the next bytes, wholly or it raises."""

    async def finish(self) -> Mapping[str, str]:
        """After the last byte. Returns the trailer."""
        return {}


class Body(Content):
    def __init__(self, call: Call, signed: Signed) -> None:
        self._call = call
        self._pieces: deque[memoryview] = deque()
        self._decoder = None
        form = call.headers[PAYLOAD_HASH]
        if form in _IS_SIGNED:
            self.size = _length(call, "x-amz-decoded-content-length")
            self._decoder = ChunkDecoder(self.size, signed if _IS_SIGNED[form] else None)
            return
        check_payload_hash(form)
        if "aws-chunked" in call.headers.get("content-encoding", "").lower():
            # Else the framing would be stored as if it were content.
            raise S3Error("InvalidRequest", f"an aws-chunked body must say so in {PAYLOAD_HASH}")
        self.size = _length(call, "content-length")

    async def fill(self, buffer: memoryview) -> None:
        filled = 0
        while filled < len(buffer):
            while not self._pieces:
                if not await self._receive():
                    raise S3Error("IncompleteBody", "the body is shorter than was announced")
            piece = self._pieces.popleft()
            if len(piece) > (room := len(buffer) - filled):
                self._pieces.appendleft(piece[room:])
                piece = piece[:room]
            buffer[filled : filled + len(piece)] = piece
            filled += len(piece)

    async def finish(self) -> Mapping[str, str]:
        while not self._pieces and await self._receive():
            pass
        if self._pieces:
            raise S3Error("IncompleteBody", "the body is longer than was announced")
        return self._decoder.finish() if self._decoder else {}

    async def _receive(self) -> bool:
        if data := await self._call.receive():
            self._pieces.extend(self._decoder.feed(data) if self._decoder else [memoryview(data)])
        return bool(data)


def _length(call: Call, header: str) -> int:
    if not re.fullmatch("[0-9]{1,19}", text := call.headers.get(header, "")):
        raise S3Error("MissingContentLength", f"a put must give its size in {header}")
    return int(text)

"""The aws-chunked framing of an upload, signed or not, with its trailer. It does no I/O."""

import hashlib
import hmac
import re
from collections.abc import Callable, Iterator

from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.signatures import Signed

SMALLEST_CHUNK = 8192  # but for the last, as on AWS
_LONGEST_LINE = 256
_MOST_TRAILER_LINES = 8
_CHUNK_HEAD = re.compile(r"([0-9a-fA-F]{1,16})(?:;chunk-signature=([0-9a-f]{64}))?")
_TRAILER_SIGNATURE = "x-amz-trailer-signature"


class ChunkDecoder:
    """What `feed` yields is not to be trusted until `finish` has returned."""

    def __init__(self, size: int, signed: Signed | None) -> None:
        """`size` is that of the content. With `signed`, every chunk must be."""
        self._unannounced = size
        self._signed = signed
        self._previous = signed.signature if signed else ""
        self._claimed = ""
        self._hash = hashlib.sha256()
        self._left_of_chunk = 0
        self._line = b""
        self._on_line: Callable[[str], None] = self._chunk_head
        self._trailer: list[str] | None = None

    def feed(self, data: bytes) -> Iterator[memoryview]:
        position = 0
        while position < len(data):
            if self._left_of_chunk:
                piece = memoryview(data)[position : position + self._left_of_chunk]
                self._left_of_chunk -= len(piece)
                position += len(piece)
                if self._signed:
                    self._hash.update(piece)
                yield piece
                continue
            end = data.find(b"\n", position, position + _LONGEST_LINE) + 1 or len(data)
            if len(self._line) + end - position > _LONGEST_LINE:
                raise _malformed("a line is too long")
            self._line, position = self._line + data[position:end], end
            if self._line.endswith(b"\n"):
                line, self._line = self._line, b""
                self._on_line(line.decode("latin-1").removesuffix("\n").removesuffix("\r"))

    def finish(self) -> dict[str, str]:
        """The fields of the trailer, by their names in lower case."""
        if self._trailer is None or self._line:
            raise S3Error("IncompleteBody", "the body ends before its last chunk")
        pairs = [line.partition(":") for line in self._trailer if line]
        fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
        if len(fields) != len(pairs):
            raise _malformed("the trailer repeats a field")
        if self._signed and fields:
            self._claimed = fields.pop(_TRAILER_SIGNATURE, "")
            text = "".join(f"{name}:{value}\n" for name, value in sorted(fields.items()))
            digest = hashlib.sha256(text.encode()).hexdigest()
            self._check(self._signed.of_trailer(self._previous, digest))
        return fields

    def _chunk_head(self, line: str) -> None:
        match = _CHUNK_HEAD.fullmatch(line)
        if not match or bool(match[2]) != bool(self._signed):
            raise _malformed("a chunk does not start with its size, and its signature if any")
        size, self._claimed = int(match[1], 16), match[2] or ""
        if size > self._unannounced or (self._unannounced and not size):
            raise S3Error("IncompleteBody", "the chunks differ from x-amz-decoded-content-length")
        if size < min(SMALLEST_CHUNK, self._unannounced):
            raise S3Error("InvalidChunkSizeError", "only the last chunk may be under 8 KiB")
        self._unannounced -= size
        self._left_of_chunk, self._on_line = size, self._chunk_end
        if not size:
            self._chunk_end("")
            self._trailer, self._on_line = [], self._trailer_line

    def _chunk_end(self, line: str) -> None:
        if line:
            raise _malformed("a chunk is longer than it says")
        if self._signed:
            self._check(self._signed.of_chunk(self._previous, self._hash.hexdigest()))
            self._hash = hashlib.sha256()
        self._on_line = self._chunk_head

    def _trailer_line(self, line: str) -> None:
        assert self._trailer is not None
        self._trailer.append(line)
        if len(self._trailer) > _MOST_TRAILER_LINES:
            raise _malformed("the trailer is too long")

    def _check(self, expected: str) -> None:
        if not hmac.compare_digest(expected.encode(), self._claimed.encode()):
            raise S3Error("SignatureDoesNotMatch", "a chunk or the trailer was altered")
        self._previous = expected


def _malformed(fault: str) -> S3Error:
    return S3Error("InvalidRequest", f"the aws-chunked body is malformed: {fault}")

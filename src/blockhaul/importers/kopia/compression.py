"""Every compressor that Kopia has offered. No stream may grow past the caller's limit."""

import io
import zlib
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

import lz4.frame  # type: ignore[import-untyped]
import zstandard

from blockhaul.importers.kopia import s2
from blockhaul.importers.kopia.parsing import damaged, unsupported
from blockhaul.runtime.buffers import MIB

_MALFORMED = (ValueError, IndexError, EOFError, RuntimeError, zlib.error, zstandard.ZstdError)


def _inflate(window_bits: int, data: bytes, limit: int) -> bytes:
    inflater = zlib.decompressobj(window_bits)
    result = inflater.decompress(data, limit + 1)
    if not inflater.eof or len(result) > limit:
        raise ValueError("it is cut short, or larger than it should be")
    return result


def _drain(reader: BinaryIO, limit: int) -> bytes:
    parts = []
    with reader:
        while part := reader.read(min(limit + 1, 4 * MIB)):
            parts.append(part)
            limit -= len(part)
            if limit < 0:
                raise ValueError("it is larger than it should be")
    return b"".join(parts)


def _zstd(data: bytes, limit: int) -> bytes:
    return _drain(zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True), limit)


def _lz4(data: bytes, limit: int) -> bytes:
    return _drain(lz4.frame.open(io.BytesIO(data)), limit)


# By the id without its last byte, which is only the level.
_DECODERS: dict[int, Callable[[bytes, int], bytes]] = {
    0x10: partial(_inflate, 31),  # gzip
    0x11: _zstd,
    0x12: s2.decode_stream,
    0x13: partial(_inflate, 31),  # pgzip
    0x14: _lz4,
    0x15: partial(_inflate, -15),  # deflate
}
GZIP = 0x1000


def decompress(data: bytes, limit: int, what: str) -> bytes:
    """`data` opens with the id of its compressor."""
    if len(data) < 4:
        raise damaged(what, "it names no compressor")
    return decompress_as(int.from_bytes(data[:4]), data[4:], limit, what)


def decompress_as(compressor: int, data: bytes, limit: int, what: str) -> bytes:
    if not (decoder := _DECODERS.get(compressor >> 8)):
        raise unsupported(f"compressor {compressor:#x}, which {what} uses")
    try:
        return decoder(data, limit)
    except _MALFORMED as error:
        raise damaged(what, f"it does not decompress ({error})") from None

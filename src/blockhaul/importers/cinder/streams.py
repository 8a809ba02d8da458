"""A chunk's plain bytes, a step at a time: one chunk can hold gigabytes."""

import bz2
import hashlib
import io
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import zstandard

from blockhaul.importers.base import UnsupportedError
from blockhaul.importers.cinder.metadata import Chunk, damaged
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import ObjectMissingError
from blockhaul.stores.base import Store

_STEP = MIB
_REQUEST_SIZE = 16 * MIB
_SLACK = 4096


class _Stored(io.RawIOBase):
    def __init__(self, store: Store, chunk: Chunk) -> None:
        self._store = store
        self._chunk = chunk
        self._offset = 0
        self._ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._ended:
            return 0
        # Cinder stores a chunk plain unless compression makes it smaller.
        if self._offset > 2 * self._chunk.length + _SLACK:
            raise damaged(self._chunk.name, "is larger than its metadata says")
        count = self._store.get_into(self._chunk.name, self._offset, memoryview(buffer))
        self._offset += count
        self._ended = count < len(buffer)
        return count


def _plain(source: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: source.read(_STEP), b"")


def _zlib(source: BinaryIO) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    while not stream.eof:
        data = stream.unconsumed_tail or source.read(_STEP)
        part = stream.decompress(data, _STEP)
        if not data and not part:
            return
        yield part


def _bzip2(source: BinaryIO) -> Iterator[bytes]:
    with bz2.BZ2File(source) as stream:
        yield from iter(lambda: stream.read(_STEP), b"")


def _zstd(source: BinaryIO) -> Iterator[bytes]:
    stream = zstandard.ZstdDecompressor().stream_reader(source, read_across_frames=True)
    return iter(lambda: stream.read(_STEP), b"")


_DECODERS: dict[str, Callable[[BinaryIO], Iterator[bytes]]] = {
    "none": _plain,
    "zlib": _zlib,
    "gzip": _zlib,  # Cinder's other name for it
    "bz2": _bzip2,
    "bzip2": _bzip2,
    "zstd": _zstd,
}


def plain_parts(store: Store, chunk: Chunk) -> Iterator[bytes]:
    """They can be trusted only once the last has come without an error."""
    if chunk.compression not in _DECODERS:
        raise UnsupportedError(
            f"Cinder's {chunk.name} is compressed with {chunk.compression!r}; "
            "restore that backup with Cinder"
        )
    source = io.BufferedReader(_Stored(store, chunk), min(chunk.length + _SLACK, _REQUEST_SIZE))
    digest, size = hashlib.md5(usedforsecurity=False), 0
    try:
        source.peek()  # or a read larger than the buffer would be a request of its own size
        for part in _DECODERS[chunk.compression](source):
            size += len(part)
            if size > chunk.length:
                raise damaged(chunk.name, f"holds more than its {chunk.length} bytes")
            digest.update(part)
            yield part
    except ObjectMissingError:
        raise damaged(chunk.name, "is missing") from None
    except (zlib.error, zstandard.ZstdError, OSError, EOFError) as error:
        raise damaged(chunk.name, f"does not decompress ({error})") from None
    if size < chunk.length:
        raise damaged(chunk.name, "is cut short")
    if digest.hexdigest() != chunk.md5:
        raise damaged(chunk.name, "does not match its MD5")

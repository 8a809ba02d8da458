"""Checked chunks, kept for the pieces that follow. Each has at most one fetch in flight.

A chunk has one hash and one compressed stream, so no part of it can be had alone. A large one
waits in a temporary file that has no name, and not in memory.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import Future

from blockhaul.importers.base import UnsupportedError
from blockhaul.importers.cinder.metadata import MAX_CHUNK_SIZE, Chunk
from blockhaul.importers.cinder.streams import plain_parts
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import BlockhaulError, DamageError
from blockhaul.runtime.lru import Lru
from blockhaul.stores.base import Store

MAX_IN_MEMORY = 64 * MIB
_MEMORY = 256 * MIB
_LEAST_WEIGHT = 4096
_SMALL_FETCHES = 4
_REMEMBERED_DAMAGE = 1024


class _Held:
    def __init__(self, parts: Iterable[bytes]) -> None:
        self._data = bytearray()
        for part in parts:
            self._data += part
        self.size = len(self._data)

    def read(self, start: int, length: int) -> bytes:
        return bytes(memoryview(self._data)[start : start + length])


class _Spooled:
    def __init__(self, parts: Iterable[bytes]) -> None:
        with tempfile.TemporaryFile() as file:
            for part in parts:
                if part == bytes(len(part)):
                    file.seek(len(part), os.SEEK_CUR)
                else:
                    file.write(part)
            self.size = file.tell()
            file.truncate(self.size)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)  # a reader may outlast the eviction

    def read(self, start: int, length: int) -> bytes:
        return os.pread(self._descriptor, length, start)


_Content = _Held | _Spooled


class Chunks:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._small: Lru[Chunk, _Content] = Lru(_MEMORY, lambda held: held.size + _LEAST_WEIGHT)
        self._large: Lru[Chunk, _Content] = Lru(MAX_CHUNK_SIZE, lambda spooled: spooled.size)
        self._damage: Lru[Chunk, str] = Lru(_REMEMBERED_DAMAGE)
        self._in_flight: dict[Chunk, Future[_Content]] = {}
        self._small_turns = threading.Semaphore(_SMALL_FETCHES)
        self._large_turn = threading.Lock()
        self._lock = threading.Lock()

    def read(self, chunk: Chunk, start: int, length: int) -> bytes:
        if chunk.length > MAX_CHUNK_SIZE:
            raise UnsupportedError(
                f"Cinder's {chunk.name} holds more than {MAX_CHUNK_SIZE} bytes; "
                "restore that backup with Cinder"
            )
        try:
            return self._content(chunk).read(start, length)
        except OSError as error:
            raise BlockhaulError(
                f"cannot keep Cinder's {chunk.name} in a temporary file: {error.strerror}; "
                "set TMPDIR to a directory with more room"
            ) from error

    def _content(self, chunk: Chunk) -> _Content:
        cache = self._large if chunk.length > MAX_IN_MEMORY else self._small
        mine: Future[_Content] = Future()
        with self._lock:
            if content := cache.get(chunk):
                return content
            if message := self._damage.get(chunk):
                raise DamageError(message)
            flight = self._in_flight.setdefault(chunk, mine)
        if flight is not mine:
            return flight.result()
        try:
            content = self._fetch(chunk)
            cache.put(chunk, content)
            mine.set_result(content)
            return content
        except BaseException as error:
            if isinstance(error, DamageError):
                self._damage.put(chunk, str(error))
            mine.set_exception(error)
            raise
        finally:
            with self._lock:
                del self._in_flight[chunk]

    def _fetch(self, chunk: Chunk) -> _Content:
        parts = plain_parts(self._store, chunk)
        if chunk.length > MAX_IN_MEMORY:
            with self._large_turn:
                return _Spooled(parts)
        if chunk.length <= MIB:  # an incremental's many short runs are bound by latency
            return _Held(parts)
        with self._small_turns:
            return _Held(parts)

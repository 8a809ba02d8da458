"""Fetching blobs so that requests follow bytes. Each is checked against its id."""

import contextlib
import hashlib
import threading
from collections.abc import Iterable, Iterator

from blockhaul.importers.restic.encoding import damaged, decompress
from blockhaul.importers.restic.files import Files
from blockhaul.importers.restic.index import Index, Place
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.lru import Lru

_MAX_GAP = 256 << 10  # cheaper to read through than to ask again
_MAX_RUN = 32 * MIB
_WINDOW = MIB
_CACHED_WINDOWS = 64

_Run = list[tuple[Place, bytes]]


class Blobs:
    def __init__(self, files: Files, index: Index) -> None:
        self._files = files
        self._index = index
        self._windows: Lru[tuple[str, int], memoryview] = Lru(_CACHED_WINDOWS)
        self._window_locks = [threading.Lock() for _ in range(_CACHED_WINDOWS)]

    def read(self, blobs: Iterable[bytes]) -> dict[bytes, bytes]:
        found = {}
        for run in _runs(sorted((self._index.places(blob)[0], blob) for blob in set(blobs))):
            first = run[0][0]
            end = max(place.offset + place.length for place, _ in run)
            try:
                data = self._files.pack_range(first.pack, first.offset, end - first.offset)
            except DamageError as error:
                found.update(self._read_elsewhere(run, error))
                continue
            for place, blob in run:
                try:
                    found[blob] = self._open(blob, place, data[place.offset - first.offset :])
                except DamageError as error:
                    found.update(self._read_elsewhere([(place, blob)], error))
        return found

    def read_tree(self, blob: bytes) -> bytes:
        """Trees are small, packed together and asked for singly, so their neighbours are kept."""
        place = self._index.places(blob)[0]
        if place.length > _WINDOW:
            return self.read([blob])[blob]
        number, start = divmod(place.offset, _WINDOW)
        try:
            data = self._window(place.pack, number)[start : start + place.length]
            if (rest := start + place.length - _WINDOW) > 0:
                data = memoryview(b"".join((data, self._window(place.pack, number + 1)[:rest])))
            return self._open(blob, place, data)
        except DamageError as error:
            return self._read_elsewhere([(place, blob)], error)[blob]

    def _window(self, pack: str, number: int) -> memoryview:
        key = (pack, number)
        with self._window_locks[hash(key) % len(self._window_locks)]:
            window = self._windows.get(key)
            if window is None:
                window = self._files.pack_range(pack, number * _WINDOW, _WINDOW)
                self._windows.put(key, window)
            return window

    def _read_elsewhere(self, failed: _Run, error: DamageError) -> dict[bytes, bytes]:
        """Raises `error` unless each has another copy that is whole."""
        found = {}
        for tried, blob in failed:
            for place in self._other_places(blob, tried):
                with contextlib.suppress(DamageError):
                    data = self._files.pack_range(place.pack, place.offset, place.length)
                    found[blob] = self._open(blob, place, data)
                    break
            else:
                raise error
        return found

    def _other_places(self, blob: bytes, tried: Place) -> Iterator[Place]:
        indexed = self._index.places(blob)
        yield from (place for place in indexed if place != tried)
        yield from (place for place in self._index.all_places(blob) if place not in indexed)

    def _open(self, blob: bytes, place: Place, data: memoryview) -> bytes:
        what = f"blob {blob.hex()} in {self._files.pack_name(place.pack)}"
        if len(data) < place.length:
            raise damaged(what, "is cut short")
        plain = self._files.key.decrypt(data[: place.length], what)
        if place.expanded:
            plain = decompress(plain, place.expanded, what)
        if hashlib.sha256(plain).digest() != blob:
            raise damaged(what, "does not match its hash")
        return plain


def _runs(wanted: _Run) -> Iterator[_Run]:
    run: _Run = []
    for place, blob in wanted:
        if run:
            first, last = run[0][0], run[-1][0]
            if (
                place.pack != first.pack
                or place.offset > last.offset + last.length + _MAX_GAP
                or place.offset + place.length > first.offset + _MAX_RUN
            ):
                yield run
                run = []
        run.append((place, blob))
    if run:
        yield run

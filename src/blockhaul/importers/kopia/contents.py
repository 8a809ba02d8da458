"""Fetches contents from packs, in few requests. None is returned unless it matches its hash."""

import threading
from collections.abc import Iterable, Iterator

from blockhaul.importers.kopia.blobs import Blobs
from blockhaul.importers.kopia.compression import decompress
from blockhaul.importers.kopia.index import Entry, Index
from blockhaul.importers.kopia.keys import Keys
from blockhaul.importers.kopia.parsing import damaged
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.lru import Lru

LARGEST_CONTENT = 256 * MIB  # what an index can describe

_LARGEST_GAP = MIB // 8  # cheaper to read through than to ask again
_LARGEST_REQUEST = 32 * MIB
_CACHE_SIZE = 64 * MIB
_METADATA_WINDOW = MIB
_DATA_WINDOW = MIB // 8  # links' targets lie scattered among files


def describe(key: bytes) -> str:
    return f"content {chr(key[0]) if key[0] else ''}{key[1:].hex()}"


class Contents:
    def __init__(self, blobs: Blobs, keys: Keys, index: Index) -> None:
        self._blobs = blobs
        self._keys = keys
        self.index = index
        self._windows: Lru[tuple[str, int], bytes] = Lru(_CACHE_SIZE, lambda data: len(data) + 256)
        self._fetching = [threading.Lock() for _ in range(64)]

    def read(self, keys: Iterable[bytes], limit: int = LARGEST_CONTENT) -> dict[bytes, bytes]:
        """Neighbours share a request. No content may expand past `limit`."""
        found = {}
        for run, end in _runs({key: self._entry(key) for key in keys}):
            first = run[0][1]
            data = self._blobs.read(first.pack, first.offset, end - first.offset)
            for key, entry in run:
                stored = data[entry.offset - first.offset :]
                found[key] = self._open(key, entry, stored, limit)
        return found

    def read_cached(self, key: bytes) -> bytes:
        """For metadata, whose neighbours will soon be asked for, one at a time."""
        entry = self._entry(key)
        size = _METADATA_WINDOW if entry.pack.startswith("q") else _DATA_WINDOW
        if entry.length > size:
            return self.read([key])[key]
        skip = entry.offset % size
        starts = range(entry.offset - skip, entry.offset + entry.length, size)
        windows = [self._window(entry.pack, start, size) for start in starts]
        return self._open(key, entry, memoryview(b"".join(windows))[skip:], LARGEST_CONTENT)

    def _window(self, pack: str, start: int, size: int) -> bytes:
        # Threads that want one window wait for one request.
        with self._fetching[hash((pack, start)) % len(self._fetching)]:
            if (data := self._windows.get((pack, start))) is None:
                data = bytes(self._blobs.read(pack, start, size))
                self._windows.put((pack, start), data)
            return data

    def _entry(self, key: bytes) -> Entry:
        entry = self.index.find(key)
        if not entry or not entry.pack:
            raise damaged(describe(key), "no index lists it")
        if entry.length > LARGEST_CONTENT:
            raise damaged(describe(key), f"the index gives it {entry.length} bytes")
        return entry

    def _open(self, key: bytes, entry: Entry, stored: memoryview, limit: int) -> bytes:
        what = f"{describe(key)} in pack {entry.pack}"
        if len(stored) < entry.length:
            raise damaged(what, "the pack is cut short")
        data = self._keys.decrypt(stored[: entry.length], key, what)
        if entry.expanded_length is not None:
            data = decompress(data, min(entry.expanded_length, limit), what)
        if self._keys.hash(data) != key[1:]:
            raise damaged(what, "it does not match its hash")
        return data


def _runs(entries: dict[bytes, Entry]) -> Iterator[tuple[list[tuple[bytes, Entry]], int]]:
    """Those that one request can fetch, and where it ends."""
    run: list[tuple[bytes, Entry]] = []
    end = 0
    for key, entry in sorted(entries.items(), key=lambda item: (item[1].pack, item[1].offset)):
        if run and (
            entry.pack != run[0][1].pack
            or entry.offset > end + _LARGEST_GAP
            or entry.offset + entry.length > run[0][1].offset + _LARGEST_REQUEST
        ):
            yield run, end
            run, end = [], 0
        run.append((key, entry))
        end = max(end, entry.offset + entry.length)
    if run:
        yield run, end

"""A member of a snapshot for a backup to read, fetched as a restore would fetch it.

A backup asks for a volume's extents well before it reads them, and then reads each once. So the
blocks that were named are gathered into windows, and each window is fetched by pack, side by side.
"""

import bisect
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from itertools import chain, islice

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.repository.blobs import Ref
from blockhaul.repository.block_reader import BlockReader, SnapshotVolume, block_spans
from blockhaul.repository.map_reader import NODES_AT_ONCE, MapReader
from blockhaul.repository.maps import FANOUT, FANOUT_BITS, LEAF, SLOT_MASK, Children
from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import allocate, part_of
from blockhaul.runtime.pool import Pool
from blockhaul.volumes.base import Extent


class _Window:
    def __init__(self) -> None:
        self.lengths: dict[Ref, int] = {}
        self.unread = 0  # blocks
        self.next: _Window | None = None
        self.buffer: memoryview | None = None  # once its fetches have begun
        self.blobs: dict[Ref, tuple[Future[None], memoryview]] = {}


class Fetcher:
    """What the members of a snapshot share. Each worker of a backup holds up to three windows."""

    def __init__(self, repo: Repo, pool: Pool, window_size: int) -> None:
        self.window_size = window_size
        self.free: list[memoryview] = []
        self._pool = pool
        self._reader = BlockReader(repo)
        self._cores = threading.Semaphore(repo.job.budget.cores)

    def start(self, window: _Window) -> None:
        try:
            window.buffer = self.free.pop()
        except IndexError:
            window.buffer = allocate(self.window_size)
        used = 0
        for span in block_spans(window.lengths):
            places = {}
            for ref in span:
                places[ref] = part_of(window.buffer, used, window.lengths[ref])
                used += window.lengths[ref]
            fetch = self._pool.submit(self._fetch, places)
            window.blobs |= {ref: (fetch, place) for ref, place in places.items()}

    def _fetch(self, places: dict[Ref, memoryview]) -> None:
        def visit(ref: Ref, cipher: AESGCM, sealed: memoryview) -> None:
            with self._cores:
                self._reader.open_exactly(ref, cipher, sealed, places[ref])

        self._reader.packs.fetch(list(places), visit)


class ReadAheadVolume(SnapshotVolume):
    def __init__(self, repo: Repo, volume_map: MapReader, fetcher: Fetcher) -> None:
        super().__init__(repo, volume_map)
        self._fetcher = fetcher
        self._lock = threading.Lock()
        self._named: dict[int, tuple[Ref, _Window]] = {}
        self._last = _Window()
        self._expected: list[int] = []  # leaves
        self._leaves: dict[int, Children] = {}

    def expect(self, extents: Iterable[Extent]) -> None:
        """Many small ranges will be asked about, so their leaves are worth reading together."""
        step = FANOUT * self._map.block_size
        ends = (edge // step for extent in extents for edge in (extent.offset, extent.end - 1))
        self._expected = sorted({*self._expected, *ends})

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        block_size, end = self._map.block_size, offset + length
        for number, ref in self._blocks_in(offset // block_size, -(-end // block_size)):
            start = max(number * block_size, offset)
            if size := min((number + 1) * block_size, end) - start:
                self._name(number, ref)
                yield Extent(start, size)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        block_size, end = self._map.block_size, offset + len(buffer)
        numbers = range(offset // block_size, -(-end // block_size))
        is_whole = offset % block_size == 0 and end == min(numbers.stop * block_size, self.size)
        with self._lock:
            is_named = is_whole and all(number in self._named for number in numbers)
            named = [self._named.pop(number) for number in numbers] if is_named else []
            for _, window in named:
                for each in (window, window.next):
                    if each and each.buffer is None:
                        self._fetcher.start(each)
        if not is_named:
            super().read_into(buffer, offset)
        for position, (ref, window) in enumerate(named):
            fetch, block = window.blobs[ref]
            fetch.result()
            buffer[position * block_size :][:block_size] = block
            with self._lock:
                window.unread -= 1
                if not window.unread and window.buffer:
                    self._fetcher.free.append(window.buffer)

    def _name(self, number: int, ref: Ref) -> None:
        block_size = self._map.block_size
        with self._lock:
            if number in self._named:
                return
            window = self._last
            is_full = len(window.lengths) == self._fetcher.window_size // block_size
            if window.buffer or (is_full and ref not in window.lengths):
                window.next = self._last = _Window()
            self._last.lengths[ref] = min(block_size, self.size - number * block_size)
            self._last.unread += 1
            self._named[number] = ref, self._last

    def _blocks_in(self, first: int, end: int) -> Iterator[tuple[int, Ref]]:
        if end - first > FANOUT * FANOUT:  # it may be nearly all holes
            yield from self._map.walk(0, first, end)
            return
        wanted, leaves = range(first >> FANOUT_BITS, (end + SLOT_MASK) >> FANOUT_BITS), self._leaves
        for leaf in wanted:
            if leaf not in leaves:
                later = bisect.bisect_left(self._expected, wanted.stop)
                ahead = chain(
                    range(leaf, wanted.stop), self._expected[later : later + NODES_AT_ONCE]
                )
                batch = list(islice(ahead, NODES_AT_ONCE))
                found = self._map.nodes(LEAF, batch)
                leaves = self._leaves = {n: found[n].children if n in found else {} for n in batch}
            for number in range(max(first, leaf * FANOUT), min(end, (leaf + 1) * FANOUT)):
                if ref := leaves[leaf].get(number & SLOT_MASK):
                    yield number, ref

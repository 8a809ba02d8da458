"""A snapshot's volume, downloaded as it is read. A failure ends only the reads that need it."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import wait
from typing import Self

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.engine.reading import minding_prunes
from blockhaul.engine.runs import cut, extents_of
from blockhaul.engine.thaw import explaining_frozen
from blockhaul.export.block_cache import BlockCache, Blocks
from blockhaul.export.streams import Streams
from blockhaul.repository.blobs import Ref
from blockhaul.repository.block_reader import BlockReader, Places, block_spans, places_of
from blockhaul.repository.checks import recording_damage
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.maps import FANOUT
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import Member, StoredSnapshot
from blockhaul.runtime.budget import FETCH_SIZE
from blockhaul.runtime.buffers import KIB, MIB, fill_zeros
from blockhaul.runtime.errors import DamageError, UsageError
from blockhaul.runtime.pool import Threads
from blockhaul.volumes.base import Extent, Read, Volume

LEAST_CACHE = 8 * MIB
_CACHE_FOR_A_LEAF = 320 * KIB  # one takes an eighth of that


@contextlib.contextmanager
def explaining_losses(repo: Repo, snapshot: StoredSnapshot) -> Iterator[None]:
    """Tells damage from a prune and from frozen data, and keeps later backups off it."""
    try:
        with recording_damage(repo), minding_prunes(repo, snapshot), explaining_frozen(repo):
            yield
    except DamageError as error:
        raise DamageError(f"{error}; `blockhaul repair` may heal it") from error


def check_cache_size(size: int) -> None:
    if size < LEAST_CACHE:
        raise UsageError(f"a disk's cache takes at least {LEAST_CACHE // MIB} MiB; give it more")


class OnDemandVolume(Volume):
    """Once its context is left, none of its threads is at work."""

    holes_are_certain = True

    def __init__(
        self,
        repo: Repo,
        snapshot: StoredSnapshot,
        member: Member,
        cache_size: int,
        *,
        reads_ahead: bool = True,
    ) -> None:
        repo.keyring.require_reading("read data")
        budget, block_size = repo.job.budget, member.block_size
        self._repo = repo
        self._snapshot = snapshot
        self._map = MapReader(NodeReader(repo, leaves=cache_size // _CACHE_FOR_A_LEAF), member)
        self._reader = BlockReader(repo)
        self._cache = BlockCache(cache_size // block_size, block_size)
        self._step = min(FANOUT, FETCH_SIZE // block_size)  # blocks; so never of two leaves
        self._streams = Streams(cache_size // 2, self._step * block_size) if reads_ahead else None
        # Reading ahead has threads of its own, and leaves half of the download buffers to others.
        self._ahead = Threads(max(1, budget.fetchers // 2), "ahead")
        self._ahead_spans = Threads(budget.fetchers, "ahead")
        self._spans = Threads(budget.small_fetchers, "fetch")
        self._waiting: deque[Blocks] = deque()  # claimed, to be read ahead
        self._room_ahead = threading.Semaphore(cache_size // (self._step * block_size))
        self._block_size = self.least_read = block_size
        self.size = member.size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._ahead.close()
        self._ahead_spans.close()
        self._spans.close()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if not buffer:
            return
        block_size, end = self._block_size, offset + len(buffer)
        if offset < 0 or end > self.size:
            raise UsageError(f"the volume has {self.size} bytes; read within them")
        for piece in cut([self._numbers(offset, end)], self._step):
            blocks, new = self._cache.claim(piece)
            first, last = max(offset, piece.start * block_size), min(end, piece.stop * block_size)
            try:
                self._read_ahead(first, last)
            finally:
                self._load(new, self._spans)
            for number, block in blocks.items():
                if not block.loaded.is_set():
                    block.loaded.wait()
                if block.error is not None:
                    with explaining_losses(self._repo, self._snapshot):
                        raise block.error
                start = number * block_size
                low, high = max(offset, start), min(end, start + block_size)
                place = buffer[low - offset : high - offset]
                if block.data is None:
                    fill_zeros(place)
                    continue
                place[:] = memoryview(block.data)[low - start : high - start]
                if block.is_ahead and len(place) == block_size:
                    self._cache.drop(number)  # or a scan would push out all that is read often

    def instant_reader(self, offset: int, length: int) -> Read | None:
        return self.read_into if self._cache.has(self._numbers(offset, offset + length)) else None

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        if not length:
            return
        end = offset + length
        numbers = self._numbers(offset, end)
        with explaining_losses(self._repo, self._snapshot):
            runs = (range(n, n + 1) for n, _ in self._map.walk(0, numbers.start, numbers.stop))
            for extent in extents_of(runs, self._block_size, end):
                start = max(offset, extent.offset)
                yield Extent(start, extent.end - start)

    def data_size(self) -> int:
        return self._map.member.data_size

    def _numbers(self, offset: int, end: int) -> range:
        return range(offset // self._block_size, -(-min(end, self.size) // self._block_size))

    def _read_ahead(self, offset: int, end: int) -> None:
        ahead = self._streams and self._streams.note(offset, end - offset)
        if ahead and ahead.offset < self.size:
            for piece in cut([self._numbers(ahead.offset, ahead.end)], self._step):
                if not self._room_ahead.acquire(blocking=False):
                    return
                self._waiting.append(self._cache.claim(piece, is_ahead=True)[1])
                try:
                    self._ahead.submit(self._load_ahead)
                except RuntimeError:  # closed, or out of threads; readers wait for what is claimed
                    self._load_ahead()

    def _load_ahead(self) -> None:
        try:
            blocks = self._waiting.popleft()
        except IndexError:  # a task whose thread could not start may run after all
            return
        try:
            self._load(blocks, self._ahead_spans)
        finally:
            self._room_ahead.release()

    def _load(self, blocks: Blocks, helpers: Threads) -> None:
        if not blocks:
            return
        try:
            places = places_of(self._map.refs(0, blocks).items())
            spans = [{ref: places[ref] for ref in span} for span in block_spans(places)]
            others = [helpers.submit(self._fetch, span, blocks) for span in spans[1:]]
            if spans:
                self._fetch(spans[0], blocks)
            wait(others)
        except BaseException as error:
            for block in blocks.values():
                block.error = error
            if not isinstance(error, Exception):
                raise
        finally:
            self._cache.settle(blocks)

    def _fetch(self, places: Places, blocks: Blocks) -> None:
        def visit(ref: Ref, cipher: AESGCM, sealed: memoryview) -> None:
            for number in places[ref]:
                data = self._cache.buffer()
                out = memoryview(data)[: self.size - number * self._block_size]
                self._reader.open_exactly(ref, cipher, sealed, out)
                blocks[number].data = data

        def fail(ref: Ref, error: Exception) -> None:
            for number in places[ref]:
                if blocks[number].data is None:
                    blocks[number].error = error

        try:
            self._reader.packs.fetch(list(places), visit, fail)
        except Exception as error:
            for ref in places:
                fail(ref, error)

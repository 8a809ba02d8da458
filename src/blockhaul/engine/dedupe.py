"""Finding blocks that are stored already, in this run or through the index, and indexing ours."""

import bisect
import heapq
import math
import threading
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from blockhaul.repository.blobs import BLOB_OVERHEAD, BlobId, Ref
from blockhaul.repository.checks import Damage
from blockhaul.repository.index_files import HINT_SIZE, IndexFile, list_index, write_index
from blockhaul.repository.index_sample import IndexSample
from blockhaul.repository.keyring import DATA, PackId
from blockhaul.repository.leases import Lease
from blockhaul.repository.pack_reader import PackReader
from blockhaul.repository.packs import TABLE_OVERHEAD, Generation, newest_generation, pack_name
from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.lru import Lru
from blockhaul.runtime.pool import Pool

BLOCKS_PER_INDEX_FILE = 1 << 15  # and the most that a run remembers outside the index
_INDEX_STEPS = 24
_LEAST_INDEX_STEP = 24 * MIB
_MOST_INDEX_FILES = 4096  # the largest; what the rest hold is found through second parents

# What the index costs to open, in bytes of new data that make it worth while.
_PRICE_OF_LISTING = MIB
_PRICE_PER_FILE = 256 * KIB
_PRICE_PER_HINT = 128


class _Held(NamedTuple):
    ordinals: int  # a bit for each blob in the pack
    listed: Generation | None = None  # of a cold pack, whose length nothing else proves


class Dedupe:
    """Safe to call from many threads."""

    def __init__(
        self, repo: Repo, lease: Lease, damage: Damage, earlier: "Dedupe | None" = None
    ) -> None:
        """Of an `earlier` one in the same backup, it keeps no block and no file."""
        self._repo = repo
        self._lease = lease
        self._damage = damage
        self._lock = threading.Lock()
        self._sample = IndexSample(repo, repo.job.budget.index_bytes)
        self._files: list[IndexFile] | None = None
        self._opened = 0
        self._new_bytes: int = earlier._new_bytes if earlier else 0
        self._step: int = earlier._step if earlier else BLOCKS_PER_INDEX_FILE
        self._price: float = _PRICE_OF_LISTING
        self._packs = PackReader(repo, DATA)
        self._known: Lru[PackId, _Held] = Lru(1 << 14)
        self._unindexed: list[Ref] = []
        self.run: dict[BlobId, Ref] = {}

    def expect(self, new_bytes: int) -> None:
        """Open as many index files as this much new data pays for, the largest first."""
        with self._lock:
            if self._files is None:
                self._files = self._list_files()
            most_hints = self._repo.job.budget.index_bytes // HINT_SIZE
            hints = (min(sum_, most_hints) for sum_ in accumulate(f.count for f in self._files))
            prices = [n * _PRICE_PER_FILE + h * _PRICE_PER_HINT for n, h in enumerate(hints, 1)]
            paid = max(self._opened, bisect.bisect_right(prices, new_bytes))
            self._sample.load(self._files[self._opened : paid])
            self._opened, self._price = paid, math.inf
            if paid < len(prices):  # many small files are opened in few steps
                self._price = max(prices[paid], 2 * new_bytes if paid else 0)

    def pace_index(self, expected: int, block_size: int) -> None:
        """Index as the backup goes, so that after a crash the next finds what was stored."""
        step = max(expected // _INDEX_STEPS, _LEAST_INDEX_STEP) // block_size
        self._step = min(step, BLOCKS_PER_INDEX_FILE)

    def note_new(self, size: int) -> None:
        self._new_bytes += size  # a lost update would only open the index a block later
        if self._new_bytes >= self._price:
            self.expect(self._new_bytes)

    def find_indexed(self, block: BlobId) -> tuple[Ref, str] | None:
        """A usable place of the block, and the name tag of the snapshot that wrote it."""
        with self._lock:
            for ref, origin in self._sample.find(block):
                if self._lease.look.allows_pack(ref.pack) and self.is_sound(ref):
                    return ref, origin
        return None

    def is_sound(self, ref: Ref) -> bool:
        """Whether its pack is whole, still holds it, and is not known to be bad there."""
        if ref in self._damage:
            return False
        ordinals, listed = self._held(ref.pack)
        if listed and listed.size < _least_size(ref, listed.number):
            self._known.put(ref.pack, self._refuse(f"{listed.name} was cut short"))
            return False
        return bool(ordinals >> ref.ordinal & 1)

    def check_packs(self, packs: Iterable[PackId]) -> None:
        """Ask about many packs side by side, ahead of `is_sound`."""
        job = self._repo.job
        with Pool(job, job.budget.fetchers, "packs") as pool:
            pool.run(self._held, [pack for pack in packs if self._known.get(pack) is None])

    def note_durable(self, refs: list[Ref]) -> None:
        with self._lock:
            self._unindexed += refs
        self.write_index(at_least=self._step)

    def write_index(self, at_least: int = 1) -> None:
        with self._lock:
            if len(self._unindexed) < at_least:
                return
            refs, self._unindexed = self._unindexed, []
        file, hints = write_index(self._repo, self._lease.key.number, self._lease.key.tag, refs)
        with self._lock:
            self._sample.add(file, hints)
        for ref in refs:
            self.run.pop(ref.id, None)

    def _list_files(self) -> list[IndexFile]:
        allowed = self._lease.look.allows_index
        files = (file for file, _ in list_index(self._repo) if allowed(file.number))
        return heapq.nlargest(_MOST_INDEX_FILES, files, key=lambda file: file.count)

    def _held(self, pack: PackId) -> _Held:
        if (held := self._known.get(pack)) is None:
            try:
                held = self._ask(pack)
            except DamageError as error:
                held = self._refuse(str(error))
            self._known.put(pack, held)
        return held

    def _ask(self, pack: PackId) -> _Held:
        if not self._repo.is_cold:  # the table lies last, and so proves the pack's length
            table = self._packs.newest_layout(pack, remember=False).table
            return _Held(sum(1 << ordinal for ordinal in table))
        if (listed := newest_generation(self._repo.store, DATA, pack)) is None:
            raise DamageError(f"{pack_name(DATA, pack)} is missing")
        return _Held(-1, listed)  # a cold pack is not read, and is never shrunk

    def _refuse(self, problem: str) -> _Held:
        self._repo.job.warn(f"{problem}, so it is not reused; run `blockhaul verify`")
        return _Held(0)


def _least_size(ref: Ref, generation: int) -> int:
    """Of a pack that holds it. A repair's generation has other offsets, and may compress better."""
    return (BLOB_OVERHEAD if generation else ref.offset + ref.length) + TABLE_OVERHEAD

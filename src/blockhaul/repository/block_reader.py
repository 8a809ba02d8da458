"""Reading a snapshot's blocks, each checked against its tag, its hash and its length."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.repository.blobs import BlobOpener, Ref, hash_blob
from blockhaul.repository.keyring import DATA
from blockhaul.repository.map_reader import MapReader
from blockhaul.repository.pack_reader import SPAN_SIZE, OnDamage, PackReader, raise_damage, spans
from blockhaul.repository.repo import Repo
from blockhaul.runtime.buffers import KIB, allocate, fill_zeros
from blockhaul.runtime.errors import DamageError, UsageError
from blockhaul.volumes.base import Extent, Volume

_GAP = 64 * KIB  # bytes that are cheaper to download than to ask around
_MOST_BLOCKS = 256  # of one request, so that data that shrank a lot is still shared among threads

Places = dict[Ref, list[int]]
"""Where each blob goes, as block numbers. One that occurs many times is downloaded once."""
OnLost = Callable[[Ref, list[int]], None]
"""Hears of a damaged blob and its block numbers. Without one, damage is raised."""


def places_of(blocks: Iterable[tuple[int, Ref]]) -> Places:
    places = defaultdict(list)
    for number, ref in blocks:
        places[ref].append(number)
    return places


def reporting(on_lost: OnLost | None, places: Places) -> OnDamage:
    return raise_damage if on_lost is None else lambda ref, _: on_lost(ref, places[ref])


def block_spans(refs: Iterable[Ref]) -> Iterator[list[Ref]]:
    return spans(refs, size=SPAN_SIZE, gap=_GAP, count=_MOST_BLOCKS)


class BlockReader:
    """Safe to call from many threads."""

    def __init__(self, repo: Repo, on_lost: OnLost | None = None) -> None:
        self.packs = PackReader(repo, DATA)
        self._job = repo.job
        self._on_lost = on_lost
        self._hash_key = repo.keyring.hash_key("block")
        self._opener = BlobOpener()

    def open(self, ref: Ref, cipher: AESGCM, sealed: memoryview, out: memoryview) -> int:
        """Returns the block's length, which may be less than that of `out`."""
        with self._job.measure("open", len(sealed)):
            length = self._opener.open(cipher, ref.id, sealed, out)
            if hash_blob(self._hash_key, out[:length]) != ref.id:
                raise DamageError("does not match its hash")
        return length

    def open_exactly(self, ref: Ref, cipher: AESGCM, sealed: memoryview, out: memoryview) -> None:
        if self.open(ref, cipher, sealed, out) != len(out):
            raise DamageError("is shorter than its place")

    def read_run(
        self, blocks: Iterable[tuple[int, Ref]], first: int, block_size: int, out: memoryview
    ) -> None:
        """Fill `out` with the volume from block `first` on. Blocks not given or lost are zeros."""

        def slot(number: int) -> memoryview:
            return out[(number - first) * block_size :][:block_size]

        def visit(ref: Ref, cipher: AESGCM, sealed: memoryview) -> None:
            for number in places[ref]:
                self.open_exactly(ref, cipher, sealed, slot(number))

        def on_damage(ref: Ref, error: DamageError) -> None:
            for number in places[ref]:  # they hold what failed its checks
                fill_zeros(slot(number))
            reporting(self._on_lost, places)(ref, error)

        places = places_of(blocks)
        fill_zeros(out)
        for span in block_spans(places):
            self.packs.fetch(span, visit, on_damage)


class SnapshotVolume(Volume):
    """A member of a snapshot, read on demand."""

    holes_are_certain = True

    def __init__(self, repo: Repo, volume_map: MapReader) -> None:
        repo.keyring.require_reading("read data")
        self._map = volume_map
        self._blocks = BlockReader(repo)
        self.size = volume_map.member.size
        self.least_read = volume_map.block_size

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if offset < 0 or offset + len(buffer) > self.size:
            raise UsageError(f"the volume has {self.size} bytes; read within them")
        if not buffer:
            return
        block_size = self._map.block_size
        first, end = offset // block_size, -(-(offset + len(buffer)) // block_size)
        start, length = first * block_size, min(end * block_size, self.size) - first * block_size
        whole = buffer if length == len(buffer) else allocate(length)
        self._blocks.read_run(self._map.walk(0, first, end), first, block_size, whole)
        if whole is not buffer:
            buffer[:] = whole[offset - start :][: len(buffer)]

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        block_size, end = self._map.block_size, offset + length
        for number, _ in self._map.walk(0, offset // block_size, -(-end // block_size)):
            start = max(number * block_size, offset)
            if size := min((number + 1) * block_size, end) - start:
                yield Extent(start, size)

    def data_size(self) -> int:
        return self._map.member.data_size

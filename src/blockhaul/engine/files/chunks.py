"""Fetching chunks, each checked against its tag, its hash and its length."""

import contextlib
import threading
from collections.abc import Iterable, Iterator

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.repository.blobs import Ref
from blockhaul.repository.block_reader import BlockReader
from blockhaul.repository.listings import Chunk
from blockhaul.repository.pack_reader import SPAN_SIZE, OnDamage, raise_damage, spans
from blockhaul.repository.repo import Repo
from blockhaul.runtime.budget import FETCH_SIZE
from blockhaul.runtime.buffers import KIB, fill_zeros
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.machine import has_gil

_GAP = 128 * KIB  # bytes that are cheaper to download than to ask around
_SMALL = 16 * KIB  # threads that open such blobs side by side only hand the GIL over


class ChunkReader:
    """Safe to call from many threads. All may download, and as many as there are workers open."""

    def __init__(self, repo: Repo, on_damage: OnDamage = raise_damage) -> None:
        repo.keyring.require_reading("read data")
        self._blocks = BlockReader(repo)
        self._on_damage = on_damage
        self._cores = threading.Semaphore(repo.job.budget.workers)
        self._interpreter = threading.Semaphore(1 if has_gil() else repo.job.budget.workers)

    def read(self, chunks: Iterable[Chunk], out: memoryview) -> set[Ref]:
        """Put those that are not holes back to back. Returns those lost, which read as zeros."""
        places: dict[Ref, list[memoryview]] = {}
        lost, place = set(), 0
        for chunk in chunks:
            if chunk.ref:
                places.setdefault(chunk.ref, []).append(out[place : place + chunk.size])
                place += chunk.size

        def visit(ref: Ref, cipher: AESGCM, sealed: memoryview) -> None:
            if not has_core:
                has_core.append(stack.enter_context(gate))
            for view in places[ref]:
                self._blocks.open_exactly(ref, cipher, sealed, view)

        def on_damage(ref: Ref, error: DamageError) -> None:
            for view in places[ref]:
                fill_zeros(view)
            lost.add(ref)
            self._on_damage(ref, error)

        for span in spans(places, size=SPAN_SIZE, gap=_GAP):
            has_core: list[object] = []
            is_small = span[-1].offset - span[0].offset < len(span) * _SMALL and len(span) > 16
            gate = self._interpreter if is_small else self._cores
            with contextlib.ExitStack() as stack:
                self._blocks.packs.fetch(span, visit, on_damage)
        return lost


def data_size(chunks: Iterable[Chunk]) -> int:
    return sum([chunk.size for chunk in chunks if chunk.ref])


def grouped(chunks: Iterable[Chunk]) -> Iterator[tuple[int, list[Chunk]]]:
    """Runs whose data fit a buffer, each with its offset in the file."""
    offset, run, size = 0, list[Chunk](), 0
    for chunk in chunks:
        if chunk.ref and size + chunk.size > FETCH_SIZE:
            yield offset, run
            offset, run, size = offset + sum(each.size for each in run), [], 0
        run.append(chunk)
        size += chunk.size if chunk.ref else 0
    if run:
        yield offset, run

"""Downloading a member's blocks side by side: by pack for a volume, in order for a stream."""

import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from blockhaul.repository.blobs import Ref
from blockhaul.repository.block_reader import (
    BlockReader,
    OnLost,
    Places,
    block_spans,
    places_of,
    reporting,
)
from blockhaul.repository.map_reader import MapReader
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import Member
from blockhaul.runtime.budget import FETCH_SIZE
from blockhaul.runtime.buffers import Arena, allocate, part_of
from blockhaul.runtime.pool import Pool, batched

_WINDOW = 4096  # blocks planned together

Write = Callable[[memoryview, int], None]


def fetch_blocks(
    repo: Repo,
    member: Member,
    blocks: Iterable[tuple[int, Ref]],
    write: Write,
    on_lost: OnLost | None = None,
) -> None:
    """Call `write` with runs of checked blocks and their offsets, from many threads."""
    job = repo.job
    reader = BlockReader(repo)
    outputs = Arena(FETCH_SIZE * job.budget.fetchers)
    cores = threading.Semaphore(job.budget.cores)

    def requests() -> Iterator[Places]:
        for window in batched(blocks, _WINDOW):
            places = places_of(window)
            for span in sorted(block_spans(places), key=lambda span: places[span[0]]):
                yield {ref: places[ref] for ref in span}

    def fetch(places: Places) -> None:
        size = min(sum(map(len, places.values())) * member.block_size, FETCH_SIZE)
        with outputs.borrow(size) as buffer:
            run = _Run(member, buffer, write, cores)

            def visit(ref: Ref, cipher: AESGCM, sealed: memoryview) -> None:
                for number in places[ref]:
                    out = run.place(number)
                    reader.open_exactly(ref, cipher, sealed, out)
                    run.keep(len(out))

            try:
                reader.packs.fetch(list(places), visit, reporting(on_lost, places))
                run.flush()
            finally:
                run.release_core()

    with Pool(job, job.budget.small_fetchers, "fetch") as pool:
        pool.run(fetch, requests())


class _Run:
    """Gathers neighbouring blocks into one write. It holds a core only while it fills."""

    def __init__(
        self, member: Member, buffer: memoryview, write: Write, cores: threading.Semaphore
    ) -> None:
        self._member = member
        self._buffer = buffer
        self._write = write
        self._cores = cores
        self._has_core = False
        self._offset = self._length = 0

    def place(self, number: int) -> memoryview:
        offset = number * self._member.block_size
        if offset != self._offset + self._length or self._length == len(self._buffer):
            self.flush()
            self._offset = offset
        if not self._has_core:
            self._has_core = self._cores.acquire()
        length = max(0, min(self._member.block_size, self._member.size - offset))
        return self._buffer[self._length : self._length + length]

    def keep(self, length: int) -> None:
        self._length += length

    def flush(self) -> None:
        if self._length:
            self.release_core()
            self._write(self._buffer[: self._length], self._offset)
            self._length = 0

    def release_core(self) -> None:
        if self._has_core:
            self._has_core = False
            self._cores.release()


def stream_volume(
    repo: Repo,
    volume_map: MapReader,
    write: Callable[[memoryview], None],
    on_lost: OnLost | None = None,
) -> None:
    """Call `write` with the whole volume, zeros too, in order. What is lost is zeros."""
    job, size, block_size = repo.job, volume_map.member.size, volume_map.block_size
    reader = BlockReader(repo, on_lost)
    depth = job.budget.fetchers
    ring, zeros = allocate(depth * FETCH_SIZE), allocate(FETCH_SIZE)
    per_piece = FETCH_SIZE // block_size

    def fetch(request: tuple[int, int, list[tuple[int, Ref]]]) -> tuple[int, memoryview]:
        turn, piece, blocks = request
        offset = piece * FETCH_SIZE
        out = part_of(ring, turn % depth * FETCH_SIZE, min(FETCH_SIZE, size - offset))
        reader.read_run(blocks, piece * per_piece, block_size, out)
        return offset, out

    def write_zeros(start: int, end: int) -> None:
        for offset in range(start, end, FETCH_SIZE):
            write(zeros[: end - offset])

    blocks = volume_map.walk(0, 0, volume_map.block_count)
    pieces = groupby(blocks, lambda block: block[0] // per_piece)
    requests = ((turn, piece, list(group)) for turn, (piece, group) in enumerate(pieces))
    position = 0
    with Pool(job, depth, "fetch") as pool:
        for offset, data in pool.map(fetch, requests, ahead=depth):
            write_zeros(position, offset)
            write(data)
            position = offset + len(data)
    write_zeros(position, size)

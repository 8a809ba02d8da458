"""One worker's reads, which go on in other threads while it works."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future

from blockhaul.engine.runs import cut
from blockhaul.runtime.budget import READ_SIZE, READS_AHEAD
from blockhaul.runtime.buffers import MIB, is_zero, part_of
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.volumes.base import Volume

RING_SIZE = READS_AHEAD * READ_SIZE
MOST_READS_AHEAD = 16  # of small ones; large ones fill the ring first
_ZEROS_TO_SKIM = 128 * MIB  # a skim that meets data has read a little of it in vain
_SKIMMERS = 2  # for each worker; the buffers of more would not stay in the CPU's cache

Reads = Iterator[tuple[range, memoryview | None]]
"""Runs of blocks, with None if they are all zeros. A view is valid until the next is asked for."""


class ZeroStreak:
    """How many bytes of zeros the workers of a pass have read since any met data."""

    length = 0  # a lost update only moves the start of skimming

    @property
    def is_long(self) -> bool:
        return self.length >= _ZEROS_TO_SKIM


class RingReader:
    """Reads runs of blocks into a ring, as far ahead of its caller as the ring has room."""

    def __init__(
        self,
        job: Job,
        volume: Volume,
        block_size: int,
        ring: memoryview,
        threads: Pool,
        streak: ZeroStreak,
    ) -> None:
        self._job = job
        self._volume = volume
        self._block_size = block_size
        self._ring = ring
        self._threads = threads
        self._streak = streak
        self._pending: deque[tuple[range, range, Future[bool]]] = deque()  # blocks, place, read

    def read(self, runs: Iterable[range]) -> Reads:
        """The data comes in order."""
        block_size = self._block_size
        for run in runs:
            if read := self._volume.instant_reader(run.start * block_size, self.length(run)):
                yield from self._drain()
                self._streak.length = 0  # nothing here needs a thread
                for piece in self._pieces(run):
                    data = self._ring[: self.length(piece)]
                    read(data, piece.start * block_size)
                    yield piece, None if is_zero(data) else data
            elif self._streak.is_long and self.length(run) >= RING_SIZE:
                yield from self._drain()
                for zeros, rest in self._skim(run):
                    yield zeros, None
                    yield from self._read_ahead(rest)
            else:
                yield from self._read_ahead(run)
        yield from self._drain()

    def length(self, run: range) -> int:
        size, block_size = self._volume.size, self._block_size
        return min(run.stop * block_size, size) - min(run.start * block_size, size)

    def _pieces(self, run: range) -> Iterator[range]:
        return cut([run] if run else [], max(1, READ_SIZE // self._block_size))

    def _read_ahead(self, run: range) -> Reads:
        for piece in self._pieces(run):
            while (place := self._free_place(self.length(piece))) is None:
                yield self._oldest()
            data = part_of(self._ring, place.start, len(place))
            reading = self._threads.submit(self._holds_zeros, data, piece.start * self._block_size)
            self._pending.append((piece, place, reading))

    def _holds_zeros(self, data: memoryview, offset: int) -> bool:
        self._volume.read_into(data, offset)
        return is_zero(data)  # here, where the bytes are likeliest to be in the CPU's cache

    def _skim(self, run: range) -> list[tuple[range, range]]:
        """The run in parts, each as the zeros that it begins with, and the rest.

        Handing a read to a thread costs more than a fast device takes to give zeros. So each
        thread reads on through its own part, into one buffer.
        """
        step = -(-len(run) // _SKIMMERS)
        parts = [run[start : start + step] for start in range(0, len(run), step)]
        skims = [
            self._threads.submit(
                self._zeros_in, part, part_of(self._ring, n * READ_SIZE, READ_SIZE)
            )
            for n, part in enumerate(parts)
        ]
        counts = [each.result() for each in skims]
        return [(part[:count], part[count:]) for part, count in zip(parts, counts, strict=True)]

    def _zeros_in(self, part: range, buffer: memoryview) -> int:
        """How many of its first blocks are known to be zeros."""
        start, length = part.start * self._block_size, self.length(part)
        for done in range(0, length, READ_SIZE):
            self._job.check()
            if not self._holds_zeros(buffer[: length - done], start + done):
                return done // self._block_size
        return len(part)

    def _free_place(self, length: int) -> range | None:
        if not self._pending:
            return range(length)
        if len(self._pending) == MOST_READS_AHEAD:
            return None
        first, end = self._pending[0][1].start, self._pending[-1][1].stop
        gaps = [range(end, first)] if end <= first else [range(end, len(self._ring)), range(first)]
        return next((gap[:length] for gap in gaps if len(gap) >= length), None)

    def _oldest(self) -> tuple[range, memoryview | None]:
        piece, place, reading = self._pending.popleft()
        if reading.result():
            self._streak.length += len(place)
            return piece, None
        self._streak.length = 0
        return piece, self._ring[place.start : place.stop]

    def _drain(self) -> Reads:
        while self._pending:
            yield self._oldest()

"""What a job may use, and the one place where that memory is shared out."""

import os
from dataclasses import dataclass, field

from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import UsageError

MIN_MEMORY = 128 * MIB
MAX_CPUS = 1024
_LEAST_BUFFERS = 22 * MIB  # reads ahead, two packs and the maps' packs

READ_SIZE = 2 * MIB
READS_AHEAD = 4
FETCH_SIZE = 4 * MIB


def _available_cpus() -> int:
    return len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Budget:
    """The cores and the bytes of memory for a job.

    `memory` is by default 256 MiB, and 64 MiB more for each core past the second, up to a
    quarter of the machine's. `index_memory` is the part of it for the dedupe index. With
    `shared_by`, that many jobs run side by side within it.
    """

    cpus: int = field(default_factory=_available_cpus)
    memory: int | None = None
    index_memory: int | None = None
    shared_by: int = 1

    def __post_init__(self) -> None:
        if not 1 <= self.cpus <= MAX_CPUS:
            raise UsageError(f"the number of CPUs must be 1 to {MAX_CPUS}, not {self.cpus}")
        if self.total < MIN_MEMORY:
            raise UsageError(f"a job needs at least {MIN_MEMORY // MIB} MiB of memory; give more")
        if not 0 <= self._all_index_bytes <= self.total // 8:
            raise UsageError("the index may take at most an eighth of the memory; give it less")
        most = self._all_buffer_bytes // _LEAST_BUFFERS
        if not 1 <= self.shared_by <= most:
            raise UsageError(
                f"{self.total // MIB} MiB of memory can run 1 to {most} jobs at once, not "
                f"{self.shared_by}; give fewer, or 32 MiB more memory for each further one"
            )

    @property
    def total(self) -> int:
        if self.memory is not None:
            return self.memory
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return max(256 * MIB, min((128 + 64 * self.cpus) * MIB, machine // 4))

    @property
    def _all_index_bytes(self) -> int:
        return self.total // 16 if self.index_memory is None else self.index_memory

    @property
    def index_bytes(self) -> int:
        return self._all_index_bytes // self.shared_by

    @property
    def _buffer_bytes(self) -> int:
        return self._all_buffer_bytes // self.shared_by

    @property
    def _all_buffer_bytes(self) -> int:
        # The rest is the interpreter, its libraries, the maps at work and the dedupe tables.
        return self.total - 64 * MIB - self.total * 5 // 32 - self._all_index_bytes

    @property
    def workers(self) -> int:
        """Threads that hash, compress and seal. Each has its reads ahead and an open pack."""
        return max(1, min(-(-self.cpus // self.shared_by), self._buffer_bytes // (16 * MIB)))

    @property
    def _pack_bytes(self) -> int:
        return self._buffer_bytes - self.workers * READS_AHEAD * READ_SIZE

    @property
    def pack_size(self) -> int:
        """32 MiB, or less if that leaves too few packs to keep uploads going."""
        wanted = 2 * self.workers + 3
        fitting = (size for size in (32, 16, 8) if wanted * size * MIB <= self._pack_bytes)
        return next(fitting, 5) * MIB

    @property
    def pack_buffers(self) -> int:
        return max(self.workers + 1, min(self._pack_bytes // self.pack_size, 256))

    @property
    def fetchers(self) -> int:
        """Threads that download, each with a buffer for stored bytes and one for plain ones."""
        return max(2, min(self._pack_bytes // (2 * FETCH_SIZE), 256))

    @property
    def rewriters(self) -> int:
        """Threads of a prune that each hold a whole pack."""
        return max(1, min(self._buffer_bytes // (44 * MIB), 64))

    @property
    def small_fetchers(self) -> int:
        """How many may share those buffers, when what they download is scattered."""
        return min(4 * self.fetchers, 256)

"""What a job may use, and the one place where that memory is shared out."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.limits import LEAST_CPUS, Limits
from blockhaul.runtime.machine import available_cpus, has_gil, memory_limit, physical_memory
from blockhaul.runtime.seats import Seats

MIN_MEMORY = 128 * MIB
MAX_CPUS = 1024
_LEAST_BUFFERS = 22 * MIB  # reads ahead, two packs and the maps' packs

READ_SIZE = 2 * MIB
READS_AHEAD = 4
FETCH_SIZE = 4 * MIB

_MOST_THREADS = 8  # workers that one interpreter feeds before they queue for its lock
_THREADS_PER_PROCESS = 4
_PROCESS_MEMORY = 24 * MIB
_WORKER_MEMORY = 16 * MIB


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The cores, the bytes of memory and the rates for a job.

    `cpus` may be a fraction, and is by default what the affinity and the cgroup quota allow.
    `memory` is by default 256 MiB, and 64 MiB more for each core past the second, up to a quarter
    of the machine's and three quarters of the cgroup's. `index_memory` is the part of it for the
    dedupe index. `shared_by` jobs run side by side within it, and any more wait their turn.
    `processes` is how many a backup's workers are spread over; by default, as many as the GIL
    calls for.
    """

    cpus: float = field(default_factory=available_cpus)
    memory: int | None = None
    index_memory: int | None = None
    shared_by: int = 1
    limits: Limits = field(default_factory=Limits, compare=False)
    processes: int | None = None
    seats: Seats = field(default_factory=Seats, init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not LEAST_CPUS <= self.cpus <= MAX_CPUS:
            raise UsageError(
                f"the number of CPUs must be {LEAST_CPUS} to {MAX_CPUS}, not {self.cpus:g}"
            )
        if self.total < MIN_MEMORY:
            raise UsageError(f"a job needs at least {MIN_MEMORY // MIB} MiB of memory; give more")
        if not 0 <= self._all_index_bytes <= self.total // 8:
            raise UsageError("the index may take at most an eighth of the memory; give it less")
        most = self._all_buffer_bytes // _LEAST_BUFFERS
        if self.shared_by < 1 or (self.processes is not None and self.processes < 1):
            raise UsageError("the number of jobs or processes cannot be below 1; give 1 or more")
        if self.shared_by > most:
            raise UsageError(
                f"{self.total // MIB} MiB of memory limits the jobs at once to {most}, not "
                f"{self.shared_by}; give fewer, or 32 MiB more memory for each further one"
            )
        if self.processes is not None and self.processes > self._most_processes:
            raise UsageError(
                f"the cores ({self.cpus:g}) and {self.total // MIB} MiB of memory limit a job's "
                f"processes to {self._most_processes}, not {self.processes}; give fewer, "
                "or a core and 64 MiB for each"
            )

    @cached_property
    def total(self) -> int:
        if self.memory is not None:
            return self.memory
        wanted = max(256 * MIB, min((128 + 64 * self.cores) * MIB, physical_memory() // 4))
        limit = memory_limit()
        return wanted if limit is None else max(MIN_MEMORY, min(wanted, limit * 3 // 4))

    @cached_property
    def cores(self) -> int:
        """How many threads may compute at once."""
        return math.ceil(self.cpus)

    @property
    def jobs_running(self) -> int:
        return max(1, min(len(self.seats), self.shared_by))

    @property
    def _all_index_bytes(self) -> int:
        return self.total // 16 if self.index_memory is None else self.index_memory

    @property
    def index_bytes(self) -> int:
        return self._all_index_bytes // self.shared_by

    @property
    def _all_buffer_bytes(self) -> int:
        # The rest is the interpreter, its libraries, the maps at work and the dedupe tables.
        return self.total - 64 * MIB - self.total * 5 // 32 - self._all_index_bytes

    @property
    def _job_cores(self) -> int:
        return -(-self.cores // self.shared_by)

    @property
    def _most_processes(self) -> int:
        room = self._all_buffer_bytes // self.shared_by // (_PROCESS_MEMORY + _LEAST_BUFFERS)
        return max(1, min(self._job_cores, room))

    @cached_property
    def child_processes(self) -> int:
        """Those that take over a backup's hashing, compressing and sealing. May be 0."""
        count = self.processes
        if count is None:
            each = _WORKER_MEMORY + _PROCESS_MEMORY // _THREADS_PER_PROCESS
            workers = min(self._job_cores, self._all_buffer_bytes // self.shared_by // each)
            is_needed = has_gil() and min(self.cores, workers * self.shared_by) > _MOST_THREADS
            wanted = max(2, -(-workers // _THREADS_PER_PROCESS)) if is_needed else 1
            count = min(wanted, self._most_processes)
        return count if count > 1 else 0

    def for_small_files(self) -> Self:
        """With a process for each worker, unless their number is set. It has the same seats."""
        if self.processes is not None or not has_gil():
            return self
        budget = replace(self, processes=self._most_processes)
        object.__setattr__(budget, "seats", self.seats)
        return budget

    @property
    def _buffer_bytes(self) -> int:
        return self._all_buffer_bytes // self.shared_by - self.child_processes * _PROCESS_MEMORY

    @cached_property
    def workers(self) -> int:
        """Threads that hash, compress and seal. Each has its reads ahead and an open pack."""
        return max(1, min(self._job_cores, self._buffer_bytes // _WORKER_MEMORY))

    @property
    def _pack_bytes(self) -> int:
        return self._buffer_bytes - self.workers * READS_AHEAD * READ_SIZE

    @cached_property
    def pack_size(self) -> int:
        """32 MiB, or less if that leaves too few packs to keep uploads going."""
        wanted = 2 * self.workers + 3
        fitting = (size for size in (32, 16, 8) if wanted * size * MIB <= self._pack_bytes)
        return next(fitting, 5) * MIB

    @cached_property
    def pack_buffers(self) -> int:
        return max(self.workers + 1, min(self._pack_bytes // self.pack_size, 256))

    @cached_property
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

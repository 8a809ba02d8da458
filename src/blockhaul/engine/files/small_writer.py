"""Writing small files: on the caller's thread at first, and in mills once there have been many."""

import contextlib
import threading
from typing import Self

from blockhaul.engine.files.chunks import data_size
from blockhaul.engine.files.milling import MANY_FILES, write_files
from blockhaul.engine.mills.messages import Write, Written
from blockhaul.engine.mills.parent import Mills
from blockhaul.repository.listings import Entry
from blockhaul.runtime.budget import FETCH_SIZE
from blockhaul.runtime.buffers import allocate
from blockhaul.runtime.job import Job
from blockhaul.runtime.shared_memory import SharedRegion
from blockhaul.trees.target import OnRefusal
from blockhaul.volumes.throttled import pace_operations


class SmallWriter(contextlib.ExitStack):
    """For up to `threads` threads, each with a buffer from `allocate`."""

    def __init__(self, job: Job, root: int, on_refusal: OnRefusal) -> None:
        super().__init__()
        self._job = job
        self._root = root
        self._on_refusal = on_refusal
        self._budget = job.budget.for_small_files()
        self._turns = threading.Semaphore(self._budget.workers)
        self._starting = threading.Lock()
        self._files = 0
        self._memory: SharedRegion | None = None
        self._mills: Mills | None = None
        self.threads = self._budget.fetchers

    def __enter__(self) -> Self:
        if self._budget.child_processes:
            self._memory = SharedRegion(self.threads * FETCH_SIZE)
            self.callback(self._memory.close)
        return self

    def allocate(self, size: int) -> memoryview:
        return self._memory.allocate(size) if self._memory else allocate(size)

    def write(self, files: list[Entry], data: memoryview) -> tuple[bytes, int] | None:
        """As `write_files`."""
        self._files += len(files)
        with self._turns, self._job.measure("write", sum([file.size for file in files])):
            self._job.check()
            if self._job.budget.limits.iops:
                return self._write_paced(files, data)
            if self._memory and self._files >= MANY_FILES:
                return self._write_in_mill(self._memory, files, data)
            return write_files(self._root, files, data, self._on_refusal)

    def _write_paced(self, files: list[Entry], data: memoryview) -> tuple[bytes, int] | None:
        for file in files:
            pace_operations(self._job, size := data_size(file.chunks))
            if failure := write_files(self._root, [file], data, self._on_refusal):
                return failure
            data = data[size:]
        return None

    def _write_in_mill(
        self, memory: SharedRegion, files: list[Entry], data: memoryview
    ) -> tuple[bytes, int] | None:
        with self._starting:
            if self._mills is None:
                self._mills = Mills(memory, self._budget.child_processes, self._budget.workers)
                self.callback(self._mills.close)
        with self._mills.line() as line:
            line.send(Write(memory.offset_of(data), files), self._root)
            reply = line.receive(Written)
        self._job.pace("cpus", reply.writing.cpu)
        for refusal in reply.refusals:
            self._on_refusal(*refusal)
        return reply.failure

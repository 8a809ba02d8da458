"""How fast a tree's files are walked and read, from a sample of them."""

import contextlib
import random
import stat
import threading
import time
from collections.abc import Sequence

from blockhaul.engine.doctor.timer import Timer
from blockhaul.runtime.budget import READ_SIZE
from blockhaul.runtime.buffers import MIB, allocate, is_zero
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.trees.base import Item, Tree, UnreadableError
from blockhaul.volumes.throttled import ThrottledContent

_MOST_FILES = 20_000
_SAMPLE_SIZE = 16 * MIB


class TreeReading:
    """Half of the time is for the walk, and half for reading files from all over it."""

    def __init__(self, job: Job, trees: Sequence[Tree], block_size: int, seconds: float) -> None:
        if any(tree.is_stream for tree in trees):
            raise UsageError("a stream can be read only once; measure without a source")
        self.size = self.entries = self.total = self.zeros = 0
        self.sample: list[bytes] = []
        self._job, self._block_size = job, min(block_size, READ_SIZE)
        self._lock = threading.Lock()
        self._files: list[tuple[Tree, Item]] = []
        self._sampled = 0
        start = time.perf_counter()
        self._walk(trees, start + seconds / 2)
        walked, timer = time.perf_counter() - start, Timer(job)
        self._deadline = timer.start + seconds / 2
        with Pool(job, job.budget.workers, "read") as pool:
            pool.run(self._read, range(job.budget.workers))
        self.seconds, self.cores = timer.read()
        self.seconds += walked * self.total / max(1, self.size)  # the walk's share

    def _walk(self, trees: Sequence[Tree], deadline: float) -> None:
        chance, seen = random.Random(0), 0
        for tree in trees:
            for item in tree.walk(self._job, lambda path, cause: None):
                self.entries += 1
                self.size += item.size
                if stat.S_ISREG(item.mode):  # each has the same chance to be in the sample
                    seen += 1
                    place = seen - 1 if seen <= _MOST_FILES else chance.randrange(seen)
                    if place < _MOST_FILES:
                        self._files[place : place + 1] = [(tree, item)]
                if self.size and time.perf_counter() > deadline:
                    self._job.warn(
                        f"the walk was stopped after {self.entries:,} entries, so the size and the "
                        "time of a backup are only theirs; give a longer --duration"
                    )
                    break
        chance.shuffle(self._files)

    def _read(self, _: int) -> None:
        buffer = allocate(self._block_size)
        while file := self._next():
            with contextlib.suppress(UnreadableError), file[0].open(file[1]) as content:
                limited = ThrottledContent(content, self._job)
                while self._has_time():
                    if count := limited.read_into(buffer):
                        self._note(buffer[:count])
                    elif not limited.skip_hole():
                        break

    def _has_time(self) -> bool:
        self._job.check()
        return not self.total or time.perf_counter() < self._deadline

    def _next(self) -> tuple[Tree, Item] | None:
        with self._lock:
            return self._files.pop() if self._files and self._has_time() else None

    def _note(self, data: memoryview) -> None:
        self._job.advance(len(data))
        with self._lock:
            self.total += len(data)
            if is_zero(data):
                self.zeros += len(data)
            elif self._sampled < _SAMPLE_SIZE:
                self._sampled += len(data)
                self.sample.append(bytes(data))

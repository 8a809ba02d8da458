"""One thread's time, cut into stages, and handed to its job several times a second."""

from collections import defaultdict
from time import perf_counter, thread_time

from blockhaul.runtime.job import Job

_REPORT_EVERY = 0.05


class Stopwatch:
    def __init__(self, job: Job) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._job = job
        self._cpu: defaultdict[str, float] = defaultdict(float)
        self._sizes: defaultdict[str, int] = defaultdict(int)
        self._wants_cpu = job.wants_cpu_times
        self._mark, self._cpu_mark = perf_counter(), thread_time()
        self._due = self._mark + _REPORT_EVERY

    def lap(self, stage: str, size: int = 0) -> None:
        """The time since the last call went into `stage`, which took in `size` bytes."""
        before, self._mark = self._mark, perf_counter()
        self.seconds[stage] += self._mark - before
        if self._wants_cpu:
            before, self._cpu_mark = self._cpu_mark, thread_time()
            self._cpu[stage] += self._cpu_mark - before
            self._sizes[stage] += size

    def skip(self) -> float:
        """The time since the last call, which goes into no stage."""
        before, self._mark = self._mark, perf_counter()
        if self._wants_cpu:
            self._cpu_mark = thread_time()
        return self._mark - before

    def add(self, stage: str, seconds: float, cpu: float = 0.0, size: int = 0) -> None:
        """Time that was measured elsewhere."""
        self.seconds[stage] += seconds
        self._cpu[stage] += cpu
        self._sizes[stage] += size

    @property
    def is_due(self) -> bool:
        return self._mark >= self._due

    def report(self) -> None:
        self._job.spend(self.seconds, self._cpu, self._sizes)
        self.seconds, self._cpu = defaultdict(float), defaultdict(float)
        self._sizes = defaultdict(int)
        self._due = self._mark + _REPORT_EVERY

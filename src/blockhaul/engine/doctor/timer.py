"""Timing one measurement, apart from the CPU time that was used before it."""

import time
from typing import NamedTuple

from blockhaul.runtime.job import Job


class Lap(NamedTuple):
    seconds: float
    cores: float
    """CPU seconds a second."""


class Timer:
    def __init__(self, job: Job) -> None:
        job.pace_cpu()  # charges a CPU limit with what was used so far
        job.pace_cpu()  # and waits until that is paid off
        self.start, self._used = time.perf_counter(), time.process_time()

    def read(self) -> Lap:
        seconds = time.perf_counter() - self.start
        return Lap(seconds, (time.process_time() - self._used) / seconds)

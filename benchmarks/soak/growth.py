"""Whether a process that is never killed grows.

The first third of its life warms it up, and the last is held against the second. Memory goes by
the lower quartile and the others by the least, which is about what the process keeps between jobs.
A gateway is never between jobs, so the least of the sockets is held against their earlier median.
"""

import contextlib
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.soak.lab import Lab
from benchmarks.soak.run import Run, SoakError

LEAST_MINUTES = 15
"""In a shorter soak, pools and caches are still filling."""
_EVERY = 2
_POOL = 6  # the threads that the hub starts at need


class Use(NamedTuple):
    memory: float
    """Resident, in MiB, but for files: the kernel drops those pages as it likes."""
    threads: float
    files: float
    """Descriptors of all that is no socket."""
    sockets: float
    children: float


def thirds(samples: list[Use]) -> list[Use]:
    def usual(part: list[Use]) -> Use:
        memory, *counts = zip(*part, strict=True)
        return Use(sorted(memory)[len(memory) // 4], *map(min, counts))

    count = len(samples)
    return [usual(samples[count * each // 3 : count * (each + 1) // 3]) for each in range(3)]


def grown(samples: list[Use]) -> Iterator[str]:
    _, before, after = thirds(samples)
    middle = samples[len(samples) // 3 : 2 * len(samples) // 3]
    before = before._replace(sockets=statistics.median(each.sockets for each in middle))
    allowed = Use(max(3, 0.05 * before.memory), threads=_POOL, files=3, sockets=3, children=0)
    for what, old, new, most in zip(Use._fields, before, after, allowed, strict=True):
        if new - old > most:
            yield f"{what} grew from {old:.0f} to {new:.0f}"


class Growth:
    def __init__(self, run: Run, lab: Lab, watched: Callable[[], dict[str, int]]) -> None:
        """`watched` gives the ids of the processes, by name."""
        self._run, self._lab, self._watched = run, lab, watched
        self.samples: dict[str, list[Use]] = defaultdict(list)

    def watch(self) -> None:
        while not self._run.over.wait(_EVERY):
            for service in list(self._lab.services.values()):
                if service.has_died():
                    raise SoakError(f"{service.name} ended by itself; see {service.log}")
            for name, pid in self._watched().items():
                with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                    self.samples[name].append(_use_of(psutil.Process(pid)))

    def judge(self, record: Path) -> None:
        record.write_text(json.dumps(self.samples))
        if self._run.seconds >= 60 * LEAST_MINUTES:
            for name, samples in self.samples.items():
                for what in grown(samples):
                    self._run.fail(f"{name}: {what}; its samples are in {record}")


def _use_of(process: psutil.Process) -> Use:
    with process.oneshot():
        status = Path(f"/proc/{process.pid}/status").read_text()
        memory = sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))) / 1024
        children = len(process.children(recursive=True))
        sockets = list(_are_sockets(process.pid))
        return Use(memory, process.num_threads(), sockets.count(False), sum(sockets), children)


def _are_sockets(pid: int) -> Iterator[bool]:
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield str(descriptor.readlink()).startswith("socket:")

"""What this process really has: its cores and memory, less what its control groups deny it."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from blockhaul.runtime.limits import LEAST_CPUS

_PROC = Path("/proc/self")


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def available_cpus() -> float:
    """An int, unless a quota makes it a fraction."""
    cpus = max(min([core_count(), *_cpu_quotas()]), LEAST_CPUS)
    return int(cpus) if cpus == int(cpus) else cpus


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory_limit() -> int | None:
    """The least that a control group allows, if that is less than the machine has."""
    files = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = (n for group in _groups(_PROC, "memory") for n in _numbers(group, *files))
    return min((limit for limit in limits if limit < physical_memory()), default=None)


def _cpu_quotas() -> Iterator[float]:
    for group in _groups(_PROC, "cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if period:
                yield quota / period


def _numbers(group: Path, *files: str) -> list[int]:
    """Those of the files that exist. "max" and -1, which mean no limit, are left out."""
    words: list[bytes] = []
    for name in files:
        with contextlib.suppress(OSError):
            words += (group / name).read_bytes().split()
    return [int(word) for word in words if word.isdigit() and len(word) <= 20]


@functools.cache
def _groups(proc: Path, controller: str) -> list[Path]:
    """The process's group and those above it, whose limits hold too, in cgroup v1 or v2."""
    try:
        memberships = os.fsdecode((proc / "cgroup").read_bytes())
        mounts = os.fsdecode((proc / "mountinfo").read_bytes())
    except OSError:
        return []
    places = {
        name: PurePosixPath(path)
        for names, path in re.findall(r"(?m)^\d+:([^:]*):(.*)$", memberships)
        for name in names.split(",")
    }
    groups: list[Path] = []
    mounted = r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$"
    for root, point, kind, options in re.findall(mounted, mounts):
        place = places.get("" if kind == "cgroup2" else controller)
        if place and (kind == "cgroup2" or controller in options.split(",")):
            root = _unescaped(root)  # in a container, the mount may start at its own group
            below = place.relative_to(root) if place.is_relative_to(root) else PurePosixPath()
            groups += (Path(_unescaped(point), each) for each in (below, *below.parents))
    return groups


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)


def has_rdma_device() -> bool:
    """One that this process can see: a container lists its host's in /sys, and cannot use them."""
    try:
        return any(name.startswith("uverbs") for name in os.listdir("/dev/infiniband"))
    except OSError:
        return False

"""Defaults from cgroups: from files laid out as the kernel does, and from a real group."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from blockhaul import Budget
from blockhaul.runtime import machine
from blockhaul.runtime.buffers import GIB, MIB
from tests.support.programs import unavailable


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    """Eight cores and 64 GiB, in the groups given. A mount is its root, type and options."""
    monkeypatch.setattr(machine, "_PROC", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64 * GIB, "SC_PAGE_SIZE": 1}.get)

    def lay_out(memberships, mounts, files):
        (tmp_path / "cgroup").write_text(memberships)
        lines = [
            f"30 24 0:26 {root} {tmp_path}/c\\040g/{point} rw shared:4 - {kind} cgroup {options}\n"
            for point, (root, kind, options) in mounts.items()
        ]
        (tmp_path / "mountinfo").write_text("".join(lines))
        for name, content in files.items():
            (path := tmp_path / "c g" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")
        return Budget()

    return lay_out


V2 = {"v2": ("/", "cgroup2", "rw")}


def test_with_no_limits_the_affinity_counts(kernel):
    budget = kernel("0::/a\n", V2, {"v2/a/cpu.max": "max 100000", "v2/a/memory.max": "max"})
    assert (budget.cpus, budget.total) == (8, 640 * MIB)


def test_the_tightest_limit_on_the_way_to_the_root_counts(kernel):
    files = {
        "v2/pod/cpu.max": "150000 100000",
        "v2/pod/job/cpu.max": "400000 100000",
        "v2/pod/memory.max": GIB,
        "v2/pod/job/memory.high": 200 * MIB,
        "v2/other/cpu.max": "1000 100000",
    }
    budget = kernel("0::/pod/job\n", V2, files)
    assert (budget.cpus, budget.workers, budget.total) == (1.5, 2, 150 * MIB)


def test_version_1_is_read_where_a_container_sees_only_its_own_group(kernel):
    mounts = {
        "cpu": ("/docker/1", "cgroup", "rw,cpu,cpuacct"),
        "memory": ("/docker/1", "cgroup", "rw,memory"),
    }
    files = {
        "cpu/cpu.cfs_quota_us": 300000,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 9223372036854771712,
    }
    budget = kernel("4:cpu,cpuacct:/docker/1\n3:memory:/docker/1\n0::/\n", mounts, files)
    assert (repr(budget.cpus), budget.total, machine.memory_limit()) == ("3", 320 * MIB, None)


def test_a_tiny_group_still_gets_the_least_that_works(kernel):
    budget = kernel("0::/\n", V2, {"v2/cpu.max": "1000 1000000", "v2/memory.max": 100 * MIB})
    assert (budget.cpus, budget.workers, budget.total) == (0.01, 1, 128 * MIB)


@pytest.mark.slow
def test_the_limits_of_a_real_group_are_found():
    name, top = f"blockhaul-test-{os.getpid()}", Path("/sys/fs/cgroup")
    if (top / "cgroup.controllers").exists():
        limits = {top / name: {"cpu.max": "50000 100000", "memory.max": 200 * MIB}}
    else:
        own = {kind: machine._groups(machine._PROC, kind)[0] for kind in ("cpu", "memory")}
        limits = {
            own["cpu"] / name: {"cpu.cfs_period_us": 100000, "cpu.cfs_quota_us": 50000},
            own["memory"] / name: {"memory.limit_in_bytes": 200 * MIB},
        }
    try:
        try:
            for group, files in limits.items():
                group.mkdir()
                for file, value in files.items():
                    (group / file).write_text(str(value))
        except OSError as error:
            unavailable(f"no control group can be made: {error}")
        enter = "".join(f"echo $$ > {group}/cgroup.procs; " for group in limits)
        code = "from blockhaul import Budget; print(Budget().cpus, Budget().total >> 20)"
        command = ["sh", "-ec", enter + 'exec "$@"', "sh", sys.executable, "-c", code]
        assert subprocess.check_output(command, text=True).split() == ["0.5", "150"]
    finally:
        for group in filter(Path.exists, limits):
            group.rmdir()

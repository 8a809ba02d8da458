import os

import pytest

from blockhaul import Budget, UsageError
from blockhaul.runtime.budget import FETCH_SIZE, READ_SIZE, READS_AHEAD
from blockhaul.runtime.buffers import GIB, MIB


@pytest.mark.parametrize(
    ("cpus", "machine", "mebibytes"),
    [(1, 64 * GIB, 256), (2, 64 * GIB, 256), (4, 64 * GIB, 384), (64, 4 * GIB, 1024), (8, 1, 256)],
)
def test_the_default_memory_follows_the_cores(monkeypatch, cpus, machine, mebibytes):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": machine, "SC_PAGE_SIZE": 1}.get)
    assert Budget(cpus).total == mebibytes * MIB


def test_the_default_cores_are_those_the_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 5, 9})
    assert Budget().cpus == 3


def test_the_buffers_of_any_budget_leave_room_for_the_interpreter():
    for cpus in (1, 2, 3, 8, 64, 1024):
        for memory in [*range(128 * MIB, GIB, 7 * MIB), 64 * GIB]:
            for index in (None, 0, memory // 8):
                budget = Budget(cpus, memory, index)
                room = memory - 64 * MIB - budget.index_bytes
                reads = budget.workers * READS_AHEAD * READ_SIZE
                assert reads + budget.pack_buffers * budget.pack_size <= room
                assert reads + budget.fetchers * 2 * FETCH_SIZE <= room
                assert 1 <= budget.workers <= cpus
                assert budget.pack_buffers > budget.workers  # or uploads would stall every worker


@pytest.mark.parametrize(
    "wrong",
    [{"cpus": 0}, {"cpus": 1025}, {"memory": 128 * MIB - 1}, {"memory": 0}, {"index_memory": -1}],
)
def test_an_impossible_budget_is_refused(wrong):
    with pytest.raises(UsageError):
        Budget(**wrong)

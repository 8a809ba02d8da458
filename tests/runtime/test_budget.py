import os
import sys

import pytest

from blockhaul import Budget, UsageError
from blockhaul.runtime import budget as budget_module
from blockhaul.runtime.budget import FETCH_SIZE, READ_SIZE, READS_AHEAD
from blockhaul.runtime.buffers import GIB, MIB


@pytest.mark.parametrize(
    ("cpus", "machine", "mebibytes"),
    [(1, 64 * GIB, 256), (2, 64 * GIB, 256), (4, 64 * GIB, 384), (64, 4 * GIB, 1024), (8, 1, 256)],
)
def test_the_default_memory_follows_the_cores(monkeypatch, cpus, machine, mebibytes):
    monkeypatch.setattr(budget_module, "memory_limit", lambda: None)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": machine, "SC_PAGE_SIZE": 1}.get)
    assert Budget(cpus=cpus).total == mebibytes * MIB


@pytest.mark.parametrize(
    ("cpus", "memory", "has_gil", "processes"),
    [
        (8, None, True, 0),
        (9, GIB, True, 3),
        (64, 4 * GIB, True, 16),
        (64, 4 * GIB, False, 0),
        (64, 128 * MIB, True, 0),
    ],
)
def test_processes_are_used_once_the_gil_would_be_the_limit(
    monkeypatch, cpus, memory, has_gil, processes
):
    monkeypatch.setattr(sys, "_is_gil_enabled", lambda: has_gil, raising=False)
    assert Budget(cpus=cpus, memory=memory).child_processes == processes
    assert Budget(cpus=cpus, memory=memory, processes=1).child_processes == 0


def test_the_buffers_of_any_budget_leave_room_for_the_interpreter():
    for cpus in (0.5, 1, 2, 3, 8, 9, 64, 1024):
        for memory in [*range(128 * MIB, GIB, 7 * MIB), 64 * GIB]:
            for index in (None, 0, memory // 8):
                budget = Budget(cpus=cpus, memory=memory, index_memory=index)
                room = memory - 64 * MIB - budget.index_bytes - budget.child_processes * 24 * MIB
                reads = budget.workers * READS_AHEAD * READ_SIZE
                assert reads + budget.pack_buffers * budget.pack_size <= room
                assert reads + budget.fetchers * 2 * FETCH_SIZE <= room
                assert 1 <= budget.workers < cpus + 1
                assert budget.pack_buffers > budget.workers  # or uploads would stall every worker


@pytest.mark.parametrize(
    "wrong",
    [
        {"cpus": 0},
        {"cpus": 1025},
        {"memory": 128 * MIB - 1},
        {"memory": 0},
        {"index_memory": -1},
        {"cpus": float("nan")},
        {"processes": 0},
        {"cpus": 2, "processes": 3},
        {"cpus": 2, "memory": 128 * MIB, "processes": 2},
    ],
)
def test_an_impossible_budget_is_refused(wrong):
    with pytest.raises(UsageError):
        Budget(**wrong)


def test_more_cores_never_mean_fewer_workers_than_threads_would_give():
    for memory in range(128 * MIB, 2 * GIB, 64 * MIB):
        least = Budget(cpus=8, memory=memory).workers
        assert all(Budget(cpus=cpus, memory=memory).workers >= least for cpus in range(9, 70))

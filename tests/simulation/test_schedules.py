"""Random schedules. `python -m benchmarks.simulation` runs many more, and shows one that fails."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.simulation.schedules import COMMON, RARE, missed, run_schedule


def reached_by(seeds):
    return sum((run_schedule(seed).reached for seed in seeds), Counter())


def test_two_schedules_lose_nothing_and_leave_no_garbage():
    assert not missed(reached_by(range(2)), "backup succeeded, prune succeeded")


@pytest.mark.slow
def test_a_few_hundred_schedules_do_the_same_and_reach_the_rare_cases():
    assert not missed(reached_by(range(2, 300)), COMMON, RARE)


@pytest.mark.slow
def test_a_seed_gives_the_same_calls_in_any_interpreter_whatever_ran_before():
    def digest(hash_seed, seeds):
        program = (
            "import zlib; from tests.simulation.schedules import run_schedule\n"
            f"traces = {{seed: run_schedule(seed).trace for seed in {seeds}}}\n"
            "print(zlib.crc32(repr(sorted(traces.items())).encode()))"
        )
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        root = Path(__file__).parents[2]
        return subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=root)

    assert digest("1", range(20)) == digest("2", range(20)[::-1])

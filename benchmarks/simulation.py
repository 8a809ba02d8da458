"""Many random schedules of backups, forgets and prunes, and what they reached.

Run it from the checkout, with the test extra: python -m benchmarks.simulation --schedules 10000
"""

import argparse
import re
import sys
import time
from collections import Counter

from tests.simulation.machine import ViolationError
from tests.simulation.mutants import MUTANTS, mutated
from tests.simulation.schedules import COMMON, RARE, RAREST, missed, run_schedule

ENOUGH_TO_REACH_ALL = 5000


def run(seeds: range) -> int:
    events, schedules, failures, calls = Counter(), Counter(), 0, 0
    for seed in seeds:
        try:
            world = run_schedule(seed)
        except ViolationError as error:
            print(f"seed {seed}: {error}", flush=True)
            failures += 1
            continue
        events.update(world.reached)
        schedules.update(world.reached.keys())
        calls += len(world.trace)
    print(f"{'times':>9} {'schedules':>9}")
    for event in sorted(events):
        print(f"{events[event]:9,} {schedules[event]:9,}  {event}")
    print(
        f"{len(seeds):,} schedules, {failures:,} failed; {calls:,} steps in "
        f"{time.process_time():.0f} s of CPU"
    )
    if unreached := missed(events, COMMON, RARE, RAREST):
        print(f"not reached: {', '.join(unreached)}")
    return int(bool(failures or (unreached and len(seeds) >= ENOUGH_TO_REACH_ALL)))


def show(seed: int) -> int:
    try:
        trace, failure = run_schedule(seed).trace, None
    except ViolationError as error:
        trace, failure = error.trace, error
    for line in [*map(" ".join, trace), str(failure or "nothing is wrong")]:
        print(re.sub(r"([0-9a-f]{6})[0-9a-f]{10,}", r"\1", line))
    return int(failure is not None)


def hunt(seeds: range) -> int:
    """How strong chance is. The scripts catch every mutant, so a survivor is no failure."""

    def fails(seed: int) -> bool:
        try:
            run_schedule(seed)
        except ViolationError:
            return True
        return False

    for step, mutant in MUTANTS.items():
        with mutated(mutant):
            print(f"{next(filter(fails, seeds), 'none'):>6}  {step}", flush=True)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--schedules", type=int, default=10_000, metavar="N")
    add("--first", type=int, default=0, metavar="SEED")
    add("--show", type=int, metavar="SEED", help="print every call of one schedule")
    add("--mutants", action="store_true", help="find the first seed that catches each mutant")
    arguments = parser.parse_args()
    if arguments.show is not None:
        return show(arguments.show)
    seeds = range(arguments.first, arguments.first + arguments.schedules)
    return hunt(seeds) if arguments.mutants else run(seeds)


if __name__ == "__main__":
    sys.exit(main())

"""How scripts are registered and run, and the states and calls that they share."""

import functools
import itertools

from tests.simulation.disks import BLOCKS
from tests.simulation.world import simulated

SCRIPTS = {}

OLD, NEW, OTHER = (dict.fromkeys(BLOCKS, value) for value in range(3))
HALF = OLD | {0: 1, 128: 1}
LESS = HALF | {1: 1}
PLAN, VERDICT = ("put", "/plan$"), ("put", "/verdict$")
LEASE, COMMIT, MARK = (("put", f"^{area}/") for area in ("leases", "snapshots", "marks"))


def script(steps=None, *, variants=((),), **store):
    """Registers a function of a world, which runs once with each variant as further arguments.

    The registered one returns the stops that were missed, since those leave it testing less.
    """
    if steps is None:
        return functools.partial(script, variants=variants, **store)

    def run():
        missed = []
        for variant in variants:
            with simulated(**store) as world:
                steps(world, *variant)
                world.settle()
            missed += world.missed_stops
        return missed

    SCRIPTS[steps.__name__] = run
    return steps


def sweep(verbs="put|get|list|delete", pattern="", **store):
    """The same for each call of one process. `stop(process)` runs it up to that call."""

    def register(steps):
        def run():
            missed = []
            for nth in itertools.count(1):
                calls = []

                def stop(process, nth=nth, calls=calls):
                    calls.append(process.until(verbs, pattern, nth).call)
                    return process

                with simulated(nth, **store) as world:
                    steps(world, stop)
                    world.settle()
                if not any(calls):
                    break
                missed += world.missed_stops
            return missed if nth > 1 else [(verbs, pattern)]

        SCRIPTS[steps.__name__] = run
        return steps

    return register


def forgotten(world, name="a", state=OLD):
    snapshot = world.saved(name, state)
    world.forget(snapshot).finish()
    return snapshot


def with_work_for_a_prune(world):
    """Packs to delete and to shrink, a dead backup, and a snapshot that stays."""
    forgotten(world)
    kept = world.saved("a", HALF)
    forgotten(world, "b", OTHER)
    world.backup("c", dict.fromkeys(BLOCKS, 3)).until(*COMMIT).kill()
    return kept


def newest(world):
    return list(world.seen)[-1]

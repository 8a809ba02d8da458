"""The resources that the options allow a command."""

import contextlib
import math
import os
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from blockhaul.api import Budget, Limits, UsageError
from blockhaul.cli.control import listening
from blockhaul.cli.output import say
from blockhaul.runtime import cpu_clock
from blockhaul.runtime.machine import memory_limit
from blockhaul.runtime.priority import lower_priority
from blockhaul.runtime.units import size_text

RATES = ("upload", "download", "read", "iops")


@contextlib.contextmanager
def applied(arguments: Namespace) -> Iterator[None]:
    """While it lasts, `arguments.budget` is what the command's jobs may use.

    Enter it before any thread starts, since threads inherit their cores and their priority.
    """
    if isinstance(arguments.cpus, frozenset):
        _pin(arguments.cpus)
    if arguments.background and (error := lower_priority()):
        say(f"warning: --background could not take the lowest priority ({error}); use the limits")
    given = {name: getattr(arguments, name, None) for name in ("cpus", "memory", "processes")}
    chosen: dict[str, Any] = {
        name: value for name, value in given.items() if isinstance(value, int | float)
    }
    budget = arguments.budget = Budget(**chosen, limits=Limits(**rates_given(arguments)))
    if (limit := memory_limit()) and budget.total > limit:
        say(
            f"warning: the job may use {size_text(budget.total)} of memory, and its cgroup allows "
            f"{size_text(limit)}, so it may be killed; lower --memory, or raise that limit"
        )
    cpu_clock.count_whole_process()
    with listening(arguments.command, budget):
        yield


def budget_of(arguments: Namespace) -> Budget:
    budget: Budget = arguments.budget
    return budget


def rates_given(arguments: Namespace) -> dict[str, float | None]:
    """None is for one that is turned off."""
    rates = {name: getattr(arguments, f"limit_{name}") for name in RATES}
    return {name: None if math.isinf(rate) else rate for name, rate in rates.items() if rate}


def limit_text(name: str, value: float | None) -> str:
    if value is None:
        return "off"
    return f"{value:g}" if name in ("cpus", "iops") else f"{size_text(value)}/s"


def _pin(cores: frozenset[int]) -> None:
    allowed = os.sched_getaffinity(0)
    if missing := cores - allowed:
        raise UsageError(
            f"--cpus names core {min(missing)}, and this process may run only on "
            f"{','.join(map(str, sorted(allowed)))}; choose among those"
        )
    os.sched_setaffinity(0, cores)

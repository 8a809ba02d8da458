"""`blockhaul limit`."""

from argparse import Namespace

import msgspec

from blockhaul.api import BlockhaulError, Limits, UsageError
from blockhaul.cli.control import ask_all
from blockhaul.cli.output import print_json, print_table, say
from blockhaul.cli.resources import RATES, limit_text, rates_given
from blockhaul.cli.statuses import DONE, FAILED


def limit(arguments: Namespace) -> int:
    if isinstance(arguments.cpus, frozenset):
        raise UsageError("a running job takes a count of cores; pin it with `taskset -a -p`")
    changes = rates_given(arguments) | ({} if arguments.cpus is None else {"cpus": arguments.cpus})
    Limits(**changes)  # refuses what no job would take
    if arguments.all and arguments.pid is not None:
        raise UsageError("give a PID or --all, not both")
    if changes and arguments.pid is None and not arguments.all:
        raise UsageError(
            "give the PID of the job to change, or --all; `blockhaul limit` lists them"
        )
    found = ask_all(arguments.pid, changes)
    if not found and arguments.pid is not None:
        raise BlockhaulError(
            f"process {arguments.pid} is no blockhaul job of yours; `blockhaul limit` lists them"
        )
    names = ("cpus", *RATES)
    if arguments.json:
        print_json(msgspec.to_builtins(found))
    elif rows := [
        [str(each.pid), each.command, *(limit_text(name, each.limits[name]) for name in names)]
        for each in found
        if each.limits.keys() >= set(names)
    ]:
        print_table([["PID", "COMMAND", *map(str.upper, names)], *rows])
    if not found:
        say("no job of yours is running")
    for each in (failed := [each for each in found if each.error]):
        say(f"error: process {each.pid} is unchanged: {each.error}")
    return FAILED if failed else DONE

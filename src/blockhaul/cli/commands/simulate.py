"""`blockhaul simulate`."""

import asyncio
import contextlib
import os
import time
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from blockhaul.cli.admin.connecting import connect_to_hub
from blockhaul.cli.output import print_json, print_lines, say
from blockhaul.cli.statuses import DONE, FAILED
from blockhaul.cli.until_stopped import run_until_stopped
from blockhaul.fleet.client import HubClient
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.extras import needing
from blockhaul.runtime.units import counted, duration_text

with needing("spoke"):
    from blockhaul.fleet.simulation.fleet import MOST_JOBS, Plan, Simulation, simulation
    from blockhaul.fleet.simulation.script import Script
    from blockhaul.fleet.simulation.throwaway import throwaway_hub

_LINE_INTERVAL = 5.0
_MOST_NAMED = 10


def simulate(arguments: Namespace) -> int:
    if not 0 <= arguments.jobs <= MOST_JOBS:
        raise UsageError(f"--jobs must be from 0 to {MOST_JOBS:,}")
    shares = (arguments.failures, arguments.hangs, arguments.crashes, arguments.disconnections)
    plan = Plan(
        spokes=arguments.spokes,
        script=Script(arguments.seed, arguments.job_length, *shares),
        sources=arguments.sources,
        slots=arguments.slots,
        attempts=arguments.attempts,
        patience=arguments.patience,
    )
    with contextlib.ExitStack() as stack:
        hubs = [connect_to_hub(Namespace(**vars(arguments), hub=url)) for url in arguments.hubs]
        if hubs:
            hubs[0].call("whoami")  # a wrong address is told at once, and not waited for
        else:
            started = stack.enter_context(throwaway_hub())
            hubs = [HubClient(started.url, started.token)]
            if arguments.stay:
                say(f"the throwaway hub is at {started.url}, and its token is {started.token}")
        status = run_until_stopped(_run(plan, hubs, arguments))
    if status is None:
        raise KeyboardInterrupt
    return status


async def _run(plan: Plan, hubs: Sequence[HubClient], arguments: Namespace) -> int:
    ca_file = arguments.ca_file or os.environ.get("BLOCKHAUL_HUB_CA_FILE")
    async with simulation(plan, hubs, ca_file, revoking=bool(arguments.hubs)) as simulated:
        document = await _work(simulated, arguments)
        if arguments.json:
            print_json(document)
        else:
            _print_summary(document)
        if arguments.stay:
            say("the spokes stay connected; Ctrl-C ends them")
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
    return FAILED if document["lost"] or document["duplicated"] else DONE


async def _work(simulated: Simulation, arguments: Namespace) -> dict[str, Any]:
    began = shown = time.monotonic()

    def show(over: int) -> None:
        nonlocal shown
        if not arguments.quiet and time.monotonic() > shown + _LINE_INTERVAL:
            shown = time.monotonic()
            say(f"{over:,} of {counted(arguments.jobs, 'job')} are over")

    if not arguments.quiet:
        say(f"connected {counted(arguments.spokes, 'spoke')}")
    await simulated.submit(arguments.jobs)
    tally = await simulated.settle(show)
    for what, jobs in ("lost", tally.lost), ("committed more than once", tally.duplicated):
        if jobs:
            say(
                f"error: {what}: {', '.join(jobs[:_MOST_NAMED])}" + ", …" * bool(jobs[_MOST_NAMED:])
            )
    mishaps = simulated.ledger.mishaps
    return {
        "spokes": arguments.spokes,
        "jobs": arguments.jobs,
        "succeeded": tally.succeeded,
        "failed": tally.failed,
        "lost": len(tally.lost),
        "duplicated": len(tally.duplicated),
        "seconds": time.monotonic() - began,
        "runs": tally.runs,
        "failures": mishaps["failure"],
        "hangs": mishaps["hang"],
        "crashes": mishaps["crash"],
        "disconnections": mishaps["disconnection"],
        "seed": arguments.seed,
    }


def _print_summary(document: dict[str, Any]) -> None:
    def listed(*keys: str) -> str:
        return ", ".join(f"{key} {document[key]:,}" for key in keys)

    print_lines(
        f"{counted(document['jobs'], 'job')} on {counted(document['spokes'], 'spoke')} "
        f"in {duration_text(document['seconds'])}",
        listed("succeeded", "failed", "lost", "duplicated"),
        f"on the way: {listed('failures', 'hangs', 'crashes', 'disconnections')}",
    )

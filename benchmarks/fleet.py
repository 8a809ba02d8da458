"""Simulated spokes on two replicas of a hub and PostgreSQL, all on this machine.

Run it from the checkout, with the test and hub extras: python -m benchmarks.fleet --work DIR
"""

import argparse
import asyncio
import gc
import math
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.fleet_lab import Lab, running_lab, work_through_faults
from blockhaul.fleet.simulation.fleet import Plan, Simulation, simulation
from blockhaul.fleet.simulation.script import Script

MIB = 1 << 20
STEADY = ("idle", "latency", "cpu")
PARTS = ("faults", *STEADY, "scale")


def show(text: str, met: bool | None = None, target: str = "") -> None:
    verdict = "" if met is None else f" (target {target}: {'met' if met else 'MISSED'})"
    print(f"- {text}{verdict}", flush=True)


async def reckon(fleet: Simulation) -> bool:
    began = time.monotonic()

    def progress(over: int) -> None:
        nonlocal began
        if time.monotonic() > began + 10:
            began = time.monotonic()
            print(f"  {over:,} of {len(fleet.accepted):,} are over", file=sys.stderr)

    tally = await fleet.settle(progress)
    is_sound = not (tally.lost or tally.duplicated)
    show(
        f"{len(fleet.accepted):,} jobs in {tally.runs:,} runs: {tally.succeeded:,} succeeded, "
        f"{tally.failed} failed, {len(tally.lost)} lost, {len(tally.duplicated)} committed twice",
        is_sound,
        "none lost or committed twice",
    )
    for job in (*tally.lost, *tally.duplicated)[:5]:
        print(f"  {job}: {fleet.ledger.stories[job]}", file=sys.stderr)
    return is_sound


async def faults(lab: Lab, fleet: Simulation, options: argparse.Namespace) -> bool:
    began = time.monotonic()
    struck = await work_through_faults(lab, fleet, options.jobs, options.fault_seconds)
    for fault, in_flight in struck.items():
        show(f"{fault}: {in_flight:,} jobs were at the spokes", in_flight > 0, "some")
    is_sound = await reckon(fleet)
    mishaps = ", ".join(f"{name} {count:,}" for name, count in fleet.ledger.mishaps.most_common())
    show(f"it took {time.monotonic() - began:.0f} s; at the spokes: {mishaps or 'no mishap'}")
    return is_sound and all(struck.values())


async def idle(lab: Lab, fleet: Simulation, options: argparse.Namespace) -> bool:
    before, began = lab.cpu_seconds(), time.monotonic()
    await asyncio.sleep(options.idle_seconds)
    seconds = time.monotonic() - began
    *replicas, database, own = (
        (new - old) / seconds for old, new in zip(before, lab.cpu_seconds(), strict=True)
    )
    cores, memory = max(replicas), max(lab.memory()) / MIB
    show(f"idle, the busier replica: {cores:.3f} cores", cores < 0.2, "0.2 at 1,000 spokes")
    show(f"idle, the larger replica: {memory:.0f} MiB", memory < 300, "300 at 1,000 spokes")
    show(f"idle, the database: {database:.3f} cores; the simulator: {own:.3f} cores")
    online = (await fleet.ask(lambda hub: hub.call("summary"))).spokes["online"]
    show(f"{online:,} spokes are online", online == len(fleet.sites), "all")
    return online == len(fleet.sites)


async def latency(lab: Lab, fleet: Simulation, options: argparse.Namespace) -> bool:
    """From before the request that starts a job, to the call of the spoke's engine."""
    requests = []
    for _ in range(options.samples):  # on the clock, so that a slow reply hides no later delay
        requests.append(asyncio.create_task(fleet.submit(1)))
        await asyncio.sleep(1 / options.rate)
    jobs = [job for (job,) in await asyncio.gather(*requests)]
    is_sound = await reckon(fleet)
    stories = fleet.ledger.stories
    delays = sorted((stories[job].arrived or math.inf) - fleet.accepted[job] for job in jobs)
    median, p99 = (delays[math.ceil(share * len(delays)) - 1] for share in (0.5, 0.99))
    show(
        f"{len(delays):,} jobs to idle spokes, {options.rate:g} a second: median {median:.3f} s, "
        f"99th percentile {p99:.3f} s, most {delays[-1]:.3f} s",
        p99 <= 1,
        "1 s",
    )
    return is_sound


async def cpu(lab: Lab, fleet: Simulation, options: argparse.Namespace) -> bool:
    """Nothing is taken off for the idle load, nor for listing the jobs at the end."""
    before, began = lab.cpu_seconds(), time.monotonic()
    await fleet.submit(options.cpu_jobs)
    is_sound = await reckon(fleet)
    seconds = time.monotonic() - began
    await workflows_ended(lab)
    *replicas, database, own = (
        (new - old) / options.cpu_jobs for old, new in zip(before, lab.cpu_seconds(), strict=True)
    )
    total = sum(replicas) + database
    show(
        f"CPU for each of {options.cpu_jobs:,} jobs: {total:.4f} s, of which {sum(replicas):.4f} "
        f"in the replicas and {database:.4f} in the database",
        total <= 0.05,
        "0.05 s",
    )
    show(
        f"{options.cpu_jobs / seconds:.0f} jobs a second; the larger replica has "
        f"{max(lab.memory()) / MIB:.0f} MiB; the simulator took {own:.4f} s for each"
    )
    show(f"the replicas have turned {lab.turned_away():,} requests away as too many")
    return is_sound


async def workflows_ended(lab: Lab) -> None:
    """A job's workflow may go on after the job, and its CPU time counts."""
    open_ones = """SELECT count(*) FROM dbos.workflow_status
        WHERE name = 'job' AND status IN ('PENDING', 'ENQUEUED')"""
    with lab.database.connect() as connection:
        async with asyncio.timeout(600):
            while connection.execute(open_ones).fetchone()[0]:
                await asyncio.sleep(0.5)


async def measure(lab: Lab, plan: Plan, parts: list, options: argparse.Namespace) -> bool:
    began = time.monotonic()
    async with simulation(plan, lab.clients()) as fleet:
        own = psutil.Process().memory_info().rss / MIB
        seconds = time.monotonic() - began
        show(f"{plan.spokes:,} spokes enrolled in {seconds:.1f} s; the simulator has {own:.0f} MiB")
        return all([await part(lab, fleet, options) for part in parts])


def run(title: str, plan: Plan, parts: list, options: argparse.Namespace) -> bool:
    print(f"\n## {title}\n", flush=True)
    folder = Path(tempfile.mkdtemp(prefix="fleet-", dir=options.work))
    folder.chmod(0o755)  # for the database's user
    print(f"  the replicas' logs are in {folder}", file=sys.stderr)
    with running_lab(folder) as lab:
        return asyncio.run(measure(lab, plan, parts, options))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fleet", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    add("--work", type=Path, required=True, metavar="DIR", help="for the database and the logs")
    for name, default, meaning in (
        ("spokes", 1000, "in all parts but scale"),
        ("scale-spokes", 10_000, "in scale, which repeats idle, latency and cpu"),
        ("jobs", 10_000, "in faults"),
        ("cpu-jobs", 3000, "in cpu"),
        ("samples", 500, "jobs in latency"),
        ("rate", 10.0, "of those, a second"),
        ("idle-seconds", 100.0, "two rounds of polls"),
        ("fault-seconds", 30.0, "twice the time after which a replica is taken for dead"),
        ("job-seconds", 1.0, "the median"),
        ("seed", 0, "of the jobs' lengths and mishaps"),
    ):
        text = f"{meaning} (default {default:g})"
        add(f"--{name}", type=type(default), default=default, metavar="N", help=text)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part: {', '.join(sorted(unknown))}")
    if min(options.jobs // 3, options.cpu_jobs, options.samples, options.rate) <= 0:
        parser.error("the sizes must be positive, and --jobs at least 3")
    return options


def main() -> int:
    options = parse_arguments()
    options.work.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop the servers
    gc.set_threshold(50_000)  # as the command does
    chosen, sound = options.parts or PARTS, []
    calm = Script(options.seed, options.job_seconds, 0, 0, 0, 0)
    steady = dict(zip(STEADY, (idle, latency, cpu), strict=True))
    if "faults" in chosen:
        plan = Plan(options.spokes, Script(options.seed, options.job_seconds))
        sound.append(run("faults", plan, [faults], options))
    if names := [name for name in STEADY if name in chosen]:
        parts = [steady[name] for name in names]
        sound.append(run(", ".join(names), Plan(options.spokes, calm), parts, options))
    if "scale" in chosen:
        sound.append(run("scale", Plan(options.scale_spokes, calm), [*steady.values()], options))
    return int(not all(sound))


if __name__ == "__main__":
    sys.exit(main())

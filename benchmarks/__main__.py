"""Measure blockhaul beside its peers, and print the results as Markdown."""

import argparse
import fcntl
import inspect
import json
import os
import platform
import signal
import sys
import time
import traceback
from pathlib import Path

from benchmarks import (
    diagnosis,
    exporting,
    limits,
    links,
    report,
    scaling,
    scenarios,
    targets,
    tracked,
    trees,
    upkeep,
)
from benchmarks.bench import Bench, Key, fresh_directory
from benchmarks.files import GIB
from benchmarks.measure import BenchmarkError, Sample, UnavailableError, run
from benchmarks.tools import Blockhaul, Borg, Cinder, Floor, Kopia, Restic
from benchmarks.workloads import Workloads

SCENARIOS = {
    "startup": (scenarios.startup, targets.startup),
    "random": (scenarios.random, targets.random),
    "usr": (scenarios.usr, targets.usr),
    "s3": (scenarios.s3, targets.s3),
    "cinder": (scenarios.cinder, targets.cinder),
    "sparse": (scenarios.sparse, targets.sparse),
    "zeros": (scenarios.zeros, targets.zeros),
    "changed": (scenarios.changed, targets.changed),
    "pages": (scenarios.pages, targets.none),
    "clone": (scenarios.clone, targets.clone),
    "latency": (scenarios.latency, targets.latency),
    "memory": (scenarios.memory, targets.memory),
    "tracking": (tracked.tracking, targets.tracking),
    "rbd": (tracked.rbd, targets.rbd),
    "resume": (upkeep.resume, targets.resume),
    "prune": (upkeep.prune, targets.prune),
    "aged": (upkeep.aged, targets.aged),
    "rates": (limits.rates, targets.rates),
    "least-memory": (limits.least_memory, targets.least_memory),
    "levels": (links.levels, targets.levels),
    "slow-link": (links.slow_link, targets.slow_link),
    "cores": (scaling.cores, targets.cores),
    "gil": (scaling.gil, targets.gil),
    "doctor": (diagnosis.doctor, targets.doctor),
    "small-files": (trees.small_files, targets.small_files),
    "usr-tree": (trees.usr_tree, targets.usr_tree),
    "dump": (trees.dump, targets.dump),
    "one-directory": (trees.one_directory, targets.one_directory),
    "file-requests": (trees.file_requests, targets.file_requests),
    "export-snapshot": (exporting.export_snapshot, targets.export_snapshot),
    "export-file": (exporting.export_file, targets.export_file),
    "sparse-20": (scenarios.sparse_20, targets.sparse),  # last: it takes the kept volumes' space
}
TOOLS = [tool.name for tool in (Blockhaul, Floor, Restic, Borg, Kopia, Cinder)]
WITH_PEERS = {"random", "usr", "s3", "cinder", "pages", "tracking", "slow-link"}
WITH_PEERS |= {"small-files", "usr-tree", "dump", "file-requests"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)} (default: all)")
    add("--work", type=Path, required=True, metavar="DIR", help="for volumes and repositories")
    add("--runs", type=int, default=1, metavar="N", help="report the medians of N runs")
    add("--scale", type=float, default=1.0, metavar="F", help="multiply every volume's size by F")
    add("--tools", default=",".join(TOOLS), help="default: those installed of %(default)s")
    add("--cache", choices=["warm", "cold"], default="warm", help="the page cache (default: warm)")
    add("--json", type=Path, metavar="FILE", help="also write every sample here")
    add(
        "--cinder-python",
        default=os.environ.get("CINDER_PYTHON"),
        metavar="PATH",
        help="an interpreter that has cinder and boto3 (default: $CINDER_PYTHON)",
    )
    options = parser.parse_args()
    options.tools = frozenset(options.tools.split(","))
    if unknown := (set(options.scenarios) - set(SCENARIOS)) | (options.tools - set(TOOLS)):
        parser.error(f"unknown scenario or tool: {', '.join(sorted(unknown))}")
    if options.runs < 1 or not 0 < options.scale < float("inf"):
        parser.error("--runs and --scale must be positive")
    if options.cinder_python:
        options.cinder_python = os.path.abspath(options.cinder_python)
        if not os.access(options.cinder_python, os.X_OK):
            parser.error(f"{options.cinder_python} is not a program")
    if "blockhaul" in options.tools and not Blockhaul().installed():
        parser.error(f"blockhaul is not installed for {sys.executable}")
    options.work = options.work.resolve()
    return options


def describe_setup(options: argparse.Namespace) -> list[str]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    lines = [
        f"{len(os.sched_getaffinity(0))} {platform.machine()} cores, {memory:.0f} GiB of memory, "
        f"Linux {platform.release()}, Python {platform.python_version()}",
        f"{options.cache} cache, median of {options.runs}, scale {options.scale:g}",
    ]
    if options.scale != 1:
        lines.append("Sizes below are named as at scale 1, and the targets are meant for that")
    for tool in (Blockhaul(), Restic(), Borg(), Kopia(), Cinder(options.cinder_python, "")):
        if tool.name in options.tools and (command := tool.version()):
            lines.append(run(command).output if tool.installed() else f"{tool.name}: not installed")
    return lines


def run_scenario(name: str, options: argparse.Namespace) -> dict[str, object]:
    scenario, targets_of = SCENARIOS[name]
    print(f"\n## {name}\n\n{inspect.getdoc(scenario)}\n", flush=True)
    if name not in WITH_PEERS and "blockhaul" not in options.tools:
        raise UnavailableError("it measures only blockhaul")
    start = time.monotonic()
    workloads = Workloads(options.work / "blockhaul-volumes", options.scale)
    runs: dict[Key, list[Sample]] = {}
    for number in range(options.runs):
        with fresh_directory(options.work / "blockhaul-scratch") as scratch:
            warm = options.cache == "warm"
            bench = Bench(workloads, scratch, options.tools, options.cinder_python, warm, number)
            for key, sample in scenario(bench):
                runs.setdefault(key, []).append(sample)
                if name != "startup":
                    print(f"  {', '.join(key)}: {sample.wall:.2f} s", file=sys.stderr)
    if not runs:
        raise UnavailableError("none of its tools was chosen and is installed")
    reached = list(targets_of(report.medians(runs)))
    print(report.table(runs), "", *map(report.target_line, reached), sep="\n", flush=True)
    print(f"  {name} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    return report.as_json(runs, reached)


def main() -> int:
    options = parse_arguments()
    options.work.mkdir(parents=True, exist_ok=True)
    try:
        fcntl.flock(os.open(options.work, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f"another benchmark is running in {options.work}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop servers and detach devices
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    setup = describe_setup(options)
    print("# Benchmarks\n", *(f"- {line}" for line in setup), sep="\n")
    results: dict[str, dict[str, object]] = {}
    for name in options.scenarios or SCENARIOS:
        try:
            results[name] = run_scenario(name, options)
        except UnavailableError as reason:
            print(f"Skipped: {reason}.", flush=True)
            results[name] = {"skipped": str(reason)}
        except Exception as error:  # the other scenarios are still worth having
            detail = str(error) if isinstance(error, BenchmarkError) else traceback.format_exc()
            print(f"**Failed**\n\n```\n{detail}\n```", flush=True)
            results[name] = {"failed": detail}
        if options.json:
            options.json.write_text(json.dumps({"setup": setup, "scenarios": results}, indent=1))
    return int(any("failed" in result for result in results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)

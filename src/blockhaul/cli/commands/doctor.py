"""`blockhaul doctor`."""

import os
from argparse import Namespace
from dataclasses import asdict

from blockhaul.api import find_sources, open_source
from blockhaul.api.diagnosis import Diagnosis
from blockhaul.cli.commands.backup import backup_options
from blockhaul.cli.connect import connect
from blockhaul.cli.control import limits_of
from blockhaul.cli.documents import Document, costs_of
from blockhaul.cli.output import print_json, print_lines, print_table
from blockhaul.cli.resources import RATES, budget_of, limit_text
from blockhaul.cli.statuses import DONE, FAILED
from blockhaul.runtime.machine import core_count, memory_limit
from blockhaul.runtime.units import duration_text, size_text

_PARTS = {"source": "source", "cpu": "CPU", "store": "store"}
_ORIGINS = {
    "option": "as given",
    "cgroup": "from the cgroup's limit",
    "affinity": "those that it may run on",
    "machine": "all of the machine's",
    "default": "the default",
}
_ANSWERS = {True: "yes", False: "no", None: "could not be tested"}


def doctor(arguments: Namespace) -> int:
    names = ("compression", "duration")
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    locator = arguments.source or _first_of_profile(arguments)
    given = backup_options(arguments) if arguments.profile else {}
    rules = {name: given[name] for name in ("exclude", "one_file_system") if name in given}
    source = None if locator is None else open_source(locator, **rules)
    resources = _resources(arguments)
    with connect(arguments) as repository:
        found = repository.doctor(source, budget=budget_of(arguments), **options)
    if arguments.json:
        parts = {part: value for part, value in asdict(found).items() if part in _PARTS}
        print_json({"resources": resources, **parts, **asdict(found.verdict), **costs_of(found)})
    else:
        _print_resources(resources)
        _print_measurements(found)
        _print_verdict(found)
    return DONE if found.store.features.ranges else FAILED


def _first_of_profile(arguments: Namespace) -> str | None:
    if not arguments.profile or not (arguments.sources or arguments.each):
        return None
    locators: list[str] = arguments.sources or find_sources(arguments.each[0])
    return locators[0]


def _resources(arguments: Namespace) -> Document:
    budget, cores, limit = budget_of(arguments), core_count(), memory_limit()
    cpus_from = "affinity" if cores < (os.cpu_count() or cores) else "machine"
    if budget.cpus < cores:
        cpus_from = "cgroup"
    memory_from = "cgroup" if limit and budget.total >= limit * 3 // 4 else "default"
    limits = limits_of(budget)
    return {
        "cpus": budget.cpus,
        "cpus_from": cpus_from if arguments.cpus is None else "option",
        "memory": budget.total,
        "memory_from": memory_from if arguments.memory is None else "option",
        "workers": budget.workers,
        "limits": {name: limits[name] for name in RATES},
    }


def _print_resources(resources: Document) -> None:
    limits = resources["limits"].items()
    _print_section(
        "resources",
        ["cores", f"{resources['cpus']:g}", _ORIGINS[resources["cpus_from"]]],
        ["memory", size_text(resources["memory"]), _ORIGINS[resources["memory_from"]]],
        ["workers", str(resources["workers"]), ""],
        *([f"{name} limit", limit_text(name, value), ""] for name, value in limits if value),
    )


def _print_measurements(found: Diagnosis) -> None:
    source, cpu, store = found.source, found.cpu, found.store
    if source:
        how = f"{size_text(source.bytes_read)} read, {source.zero_share:.0%} of it zeros"
        data = f"{size_text(source.data_size)} without its holes"
        _print_section(
            f"source {source.name}",
            [
                "size",
                size_text(source.size),
                f"entries: {source.entries:,}" if source.entries else data,
            ],
            ["read", _rate(source.read_rate), how + ", from the page cache" * source.cached],
        )
    stages = ", ".join(f"{stage} {share:.0%}" for stage, share in cpu.stages.items())
    whose = "the source's data" if cpu.own_data else "made-up data"
    _print_section(
        "CPU",
        ["speed", _rate(cpu.rate), f"on {cpu.cores_obtained:.2f} cores: {stages}"],
        ["stored size", f"{cpu.stored_share:.0%}", f"of {whose}, with compression {cpu.level}"],
    )
    _print_section(
        f"store {store.location}",
        ["latency", f"{store.latency * 1000:.1f} ms", ""],
        ["upload", _rate(store.upload_rate), ""],
        ["download", _rate(store.download_rate), ""],
        *([key.replace("_", " "), _ANSWERS[has], ""] for key, has in vars(store.features).items()),
        ["clock skew", f"{round(store.clock_skew):+} s", ""],
    )


def _print_verdict(found: Diagnosis) -> None:
    verdict = found.verdict
    _print_section(
        "in bytes of the source",
        *([_PARTS[part], _rate(rate), ""] for part, rate in verdict.rates.items()),
    )
    seconds = verdict.full_backup_seconds
    time = "give a SOURCE to measure that too"
    if seconds is not None:
        time = f"a full backup would take about {duration_text(seconds)}"
    print_lines(f"the bottleneck is the {_PARTS[verdict.bottleneck]}; {time}")
    print_lines(*(f"  - {advice}" for advice in verdict.advice))


def _print_section(title: str, *rows: list[str]) -> None:
    print_lines(title)
    print_table([[f"  {label:16}", f"{value:12}", remark] for label, value, remark in rows])


def _rate(rate: float | None) -> str:
    return "not measured" if rate is None else f"{size_text(rate)}/s"

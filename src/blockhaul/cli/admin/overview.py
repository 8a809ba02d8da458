"""The fleet in numbers, and its problems."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from blockhaul.cli.admin.showing import Columns, show_facts, show_list, show_outcome
from blockhaul.cli.admin.volumes import name_volume_by_id
from blockhaul.fleet.client import HubClient
from blockhaul.fleet.records import Problem, Summary
from blockhaul.fleet.routes import ProblemQuery

_COLUMNS: Columns[Problem] = {
    "ID": lambda problem: problem.id,
    "PROBLEM": lambda problem: problem.kind,
    "SINCE": lambda problem: problem.since,
    "SPOKE": lambda problem: problem.spoke_name,
    "VOLUME": lambda problem: problem.volume_name,
    "MESSAGE": lambda problem: problem.message,
}


def status(hub: HubClient, arguments: Namespace) -> int:
    summary: Summary = hub.call("summary")
    ended = {
        "succeeded": sum(hour.succeeded for hour in summary.hours),
        "failed": sum(hour.failed for hour in summary.hours),
    }
    facts = {
        "problems": _counts(summary.problems),
        "spokes": _counts(summary.spokes),
        "volumes": _counts(summary.volumes),
        "jobs now": _counts({"running": summary.running, "queued": summary.queued}),
        "last 24 h": _counts(ended),
        "replicas": summary.replicas,
    }
    return show_facts(arguments, summary, facts)


def _counts(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"


def problems_list(hub: HubClient, arguments: Namespace) -> int:
    name_volume_by_id(hub, arguments)
    return show_list(hub, arguments, "list-problems", ProblemQuery, _COLUMNS)


def problems_dismiss(hub: HubClient, arguments: Namespace) -> int:
    hub.call("dismiss-problem", arguments.id)
    return show_outcome(arguments, {"dismissed": arguments.id}, f"dismissed {arguments.id}")

"""The fleet in numbers."""

from collections import Counter
from typing import Any, get_args

from blockhaul.fleet.hub.columns import moment
from blockhaul.fleet.hub.jobs import STATE
from blockhaul.fleet.hub.transaction import Transaction
from blockhaul.fleet.records import Hour, ProblemKind, SpokeState, Summary, VolumeState

_HOUR = 3600


def summary(tx: Transaction) -> Summary:
    def counts(table: str, column: str, kinds: object) -> dict[Any, int]:
        found = dict(tx.all(f"SELECT {column}, count(*) FROM {table} GROUP BY {column}"))
        return {kind: found.get(kind, 0) for kind in get_args(kinds)}

    active = f"SELECT count(*) FROM jobs WHERE {STATE} = ?"
    alive = "SELECT count(*) FROM replicas WHERE stopped = 0 AND seen > ?"
    return Summary(
        now=moment(tx.now),
        spokes=counts("spokes", "state", SpokeState),
        volumes=counts("volumes", "state", VolumeState),
        problems=counts("problems", "kind", ProblemKind),
        queued=tx.value(active, "queued"),
        running=tx.value(active, "running"),
        hours=[_hour(tx, (tx.now // _HOUR - ago) * _HOUR) for ago in reversed(range(24))],
        replicas=tx.value(alive, tx.now - tx.settings.dead_after),
    )


def _hour(tx: Transaction, start: float) -> Hour:
    statement = "SELECT state, count(*) FROM jobs WHERE finished >= ? AND finished < ? GROUP BY 1"
    ended = Counter(dict(tx.all(statement, start, start + _HOUR)))
    return Hour(start=moment(start), succeeded=ended["succeeded"], failed=ended["failed"])

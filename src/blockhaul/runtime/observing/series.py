"""Every metric that is emitted, and how plain numbers become Prometheus families.

A series is a sum or the time of an event. So those of many runs merge in any order.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prometheus_client import Metric

PREFIX = "blockhaul_"
MAX_NAMES = 5000
BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0)
EVENTS = {
    "start": "last began",
    "alive": "was last known to be running",
    "success": "last succeeded",
    "failure": "last failed or was interrupted",
}
DROPPED = "names_dropped_total"

Key = tuple[str, tuple[tuple[str, str], ...]]
"""A sample's name without the prefix, and its labels in the order of their names."""

_COUNTERS = {
    "bytes": "Bytes read, dropped as zeros, found new, uploaded, downloaded and so on.",
    "stage_bytes": "Bytes that went into a stage.",
    "stage_cpu_seconds": "CPU time in a stage, summed over threads.",
    "stage_wait_seconds": "Time in a stage that was not CPU time, summed over threads.",
    "rdma_bytes": "Of the bytes uploaded and downloaded, those that went by RDMA.",
    "rdma_fallbacks": "Transfers that failed by RDMA, and were made again over HTTP.",
    "store_requests": "Requests sent to the store, retries included.",
    "store_retries": "Requests that were sent again.",
    "names_dropped": f"Times that a name was left out, since there were {MAX_NAMES} already.",
}


def stamp(subject: str, event: str) -> str:
    return f"{subject}_last_{event}_timestamp_seconds"


STAMPS = {
    stamp(subject, event): f"Unix time when {what} {happened}, or 0 for never."
    for subject, what in (("backup", "a backup of this name"), ("command", "this command"))
    for event, happened in EVENTS.items()
}
_LATENCY = "store_request_duration_seconds"
_FAMILIES = [
    *((name, text, "counter", ("_total",)) for name, text in _COUNTERS.items()),
    (_LATENCY, "How long a request took.", "histogram", ("_bucket", "_count", "_sum")),
    *((name, text, "gauge", ("",)) for name, text in STAMPS.items()),
]
SAMPLES = frozenset(name + end for name, _, _, ends in _FAMILIES for end in ends)


def families(series: Mapping[Key, float], **common: str) -> Iterator["Metric"]:
    from prometheus_client import Metric  # slow to import

    made: list[Metric] = []
    by_sample: dict[str, Metric] = {}
    for name, text, kind, ends in _FAMILIES:
        made.append(Metric(PREFIX + name, text, kind))
        by_sample |= {name + end: made[-1] for end in ends}
    for name, labels in sorted(series, key=_order):
        by_sample[name].add_sample(PREFIX + name, dict(labels) | common, series[name, labels])
    return (family for family in made if family.samples)


def _order(key: Key) -> tuple[object, ...]:
    """A histogram's samples must lie together, with rising buckets."""
    labels = dict(key[1])
    bound = float(labels.pop("le", 0))
    return tuple(labels.items()), key[0], bound

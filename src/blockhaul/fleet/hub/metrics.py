"""What one replica counts. No label holds a user's name, so the number of series is bounded."""

import re
import threading

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from blockhaul.fleet.protocol import Result
from blockhaul.fleet.records import Summary

_BUCKETS = (0.01, 0.05, 0.25, 1, 5, 30, 120, 600, 3600, 4 * 3600, 24 * 3600)
_BYTES = ("read", "new", "uploaded", "downloaded", "written")
_MOST_STAGES = 32


class Metrics:
    def __init__(self) -> None:
        self._own, self._fleet = CollectorRegistry(), CollectorRegistry()
        ProcessCollector(registry=self._own)
        self.jobs = self._counter("jobs", "Jobs that ended", "kind", "state")
        self.failed_attempts = self._counter("failed_attempts", "By cause", "kind", "cause")
        self.requests = self._counter("requests", "HTTP requests", "route", "status")
        self.webhooks = self._counter("webhooks", "Tries to send an event", "outcome")
        self.recovered = self._counter("recovered_workflows", "Taken over from other replicas")
        self.database_faults = self._counter("database_faults", "Transactions lost to an outage")
        self._bytes = self._counter("bytes", "As spokes report them", "job_kind", "kind")
        self._engine = self._counter("engine_stage_seconds", "Of the workers", "kind", "stage")
        self.stages = Histogram(
            "blockhaul_hub_job_stage_seconds",
            "Each attempt's time in the queue, in the engine, and between hub and spoke",
            ["kind", "stage"],
            buckets=_BUCKETS,
            registry=self._own,
        )
        self.polls = Gauge("blockhaul_hub_waiting_polls", "On this replica", registry=self._own)
        self._spokes = self._gauge("spokes", "state")
        self._volumes = self._gauge("volumes", "state")
        self._problems = self._gauge("problems", "kind")
        self._active = self._gauge("active_jobs", "state")
        self._replicas = self._gauge("replicas")
        self._stage_names: set[str] = set()
        self._lock = threading.Lock()

    def count_result(self, kind: str, result: Result) -> None:
        for what in _BYTES:
            if amount := getattr(result, f"bytes_{what}"):
                self._bytes.labels(kind, what).inc(amount)
        for stage, seconds in result.stages.items():
            self._engine.labels(kind, self._bounded(stage)).inc(seconds)

    def text(self, summary: Summary | None) -> bytes:
        """Without a summary, the fleet's gauges are left out, and not shown stale."""
        if summary is None:
            return generate_latest(self._own)
        for gauge, counts in (
            (self._spokes, summary.spokes.items()),
            (self._volumes, summary.volumes.items()),
            (self._problems, summary.problems.items()),
            (self._active, [("queued", summary.queued), ("running", summary.running)]),
        ):
            for label, count in counts:
                gauge.labels(label).set(count)
        self._replicas.set(summary.replicas)
        return generate_latest(self._own) + generate_latest(self._fleet)

    def _bounded(self, stage: str) -> str:
        with self._lock:
            if len(self._stage_names) < _MOST_STAGES and re.fullmatch(r"[a-z_ -]{1,24}", stage):
                self._stage_names.add(stage)
            return stage if stage in self._stage_names else "other"

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"blockhaul_hub_{name}", meaning, labels, registry=self._own)

    def _gauge(self, name: str, *labels: str) -> Gauge:
        return Gauge(f"blockhaul_hub_{name}", "In the whole fleet", labels, registry=self._fleet)

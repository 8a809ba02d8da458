"""What one process has served, for Prometheus. Labels take no value that a client chooses."""

import time
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from blockhaul.gateway.call import Call

_PREFIX = "blockhaul_gateway_"
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120)


class _Families:
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class Metrics:
    def __init__(self, process: int, lines_lost: Callable[[], int]) -> None:
        self._lines_lost = lines_lost
        self._process = str(process)
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)  # CPU time, memory and files
        self._requests = Counter(
            _PREFIX + "requests",
            "Requests, by their S3 error code or OK",
            ("tenant", "operation", "code"),
            registry=registry,
        )
        self._bytes = Counter(
            _PREFIX + "object_bytes",
            "Content that was stored (in) or sent (out)",
            ("tenant", "direction", "transport"),
            registry=registry,
        )
        self._seconds = Histogram(
            _PREFIX + "request_duration_seconds",
            "From a request's headers to the end of its reply",
            ("operation",),
            registry=registry,
            buckets=_BUCKETS,
        )

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(_PREFIX + name, meaning, registry=self._registry).set_function(read)

    def note(self, call: Call) -> None:
        self._requests.labels(call.tenant, call.operation, call.code or "OK").inc()
        self._seconds.labels(call.operation).observe(time.monotonic() - call.began)
        for direction, count in (("in", call.received), ("out", call.sent)):
            if count:
                self._bytes.labels(call.tenant, direction, call.transport).inc(count)

    def own_page(self) -> bytes:
        return generate_latest(_Families(self._own()))

    def page(
        self, others: Iterable[bytes], quotas: Iterable[tuple[str, int, float | None]]
    ) -> bytes:
        """`others` are the pages of the siblings. `quotas` are by tenant, each with its use."""
        families = {family.name: family for family in self._own()}
        for text in others:
            for family in text_string_to_metric_families(text.decode()):
                families[family.name].samples += family.samples
        limit = GaugeMetricFamily(_PREFIX + "quota_bytes", "The quota", labels=["tenant"])
        use = GaugeMetricFamily(_PREFIX + "used_bytes", "What counts toward it", labels=["tenant"])
        for tenant, quota, used in quotas:
            limit.add_metric([tenant], quota)
            if used is not None:
                use.add_metric([tenant], used)
        return generate_latest(_Families([*families.values(), limit, use]))

    def _own(self) -> Iterator[Metric]:
        lost = CounterMetricFamily(
            _PREFIX + "log_lines_lost", "Of the access log", self._lines_lost()
        )
        for family in (*self._registry.collect(), lost):
            family.samples = [
                sample._replace(labels={**sample.labels, "process": self._process})
                for sample in family.samples
                if not sample.name.endswith("_created")
            ]
            yield family

"""A spoke's own metrics: those of the engine, and what its hub cannot know while it is cut off."""

from collections.abc import Iterator
from itertools import product

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from blockhaul.api.observing import Metrics
from blockhaul.fleet.protocol import KINDS
from blockhaul.fleet.spoke.core import Spoke


class SpokeMetrics(Metrics):
    spoke: Spoke | None = None
    """Once it is enrolled."""

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
        if (spoke := self.spoke) is None:
            return
        ended = CounterMetricFamily(
            "blockhaul_spoke_attempts", "Attempts that have ended.", labels=("kind", "state")
        )
        for labels in product(KINDS, ("succeeded", "failed", "cancelled")):
            ended.add_metric(labels, spoke.jobs.ended[labels])
        yield ended
        for name, meaning, value in (
            ("jobs_running", "Jobs that hold a slot.", spoke.jobs.running),
            ("reports_waiting", "Reports that the hub has yet to take.", spoke.jobs.unreported),
            ("last_contact_timestamp_seconds", "When the hub last answered.", spoke.last_contact),
        ):
            yield GaugeMetricFamily(f"blockhaul_spoke_{name}", meaning, value)

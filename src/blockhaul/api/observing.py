"""Measuring jobs: Prometheus metrics, and a timeline for Perfetto."""

from blockhaul.runtime.meter import Meter
from blockhaul.runtime.observing.metrics import Metrics
from blockhaul.runtime.observing.trace import Trace

__all__ = ["Meter", "Metrics", "Trace"]

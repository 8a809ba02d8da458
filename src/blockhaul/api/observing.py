"""Measuring jobs: Prometheus metrics, and a timeline for Perfetto."""

from blockhaul.runtime.observing.metrics import Metrics
from blockhaul.runtime.observing.trace import Trace

__all__ = ["Metrics", "Trace"]

"""Measuring jobs: Prometheus metrics, and a timeline for Perfetto."""

from blockhaul.runtime.meter import Meter

__all__ = ["Meter"]

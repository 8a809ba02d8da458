"""The name, the labels and the type of every metric."""

import re
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import MagicMock

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.parser import text_string_to_metric_families

from blockhaul.fleet.hub import metrics as hub
from blockhaul.fleet.spoke.metrics import SpokeMetrics
from blockhaul.gateway import metrics as gateway
from blockhaul.kubernetes.operator import metrics as operator
from tests.compatibility.of_commands import SOURCE
from tests.compatibility.record import entry


def surface():
    pages = {
        "a job or a spoke": _spoke_page(),
        "the hub": _used(hub.Metrics()).text(MagicMock(queued=0, running=0, replicas=0)),
        "the gateway": _gateway_page(),
        "the operator": generate_latest(_used(operator.Metrics()).registry),
    }
    return {f"{program} gives": dict(_series(page)) for program, page in pages.items()}


def _series(page):
    for family in text_string_to_metric_families(page.decode()):
        if family.name.startswith("blockhaul_") and not family.name.endswith("_created"):
            name = family.name + "_total" * (family.type == "counter")
            labels = sorted(family.samples[0].labels.keys() - {"le"})
            yield name + f"{{{','.join(labels)}}}" * bool(labels), entry(family.type)


def _used(metrics):
    """A page shows a metric's labels only once they have had values."""
    for each in vars(metrics).values():
        if isinstance(each, MetricWrapperBase) and each._labelnames:
            each.labels(*each._labelnames)
    return metrics


def _spoke_page():
    metrics, registry = SpokeMetrics(), CollectorRegistry()
    jobs = SimpleNamespace(ended=defaultdict(int), running=0, unreported=0)
    metrics.spoke = SimpleNamespace(jobs=jobs, last_contact=0)
    metrics.counted({"rdma uploaded ofi-tcp": 1})
    metrics.spent({"read": 1}, {}, {})
    metrics.backup("db", "start")
    metrics.command("backup", "", "start")
    registry.register(metrics)
    return generate_latest(registry)


def _gateway_page():
    metrics = _used(gateway.Metrics(0, lambda: 0))
    source = "".join((SOURCE / f"gateway/{each}.py").read_text() for each in ("service", "worker"))
    for name in re.findall(r'\("(\w+)", "[A-Z0].* .*", ', source):  # its gauges, with their help
        metrics.gauge(name, "", lambda: 0)
    return metrics.page([], [("tenant", 0, 0)])

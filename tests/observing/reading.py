"""Reading metrics and traces as their consumers do."""

import json
from collections import defaultdict
from pathlib import Path

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families


class Exposed:
    def __init__(self, source):
        """`source` is a path or a collector."""
        is_path = isinstance(source, str | Path)
        content = Path(source).read_bytes() if is_path else generate_latest(source)
        families = text_string_to_metric_families(content.decode())
        self.samples = [sample for family in families for sample in family.samples]

    def total(self, metric, /, **labels):
        found = [
            sample.value
            for sample in self.samples
            if sample.name == f"blockhaul_{metric}" and labels.items() <= sample.labels.items()
        ]
        assert found, f"no {metric} with {labels}"
        return sum(found)

    def last(self, event, subject="backup", **labels):
        return self.total(f"{subject}_last_{event}_timestamp_seconds", **labels)

    @property
    def names(self):
        return {sample.labels["name"] for sample in self.samples if "name" in sample.labels}


def read_trace(path):
    """Checks what Perfetto asks of the format: a thread's slices nest, and do not overlap."""
    events = json.loads(Path(path).read_bytes())
    named = {event["tid"] for event in events if event["name"] == "thread_name"}
    slices = defaultdict(list)
    for event in events:
        assert {"name", "ph", "pid", "tid"} <= event.keys()
        if event["ph"] == "X":
            assert event["tid"] in named
            assert event["dur"] >= 0
            slices[event["tid"]].append((event["ts"], -event["dur"]))
        elif event["ph"] == "C":
            assert all(isinstance(value, int | float) for value in event["args"].values())
    for track in slices.values():
        ends = []
        for start, minus_length in sorted(track):
            ends = [end for end in ends if end > start]
            assert not ends or start - minus_length <= ends[-1]
            ends.append(start - minus_length)
    return events

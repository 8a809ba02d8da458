"""Medians of the samples, as Markdown and as JSON."""

import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict, astuple

from benchmarks.bench import Key
from benchmarks.files import MIB
from benchmarks.measure import Sample
from benchmarks.targets import Medians, Target

Runs = Mapping[Key, list[Sample]]

_LABELS = ["case", "step", "tool"]
_FIGURES = ["wall s", "range", "CPU s", "peak MiB", "stored MiB", "requests", "figure"]


def medians(runs: Runs) -> Medians:
    def median(samples: list[Sample]) -> Sample:
        columns = zip(*map(astuple, samples), strict=True)
        return Sample(*(None if None in c else statistics.median(c) for c in columns))

    return Medians({key: median(samples) for key, samples in runs.items()})


def table(runs: Runs) -> str:
    """Rows of one case and step stand together. Columns that would be empty are left out."""
    groups = [key[:2] for key in runs]
    rows = [_LABELS + _FIGURES]
    for key, median in sorted(medians(runs).items(), key=lambda item: groups.index(item[0][:2])):
        walls = [sample.wall for sample in runs[key]]
        digits = 3 if median.wall < 1 else 2
        spread = f"{min(walls):.{digits}f}-{max(walls):.{digits}f}" if len(walls) > 1 else ""
        times = [_number(median.wall, digits), spread, _number(median.cpu, digits)]
        sizes = [_number(median.memory, 0, MIB), _number(median.stored, 2, MIB)]
        rows.append([*key, *times, *sizes, _number(median.requests, 0), _number(median.figure, 1)])
    columns = []
    for heading, *cells in zip(*rows, strict=True):
        if any(cells):
            width = max(map(len, [heading, *cells]))
            pad, rule = (str.ljust, "-") if heading in _LABELS else (str.rjust, ":")
            columns.append([pad(c, width) for c in (heading, rule.rjust(width, "-"), *cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def target_line(target: Target) -> str:
    goal = f"{'at least' if target.at_least else 'at most'} {target.limit:g}{target.unit}"
    measured = "" if target.measured is None else f"{target.measured:.2f}{target.unit}, "
    return f"- {target.what}: {measured}target {goal}: **{target.verdict}**"


def as_json(runs: Runs, targets: Iterable[Target]) -> dict[str, object]:
    rows = [
        {**key._asdict(), **asdict(median), "samples": [asdict(sample) for sample in runs[key]]}
        for key, median in medians(runs).items()
    ]
    return {"rows": rows, "targets": [{**asdict(t), "verdict": t.verdict} for t in targets]}


def _number(value: float | None, digits: int, unit: int = 1) -> str:
    return "" if value is None else f"{value / unit:.{digits}f}"

"""Draw each tool's time as a multiple of blockhaul's, from the files of `--json`.

python -m benchmarks.plot docs/performance.svg out.json [more.json …]
"""

import argparse
import json
from pathlib import Path

import matplotlib

matplotlib.use("svg")
from matplotlib import pyplot

# The scenario, case and step of each group of bars, and its label.
SHOWN = [
    ("random", "random", "backup", "back up 2 GiB of random data"),
    ("random", "random", "restore", "restore it"),
    ("usr", "usr", "backup", "back up an OS image"),
    ("usr", "usr", "restore", "restore it"),
    ("s3", "usr", "backup", "back up the image to MinIO"),
    ("s3", "usr", "restore", "restore it"),
    ("usr-tree", "usr tree", "backup", "back up /usr as files"),
    ("usr-tree", "usr tree", "restore", "restore them"),
]
COLOURS = {"blockhaul": "#0b6bcb", "borg": "#9aa5b1", "restic": "#52606d", "kopia": "#cbd2d9"}


def seconds_by_tool(scenario: dict, case: str, step: str) -> dict[str, float]:
    rows = (row for row in scenario["rows"] if (row["case"], row["step"]) == (case, step))
    found = {row["tool"].split()[0]: row["wall"] for row in rows}  # a setting may follow the name
    return {tool: found[tool] for tool in COLOURS if tool in found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    options = parser.parse_args()
    scenarios = {}
    for path in options.results:
        scenarios |= json.loads(path.read_text())["scenarios"]
    if missing := {name for name, *_ in SHOWN if "rows" not in scenarios.get(name, {})}:
        parser.error(f"there are no results of {', '.join(sorted(missing))}; run those first")

    pyplot.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "same ids"})
    figure, axes = pyplot.subplots(figsize=(8, 5.6), layout="constrained")
    row, labels = 0.0, {}
    for name, case, step, label in SHOWN:
        times = seconds_by_tool(scenarios[name], case, step)
        labels[row + (len(times) - 1) / 2] = label
        for tool, seconds in times.items():
            bar = axes.barh(row, seconds / times["blockhaul"], height=0.9, color=COLOURS[tool])
            axes.bar_label(
                bar, [f"{'Borg' if tool == 'borg' else tool}, {seconds:.1f} s"], padding=4
            )
            row += 1
        row += 0.8
    axes.set_yticks(list(labels), list(labels.values()))
    axes.tick_params(axis="y", length=0)
    axes.invert_yaxis()
    axes.margins(x=0.18, y=0.01)
    axes.set_xlabel("wall time as a multiple of blockhaul's; shorter is faster")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(options.output, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

"""What metrics and a trace cost a full backup: python -m benchmarks.observing --work DIR.

The variants take turns, and each run is compared with the plain one of its round. The cost has a
fixed part, mostly importing prometheus_client, which a backup of next to nothing shows alone.
"""

import argparse
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measure import Command, Sample, run
from benchmarks.workloads import RUN, dense

_TARGET = 2.0  # percent
_VARIANTS = {
    "plain": (),
    "metrics": ("--metrics-file", "b.prom", "--metrics-listen", "0"),
    "trace": ("--trace", "trace.json"),
}
Samples = dict[str, list[Sample]]


def backup(work: Path, source: Path, flags: tuple[str, ...]) -> Sample:
    def blockhaul(*arguments: str | Path) -> Sample:
        words = [sys.executable, "-m", "blockhaul", *arguments, "-r", "repo", "--key-file", "key"]
        return run(Command(words, {"BLOCKHAUL_CACHE_DIR": str(work / "cache")}, work)).sample

    blockhaul("init")
    sample = blockhaul("backup", source, *flags)
    shutil.rmtree(work / "repo")
    return sample


def rounds(work: Path, source: Path, seconds: float) -> Samples:
    samples: Samples = {name: [] for name in _VARIANTS}
    order, start = random.Random(0), time.monotonic()
    backup(work, source, _VARIANTS["metrics"])  # warms the caches
    while (done := len(samples["plain"])) < 2 or time.monotonic() - start < seconds * done / (
        done + 1
    ):
        for name in order.sample(list(_VARIANTS), len(_VARIANTS)):
            samples[name].append(backup(work, source, _VARIANTS[name]))
    return samples


def extra(samples: Samples, variant: str, clock: str) -> tuple[float, float, float]:
    """The plain run's seconds, how many the variant adds, and twice the standard error of that."""
    plain, other = ([getattr(s, clock) for s in samples[name]] for name in ("plain", variant))
    added = [b - a for a, b in zip(plain, other, strict=True)]
    error = 2 * statistics.stdev(added) / len(added) ** 0.5
    return statistics.mean(plain), statistics.mean(added), error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--gib", type=float, default=4, help="random data to back up (default 4)")
    parser.add_argument("--seconds", type=float, default=200, help="time to spend (default 200)")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work) as directory:
        work, size = Path(directory).resolve(), round(arguments.gib * 2**30) // RUN * RUN
        small = rounds(work, dense(work / "small.img", RUN), arguments.seconds * 0.1)
        large = rounds(work, dense(work / "large.img", size), arguments.seconds * 0.9)
    print(f"{len(large['plain'])} rounds of {arguments.gib:g} GiB, to a directory")
    missed = False
    for variant in ("metrics", "trace"):
        for clock in ("cpu", "wall"):
            plain, added, error = extra(large, variant, clock)
            _, fixed, fixed_error = extra(small, variant, clock)
            cost, doubt = 100 * added / plain, 100 * error / plain
            verdict = "too noisy to tell" if abs(cost - _TARGET) < doubt else "met"
            if cost - doubt >= _TARGET:
                verdict, missed = "MISSED", missed or variant == "metrics"
            print(
                f"{variant:8}{clock:5}{cost:+5.1f}% ± {doubt:.1f} of {plain:.2f} s "
                f"(fixed part {1000 * fixed:+.0f} ± {1000 * fixed_error:.0f} ms); "
                f"target under {_TARGET:g}%: {verdict}"
            )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

"""Cores, processes and the GIL. A docstring here is printed above the scenario's table."""

import json
import os
import re
import shutil
from dataclasses import replace

from benchmarks.bench import Bench, Key, Samples
from benchmarks.files import fingerprint
from benchmarks.measure import BenchmarkError, Command, UnavailableError, run
from benchmarks.tools import Blockhaul

US = Blockhaul()
_SAMPLES_A_SECOND = 100


def cores(bench: Bench) -> Samples:
    """The image of /usr to a directory, pinned to one core and to two."""
    first, second = sorted(os.sched_getaffinity(0))[:2]
    both, source = f"--cpus={first},{second}", bench.workloads.usr()
    ways = [
        ("one core", (f"--cpus={first}-{first}",)),
        ("two threads", (both, "--processes=1")),
        ("two processes", (both, "--processes=2")),
    ]
    roots = set()
    with bench.trial(US) as trial:
        # Ids are keyed, so each way starts from a copy of one empty repository.
        empty = shutil.copytree(trial.site.repository, bench.scratch / "empty")
        for way, options in bench.rotated(ways):
            shutil.rmtree(trial.site.repository)
            shutil.copytree(empty, trial.site.repository)
            yield Key("usr", "backup", way), trial.backup(source, *options)
            roots.add(json.loads(trial.last.output)["members"][0]["root"])
            if way == "two processes" and not bench.number:
                trial.restore(fingerprint(source))
    if len(roots) != 1:
        raise BenchmarkError("threads and processes gave different root ids")


def gil(bench: Bench) -> Samples:
    """The figure is the time for which py-spy found the first process's GIL held, start-up
    included, in percent of the CPU time of all processes. A sample that failed counts as held."""
    if not shutil.which("py-spy"):
        raise UnavailableError("py-spy is not installed")
    profile = bench.scratch / "profile"
    spy = ["py-spy", "record", "--gil", "--idle", "--nonblocking", "--format=raw"]
    spy += [f"--rate={_SAMPLES_A_SECOND}", f"--output={profile}", "--"]
    for case, source in (("usr", bench.workloads.usr()), ("random", bench.workloads.random())):
        for way, processes in (("threads", "1"), ("processes", "2")):
            with bench.trial(US) as trial:
                plain = trial.backup(source, "--processes", processes)
            with bench.trial(US) as trial:
                usual = US.command(trial.site, "backup", source, "--processes", processes)
                # py-spy's status is that of a race with the end of its child.
                words = ["sh", "-c", '"$@" || true', "sh", *spy, *usual.arguments]
                output = run(Command(words, usual.env)).output
            counts = re.search(r"(?s) is saved.*Samples: (\d+) Errors: (\d+)", output)
            if not counts:
                raise BenchmarkError(f"the backup under py-spy failed: {output}")
            held = sum(map(int, counts.groups())) / _SAMPLES_A_SECOND
            yield Key(case, "backup", way), replace(plain, figure=100 * held / plain.cpu)

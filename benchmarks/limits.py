"""How well limits hold, as seen from outside. A docstring here is printed above its table."""

import bisect
import contextlib
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Iterator
from datetime import datetime
from itertools import accumulate
from pathlib import Path

import psutil

from benchmarks.bench import Bench, Key, Samples
from benchmarks.files import BLOCK, KIB, MIB, fingerprint
from benchmarks.links import stripes
from benchmarks.measure import BenchmarkError, Sample, UnavailableError
from benchmarks.relay import Line
from benchmarks.tools import Blockhaul

US = Blockhaul()
_WINDOW = 10.0
_SECONDS = 25  # long enough to take in two checkpoints

Events = list[tuple[float, float]]  # when, and how much


def rates(bench: Bench) -> Samples:
    """The figure is the most and the least that moved in any 10 s, in percent of the limit. A relay
    counts the bytes to and from MinIO, nbdkit logs the reads, and the kernel gives the CPU time."""
    for text, rate in (("2Mbit/s", 250e3), ("20MiB/s", 20 * MIB)):
        size = round(rate * _SECONDS / MIB) * MIB
        source, line = _random(bench, size), Line()
        with bench.trial(US, s3=True, line=line) as trial:
            line.sent.clear()
            sample = trial.backup(source, "--limit-upload", text)
            yield from _extremes(f"--limit-upload {text}", sample, line.sent, rate)
            line.received.clear()
            sample = trial.restore(fingerprint(source), "--limit-download", text)
            yield from _extremes(f"--limit-download {text}", sample, line.received, rate)
    source = _random(bench, 25 * _SECONDS * MIB)
    for flag, value, rate in (("--limit-read", "25MiB/s", 25 * MIB), ("--limit-iops", "100", 100)):
        with bench.trial(US) as trial:
            with _logged_nbd(source, bench.scratch) as (uri, reads):
                command = US.command(trial.site, "backup", uri, flag, value)
                sample, _ = trial.time(command, source, "none")
            events = reads if rate > KIB else [(at, -(-size // BLOCK)) for at, size in reads]
            yield from _extremes(f"{flag} {value}", sample, events, rate)
    source = stripes(bench.workloads.usr(), 4, bench.scratch / "stripes.img")
    for cpus, more in (("0.25", ()), ("1", ()), ("1.5", ("--processes", "2"))):
        level = {"0.25": "1", "1": "7", "1.5": "9"}[cpus]  # so that each lasts long enough
        with bench.trial(US) as trial:
            with _cpu_of_backups() as used:
                sample = trial.backup(source, "--cpus", cpus, "--compression", level, *more)
            yield from _extremes(" ".join(("--cpus", cpus, *more)), sample, used, float(cpus))


def least_memory(bench: Bench) -> Samples:
    """Four commands under `--memory 128M`, with a password, on MinIO: the image of /usr, the random
    data, and a part of the image at the largest block size and the highest level."""
    part = bench.scratch / "part.img"
    with bench.workloads.usr().open("rb") as image:
        image.seek(1024 * MIB)
        part.write_bytes(image.read(64 * MIB))
    for case, source, options in (
        ("usr", bench.workloads.usr(), ()),
        ("random", bench.workloads.random(), ()),
        ("4M, level 19", part, ("--block-size", "4M", "--compression", "19")),
    ):
        with bench.trial(US, s3=True) as trial:
            least = ("--memory", "128M")
            yield Key(case, "backup", US.label), trial.backup(source, *options, *least)
            yield Key(case, "restore", US.label), trial.restore(fingerprint(source), *least)
            for step, *words in (("verify", "--read-data"), ("prune",)):
                command = US.command(trial.site, step, *words, *least)
                yield Key(case, step, US.label), trial.time(command, source, "none")[0]


def _random(bench: Bench, size: int) -> Path:
    path = bench.scratch / "volume.img"
    with bench.workloads.random().open("rb") as source:
        path.write_bytes(source.read(size))
    return path


def _extremes(case: str, sample: Sample, events: Events, rate: float) -> Samples:
    """For the least, the first and last second are left out: the job starts and commits there."""
    times, amounts = zip(*sorted(events), strict=True)
    totals = [0, *accumulate(amounts)]

    def share(start: float) -> float:
        first, end = (bisect.bisect_left(times, each) for each in (start, start + _WINDOW))
        return 100 * (totals[end] - totals[first]) / rate / _WINDOW

    steady = [at + 1e-6 for at in times if times[0] + 1 <= at <= times[-1] - 1 - _WINDOW]
    if not steady:
        raise BenchmarkError(f"the job under {case} ended too soon to be judged")
    yield Key(case, "most", US.label), Sample(sample.wall, figure=max(map(share, times)))
    yield Key(case, "least", US.label), Sample(sample.wall, figure=min(map(share, steady)))


@contextlib.contextmanager
def _logged_nbd(source: Path, scratch: Path) -> Iterator[tuple[str, Events]]:
    """The list is filled at the end."""
    if not shutil.which("nbdkit"):
        raise UnavailableError("nbdkit is not installed")
    socket, log, reads = scratch / "nbd", scratch / "nbd.log", []
    socket.unlink(missing_ok=True)
    command = ["nbdkit", "-f", "-r", "-U", socket, "--filter=log", "file", source, f"logfile={log}"]
    with subprocess.Popen(command) as server:
        try:
            while not socket.exists() and server.poll() is None:
                time.sleep(0.01)
            yield f"nbd+unix:///?socket={socket}", reads
        finally:
            server.terminate()
    for at, count in re.findall(r"(?m)^(\S+ \S+) \S+ Read .*count=(\w+)", log.read_text()):
        reads.append((datetime.fromisoformat(at).timestamp(), int(count, 16)))


@contextlib.contextmanager
def _cpu_of_backups() -> Iterator[Events]:
    """That of all that this process starts meanwhile, ten times a second."""
    used, before, ended = [], {}, threading.Event()

    def watch() -> None:
        while not ended.wait(0.1):
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    seconds = sum(child.cpu_times()[:2])
                    if more := seconds - before.get(child.pid, 0):
                        used.append((time.monotonic(), more))
                    before[child.pid] = seconds

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield used
    finally:
        ended.set()
        watcher.join()

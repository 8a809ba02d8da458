"""Scenarios for `export`. Every server is on loopback, and shares the cores with its client."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import files
from benchmarks.bench import Bench, Key, Samples, Trial, check_restore
from benchmarks.files import KIB, MIB
from benchmarks.measure import (
    BenchmarkError,
    Command,
    Sample,
    UnavailableError,
    environment,
    run,
    settle,
)
from benchmarks.tools import Blockhaul

US = Blockhaul()
HOST = "127.0.0.1"


class Load(NamedTuple):
    name: str
    pattern: str
    size: int
    depth: int

    def sample(self, count: int, seconds: float) -> Sample:
        return Sample(seconds, figure=count / seconds * (self.size / MIB if self is LARGE else 1))


LARGE = Load("1 MiB reads", "read", MIB, 8)
SMALL_READS = [
    Load("4 KiB reads, 1 at a time", "randread", 4 * KIB, 1),
    Load("4 KiB reads, 32 at a time", "randread", 4 * KIB, 32),
]
SMALL_WRITES = Load("4 KiB writes, 32 at a time", "randwrite", 4 * KIB, 32)


@dataclass(frozen=True)
class Running:
    protocol: str
    address: str
    process: psutil.Process
    start_up: float

    @property
    def uri(self) -> str:
        return f"nbd://{self.address}"

    def cpu(self) -> float:
        return sum(self.process.cpu_times()[:2])

    def peak_memory(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * KIB


@contextlib.contextmanager
def serving(protocol: str, command_for: Callable[[int], Command], log: Path) -> Iterator[Running]:
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    command, start = command_for(port), time.perf_counter()
    with log.open("wb") as output:
        process = subprocess.Popen(
            command.arguments,
            env=environment(command.env),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        watched = psutil.Process(process.pid)
        # Asked of the kernel, since a probe would be a client, and the port may be another's.
        while not any(
            each.status == psutil.CONN_LISTEN and each.laddr.port == port
            for each in watched.net_connections("tcp4")
        ):
            time.sleep(0.01)
            if process.poll() is not None or time.perf_counter() > start + 60:
                raise BenchmarkError(f"the server did not start:\n{log.read_text()[-2000:]}")
        yield Running(protocol, f"{HOST}:{port}", watched, time.perf_counter() - start)
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


def exporting(
    trial: Trial, protocol: str, *arguments: str | Path
) -> contextlib.AbstractContextManager[Running]:
    def command(port: int) -> Command:
        return US.command(trial.site, "export", *arguments, f"--{protocol}", f"{HOST}:{port}")

    return serving(protocol, command, trial.site.root / "server.log")


def qemu_nbd(
    trial: Trial, path: Path, writable: bool
) -> contextlib.AbstractContextManager[Running]:
    def command(port: int) -> Command:
        options = ["--persistent", "--format=raw", "--cache=writeback", f"--bind={HOST}"]
        options += [f"--port={port}"] + ["--read-only"] * (not writable)
        return Command(["qemu-nbd", *options, path])

    return serving("nbd", command, trial.site.root / "server.log")


def need(*programs: str) -> None:
    for program in programs:
        if not shutil.which(program):
            raise UnavailableError(f"{program} is not on PATH")


def fio(server: Running, load: Load, seconds: float, source: Path) -> Sample:
    options = [f"--rw={load.pattern}", f"--bs={load.size}", f"--iodepth={load.depth}"]
    options += ["--time_based", f"--runtime={seconds * 1000:.0f}ms", "--output-format=json"]
    command = ["fio", "--name=load", "--ioengine=nbd", f"--uri={server.uri}", *options]
    output = run(Command(command)).output
    (job,) = json.loads(output[output.index("{") :])["jobs"]
    done = job[load.pattern.removeprefix("rand")]
    return load.sample(done["total_ios"], done["runtime"] / 1000)


def our_client(server: Running, load: Load, seconds: float, source: Path) -> Sample:
    arguments = [server.protocol, server.address, *map(str, (*load[1:], seconds)), source]
    output = run(Command([sys.executable, "-m", "benchmarks.export_client", *arguments])).output
    count, elapsed = output.split()
    return load.sample(int(count), float(elapsed))


def load_seconds(bench: Bench) -> float:
    return max(0.2, bench.workloads.scaled(4000, 1) / 1000)


def export_snapshot(bench: Bench) -> Samples:
    """A snapshot read in order by nbdcopy on one connection, beside `restore`. Each read has a new
    export with an empty cache, whose start-up is in the time. CPU and memory are the server's.
    "to a file" ends with an fsync, as the restore does. The figure is IOPS by fio, over 4 s."""
    need("nbdcopy", "fio")
    random, usr = bench.workloads.random(), bench.workloads.usr()
    cases = [("random", random, False), ("usr", usr, False)]
    cases += [("random, MinIO", random, True)] * bool(shutil.which("minio"))
    for case, source, s3 in cases:
        expected = files.fingerprint(source)
        with bench.trial(US, s3=s3) as trial:
            trial.backup(source)
            yield Key(case, "read", "restore"), trial.restore(expected)
            copy = trial.site.restored / source.name
            for label, target, flush in (("NBD", "null:", "none"), ("NBD to a file", copy, copy)):
                with fresh_export(trial) as server:
                    command = Command(["nbdcopy", "--connections=1", server.uri, target])
                    wall = server.start_up + run(command, flush).sample.wall
                    sample = Sample(wall, server.cpu(), server.peak_memory())
                yield Key(case, "read", label), sample
            check_restore(copy, expected, "nbdcopy")
            for load in SMALL_READS if source == random else []:
                with fresh_export(trial) as server:
                    sample = fio(server, load, load_seconds(bench), source)
                yield Key(case, load.name, "NBD"), sample


def fresh_export(trial: Trial) -> contextlib.AbstractContextManager[Running]:
    shutil.rmtree(trial.site.home / "cache", ignore_errors=True)
    os.sync()
    (files.warm if trial.warm else files.evict)(trial.site.repository)
    settle(trial.site.root)
    return exporting(trial, "nbd", "latest")


def export_file(bench: Bench) -> Samples:
    """A raw file of 2 GiB, for 4 s at each load on one connection. fio speaks only NBD, so one
    Python program also drives all three servers. The figure is MiB/s for 1 MiB reads, which are in
    order and 8 at a time, and IOPS for 4 KiB at random. CPU and memory are the server's."""
    need("qemu-nbd", "fio")
    source = shutil.copyfile(bench.workloads.random(), bench.scratch / "volume.img")
    with bench.trial(US) as trial:
        for load in (LARGE, *SMALL_READS, SMALL_WRITES):
            for label in bench.rotated(["NBD", "qemu-nbd", "NVMe/TCP"]):
                with file_server(trial, label, source, load is SMALL_WRITES) as server:
                    clients = {"fio": fio} if server.protocol == "nbd" else {}
                    for name, client in {**clients, "Python": our_client}.items():
                        os.sync()
                        (files.warm if bench.warm else files.evict)(source)
                        before = server.cpu()
                        sample = client(server, load, load_seconds(bench), source)
                        costs = {"cpu": server.cpu() - before, "memory": server.peak_memory()}
                        yield Key(load.name, name, label), replace(sample, **costs)


def file_server(
    trial: Trial, label: str, path: Path, writable: bool
) -> contextlib.AbstractContextManager[Running]:
    if label == "qemu-nbd":
        return qemu_nbd(trial, path, writable)
    return exporting(trial, "nbd" if label == "NBD" else "nvme", path, *["--writable"] * writable)

"""Throughput, latency and CPU on both ends, for HTTP and each RDMA transport that works.

With --work it starts a gateway here. With --location it uses the gateway of the AWS settings,
which is how hardware is measured. It needs the `test` extra.
"""

import argparse
import contextlib
import os
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.bench import fresh_directory
from benchmarks.measure import BenchmarkError
from blockhaul import BlockhaulError, Rdma
from blockhaul.rdma.errors import UnavailableError
from blockhaul.rdma.server import RdmaServer
from blockhaul.rdma.transports import TRANSPORTS
from blockhaul.runtime.buffers import GIB, KIB, MIB, allocate
from blockhaul.stores.base import Store
from blockhaul.stores.location import open_store
from tests.support.gateway import run_gateway

_PACK = 32 * MIB
_RANGE = 4 * MIB
_SMALL = 64 * KIB
_SMALL_COUNT = 200


class Figures(NamedTuple):
    rate: float  # MiB/s
    client_cpu: float  # seconds for each GiB
    server_cpu: float | None
    latency: float  # the median of small transfers, one at a time, in ms


def server_cpu(metrics: str | None) -> float | None:
    if metrics is None:
        return None
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(metrics) as page:
        families = text_string_to_metric_families(page.read().decode())
    wanted = "process_cpu_seconds_total"
    return sum(s.value for family in families for s in family.samples if s.name == wanted) or None


def measure(
    bulk: Callable[[int], object], small: Callable[[int], object], options: argparse.Namespace
) -> Figures:
    """`bulk` moves one pack."""
    gibibytes = options.packs * _PACK / GIB
    with ThreadPoolExecutor(options.threads) as pool:
        list(pool.map(bulk, range(options.threads)))  # probes, and opens endpoints
        theirs, ours, start = server_cpu(options.metrics), time.process_time(), time.perf_counter()
        list(pool.map(bulk, range(options.threads, options.threads + options.packs)))
        seconds, ours = time.perf_counter() - start, time.process_time() - ours
    theirs = theirs and ((server_cpu(options.metrics) or 0) - theirs) / gibibytes
    latencies = []
    for number in range(_SMALL_COUNT):
        start = time.perf_counter()
        small(number)
        latencies.append(1000 * (time.perf_counter() - start))
    rate = 1024 * gibibytes / seconds
    return Figures(rate, ours / gibibytes, theirs, statistics.median(latencies))


def run_once(store: Store, options: argparse.Namespace) -> tuple[Figures, Figures]:
    pack = allocate(_PACK)
    pack[:] = content = os.urandom(_PACK)
    buffers = [allocate(_RANGE) for _ in range(options.threads)]

    def read(number: int) -> None:
        buffer = buffers.pop()
        for offset in range(0, _PACK, _RANGE):
            store.get_into(f"{number}", offset, buffer)
            if buffer[-64:] != content[offset + _RANGE - 64 : offset + _RANGE]:
                raise BenchmarkError("other bytes came back than were put")
        buffers.append(buffer)

    try:
        puts = measure(
            lambda number: store.put(f"{number}", pack),
            lambda number: store.put(f"small-{number}", pack[:_SMALL]),
            options,
        )
        return puts, measure(read, lambda _: store.get_into("0", 0, buffers[0][:_SMALL]), options)
    finally:
        for found in list(store.list("")):
            store.delete(found.name)


def report(label: str, rdma: Rdma, options: argparse.Namespace) -> None:
    location = f"{options.location.rstrip('/')}/transports-{os.urandom(4).hex()}"
    try:
        with contextlib.closing(open_store(location, rdma=rdma)) as store:
            runs = [run_once(store, options) for _ in range(options.runs)]
    except BlockhaulError as error:
        if rdma.mode == "off":
            raise
        print(f"{label} is left out: {error}", file=sys.stderr)
        return
    for verb, samples in zip(("put", "get"), zip(*runs, strict=True), strict=True):
        medians = [None if None in each else statistics.median(each) for each in zip(*samples)]  # noqa: B905
        cells = [f"{medians[0]:,.0f}", *("" if x is None else f"{x:.2f}" for x in medians[1:])]
        print(f"| {label} | {verb} | {' | '.join(cells)} |", flush=True)


def report_all(options: argparse.Namespace, names: tuple[str, ...]) -> None:
    scheme = os.environ.get("AWS_ENDPOINT_URL", "https").partition(":")[0]
    report(scheme.upper(), Rdma("off"), options)
    for name in names:
        report(name, Rdma("require", transport=name, address=options.rdma_address), options)


def runs_here(name: str) -> bool:
    try:
        RdmaServer([name]).close()
    except UnavailableError as error:
        print(error, file=sys.stderr)
        return False
    return True


@contextlib.contextmanager
def own_gateway(options: argparse.Namespace, names: tuple[str, ...], tls: bool) -> Iterator[None]:
    flags = [f"--rdma-transport={name}" for name in names]
    if names and options.rdma_address:
        flags += ["--rdma-peer", options.rdma_address]
    with (
        fresh_directory(options.work / "blockhaul-transports") as folder,
        run_gateway(folder, *flags, "--access-log", folder / "log", tls=tls) as gateway,
    ):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(gateway.environment(), no_proxy="*")
        options.location, options.metrics = (
            gateway.location(),
            f"{gateway.metrics_endpoint}/metrics",
        )
        try:
            yield
        finally:
            gateway.process.terminate()
            gateway.process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transports", description=__doc__)
    where = parser.add_mutually_exclusive_group(required=True).add_argument
    where("--work", type=Path, metavar="DIR", help="for the store; a tmpfs leaves the disk out")
    where("--location", metavar="s3://BUCKET/PREFIX", help="where it may put, list and delete")
    add = parser.add_argument
    add("--metrics", metavar="URL", help="that gateway's page of metrics, for its CPU time")
    add("--rdma-address", metavar="IP", help="of the local interface")
    add("--packs", type=int, default=64, metavar="N", help="of 32 MiB, in each run (default 64)")
    add("--threads", type=int, default=4, metavar="N", help="default 4")
    add("--runs", type=int, default=3, metavar="N", help="report the medians (default 3)")
    options = parser.parse_args()
    if min(options.packs, options.threads, options.runs) < 1:
        parser.error("--packs, --threads and --runs must be positive")
    print("| path | | MiB/s | client CPU s/GiB | gateway CPU s/GiB | ms for 64 KiB |")
    print("|---|---|--:|--:|--:|--:|")
    if options.location:
        return report_all(options, TRANSPORTS)
    for names, tls in (((), False), (tuple(filter(runs_here, TRANSPORTS)), True)):
        with own_gateway(options, names, tls):
            report_all(options, names)
    return None


if __name__ == "__main__":
    try:
        main()
    except (BenchmarkError, BlockhaulError, OSError) as error:
        sys.exit(f"error: {error}")

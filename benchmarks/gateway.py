"""The gateway beside MinIO, and under many agents: python -m benchmarks.gateway --work DIR.

It needs the `test` extra. The exit status is 1 if anything failed; a missed target is reported.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import re
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks import minio
from benchmarks.bench import fresh_directory, order_of_run
from benchmarks.files import GIB, MIB
from benchmarks.measure import BenchmarkError, environment, settle
from blockhaul import Budget, KeyFile, Repository
from blockhaul.stores.s3.store import S3Store
from blockhaul.stores.wrapper import StoreWrapper
from tests.support.balancer import Balancer
from tests.support.gateway import BUCKET, run_gateway

_PACK = 32 * MIB
_THREADS = 4
_RATIO_TARGET = 1.5
_MEMORY_TARGET = 512 * MIB
_Server = tuple[psutil.Process, str, dict[str, str]]  # with its location and the AWS settings


@contextlib.contextmanager
def gateway_server(folder: Path, tls: bool = False) -> Iterator[_Server]:
    with run_gateway(folder, "--access-log", folder / "log", tls=tls) as gateway:
        yield psutil.Process(gateway.process.pid), gateway.location(), gateway.environment()


@contextlib.contextmanager
def minio_server(folder: Path, *flags: str) -> Iterator[_Server]:
    with minio.serve(folder / "data", *flags) as server:
        [process] = psutil.Process().children()
        settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
            "AWS_ACCESS_KEY_ID": minio.ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": server.secret_key,
        }
        yield process, f"s3://{minio.BUCKET}/prefix", settings


_SERVERS = {
    "gateway": gateway_server,
    "MinIO": minio_server,
    "MinIO with no MD5": lambda folder: minio_server(folder, "--no-compat"),
    "gateway over TLS": functools.partial(gateway_server, tls=True),
}


def connect(location: str, settings: dict[str, str]) -> S3Store:
    kept = environment({"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull})
    os.environ.clear()
    os.environ.update(kept | settings)
    return S3Store(location, timeout=30)


def peak_memory(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10


def put_packs(server: _Server, count: int) -> tuple[float, float, float]:
    """The server's CPU seconds for each GiB, MiB a second, and its peak memory in MiB."""
    process, location, settings = server
    data = os.urandom(_PACK)
    with contextlib.closing(connect(location, settings)) as store:

        def put_all(numbers: range) -> None:
            with ThreadPoolExecutor(_THREADS) as pool:
                list(pool.map(lambda n: store.put(f"data/{n}", data, if_absent=True), numbers))

        put_all(range(count, count + _THREADS))  # warms the server up
        cpu, began = sum(process.cpu_times()[:2]), time.monotonic()
        put_all(range(count))
        cpu, wall = sum(process.cpu_times()[:2]) - cpu, time.monotonic() - began
        peak = peak_memory(process.pid)
        sizes = [found.size for found in store.list("data/")]
        if sizes != [_PACK] * (count + _THREADS) or store.get("data/0") != data:
            raise BenchmarkError("the server does not hold what was put")
    return cpu / (count * _PACK / GIB), count * _PACK / MIB / wall, peak / MIB


def ingest(options: argparse.Namespace) -> None:
    runs: dict[str, list[tuple[float, ...]]] = {name: [] for name in _SERVERS}
    for turn in range(options.runs):
        for name in order_of_run(turn, list(_SERVERS)):
            with fresh_directory(options.work / "gateway") as folder:
                settle(folder)
                with _SERVERS[name](folder) as server:
                    runs[name].append(put_packs(server, max(1, int(options.gib * GIB / _PACK))))
    print("| server | CPU s/GiB | range | MiB/s | peak MiB |\n|---|---:|---:|---:|---:|")
    cost = {}
    for name, samples in runs.items():
        cost[name], speed, peak = map(statistics.median, zip(*samples, strict=True))
        spread = f"{min(samples)[0]:.2f}-{max(samples)[0]:.2f}"
        print(f"| {name} | {cost[name]:.2f} | {spread} | {speed:.0f} | {peak:.0f} |")
    for peer in ("MinIO", "MinIO with no MD5"):
        ratio = cost[peer] / cost["gateway"]
        verdict = "met" if ratio >= _RATIO_TARGET else "missed"
        print(f"- For each CPU second, {ratio:.2f}x {peer}; target {_RATIO_TARGET}x: **{verdict}**")


class AllAtOnce(StoreWrapper):
    """Holds an agent's first pack back until every agent has one, since they share few cores."""

    def __init__(self, inner: S3Store, barrier: threading.Barrier) -> None:
        super().__init__(inner)
        self._barriers = [barrier]

    def _send(self, verb, name, request):
        if verb == "put" and name.startswith("data/"):
            with contextlib.suppress(IndexError):
                self._barriers.pop().wait(600)
        return request()


def agent(name: str, settings: dict[str, str], folder: Path, barrier: threading.Barrier) -> None:
    try:
        store = AllAtOnce(connect(f"s3://{BUCKET}/{name}", settings), barrier)
        budget = Budget(cpus=1, memory=256 * MIB)
        with Repository.open(store, KeyFile(folder / "key")) as repo:
            snapshot = repo.backup(folder / "disk", budget=budget).snapshot
            result = repo.verify(snapshot, read_data=True, against=folder / "disk", budget=budget)
        if not result.ok:
            raise BenchmarkError(f"{name}: {result.problems}")
    except BaseException:
        barrier.abort()
        raise


def agents(options: argparse.Namespace, *, tls: bool = False, kill: bool = False) -> None:
    """Each agent is a process and an append-only tenant, with a repository of its own."""
    count, size = options.agents // (4 if kill else 1) or 1, options.agent_mib * MIB
    if psutil.virtual_memory().available < count * (size + 35 * MIB):
        raise BenchmarkError("there is too little memory for so many agents")
    names = [f"agent{number}" for number in range(count)]
    tenants = {name: {"prefix": name, "role": "append-only", "quota": "1T"} for name in names}
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(fresh_directory(options.work / "gateway"))
        (folder / "disk").write_bytes(os.urandom(size))
        (folder / "key").write_text(os.urandom(32).hex())
        for name in names:
            Repository.create(folder / "store" / name, KeyFile(folder / "key")).close()
        start = functools.partial(run_gateway, store=folder / "store", tenants=tenants, tls=tls)
        gateway, route = stack.enter_context(start(folder / "one")), {}
        if kill:
            doomed = stack.enter_context(start(folder / "other"))

            def kill_in_mid_upload(replica: int, uploaded: int) -> None:
                if replica == 1 and uploaded > size // 2:
                    doomed.process.kill()

            balancer = Balancer([gateway.endpoint, doomed.endpoint], kill_in_mid_upload)
            route = {"AWS_ENDPOINT_URL": balancer.endpoint}
        connect(f"s3://{BUCKET}", gateway.environment())  # so that the agents share its imports
        forking, began = multiprocessing.get_context("fork"), time.monotonic()
        barrier = forking.Barrier(count)
        processes = [
            forking.Process(target=agent, args=(n, gateway.environment(n) | route, folder, barrier))
            for n in names
        ]
        for process in processes:
            process.start()
            stack.callback(process.kill)
        if kill:
            stack.enter_context(balancer)  # its threads start after the forks
        for process in processes:
            process.join()
        finished, peak = sum(p.exitcode == 0 for p in processes), peak_memory(gateway.process.pid)
        case = "one of two replicas killed" if kill else "TLS" if tls else "HTTP"
        print(
            f"- {case}: {finished} of {count} agents backed up and verified {size // MIB} MiB each "
            f"in {time.monotonic() - began:.0f} s. The gateway said SlowDown "
            f"{gateway.metric('requests_total', code='SlowDown'):.0f} times, and took at most "
            f"{peak / MIB:.0f} MiB; target {_MEMORY_TARGET // MIB} MiB: "
            f"**{'met' if peak < _MEMORY_TARGET else 'missed'}**"
        )
        if finished < count or (kill and doomed.process.poll() is None):
            raise BenchmarkError("an agent failed, or the replica was never killed")


_SCENARIOS = {
    "ingest": ingest,
    "agents": agents,
    "agents-tls": functools.partial(agents, tls=True),
    "replicas": functools.partial(agents, kill=True),
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gateway", description=__doc__)
    add = parser.add_argument
    add("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(_SCENARIOS)} (default: all)")
    add("--work", type=Path, required=True, metavar="DIR")
    add("--gib", type=float, default=2, help="for each run of ingest (default 2)")
    add("--runs", type=int, default=3, help="of ingest (default 3)")
    add("--agents", type=int, default=200, help="default 200; replicas takes a quarter of them")
    add("--agent-mib", type=int, default=24, help="the size of each agent's volume (default 24)")
    options = parser.parse_args()
    if unknown := set(options.scenarios) - set(_SCENARIOS):
        parser.error(f"unknown scenario: {', '.join(sorted(unknown))}")
    options.work = options.work.resolve()
    try:
        for name in options.scenarios or _SCENARIOS:
            print(f"\n## {name}\n", flush=True)
            _SCENARIOS[name](options)
    except BenchmarkError as error:
        print(f"**Failed**: {error}")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

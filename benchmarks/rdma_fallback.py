"""What `--rdma auto` costs against stores with no RDMA, and what a forced probe leaves there.

It needs minio, and radosgw with Ceph's monitor and OSD. The exit status is 1 if an empty object is
left under a real name.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import botocore.config
import botocore.session

from benchmarks import minio
from benchmarks.bench import fresh_directory
from benchmarks.files import MIB
from benchmarks.measure import BenchmarkError, Command, environment, run
from blockhaul import Rdma
from blockhaul.stores.location import open_store
from tests.support.ceph import run_ceph

_PLACE = f"s3://{minio.BUCKET}"
_FORCED = ("--rdma-transport", "ofi-tcp")


def _settings(port: int, secret_key: str) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": minio.ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": secret_key,
        "AWS_CONFIG_FILE": os.devnull,
    }


@contextlib.contextmanager
def serve_minio(folder: Path) -> Iterator[dict[str, str]]:
    with minio.serve(folder / "data") as server:
        yield _settings(server.port, server.secret_key)


@contextlib.contextmanager
def serve_radosgw(folder: Path) -> Iterator[dict[str, str]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port, secret_key = free.getsockname()[1], os.urandom(16).hex()
    with run_ceph(folder) as ceph, (folder / "rgw.log").open("wb") as log:
        keys = "--access-key", minio.ACCESS_KEY, "--secret", secret_key
        ceph.run("radosgw-admin", "user", "create", "--uid=bench", "--display-name=bench", *keys)
        command = ["radosgw", "-d", "-n", "client.admin", "--rgw-thread-pool-size=32"]
        command.append(f"--rgw-frontends=beast endpoint=127.0.0.1:{port}")
        process = subprocess.Popen(command, env=ceph.environment(), stdout=log, stderr=log)
        try:
            _wait_for(port, process)
            botocore.session.Session().create_client(
                "s3",
                minio.REGION,
                endpoint_url=f"http://127.0.0.1:{port}",
                aws_access_key_id=minio.ACCESS_KEY,
                aws_secret_access_key=secret_key,
                config=botocore.config.Config(proxies={}),
            ).create_bucket(Bucket=minio.BUCKET)
            yield _settings(port, secret_key)
        finally:
            process.kill()
            process.wait()


def _wait_for(port: int, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.1)
    raise BenchmarkError("radosgw did not start")


def blockhaul(folder: Path, prefix: str, *argv: str | Path) -> Command:
    where = "-r", f"{_PLACE}/{prefix}", "--key-file", folder / "key", "--json"
    settings = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    return Command([sys.executable, "-m", "blockhaul", *argv, *where], settings)


def compare(folder: Path, disk: Path, runs: int) -> None:
    samples: dict[str, list[tuple[float, ...]]] = {"off": [], "auto": []}
    for number in range(runs):
        for mode in sorted(samples, reverse=bool(number % 2)):
            run(blockhaul(folder, f"{mode}{number}", "init"))
            os.sync()
            done = run(blockhaul(folder, f"{mode}{number}", "backup", disk, "--rdma", mode))
            requests = sum(json.loads(done.output)["requests"].values())
            samples[mode].append((done.sample.wall, done.sample.cpu or 0, requests))
    for mode, each in samples.items():
        wall, cpu, requests = map(statistics.median, zip(*each, strict=True))
        spread = f"{min(each)[0]:.2f} to {max(each)[0]:.2f}"
        modules = _modules(blockhaul(folder, f"{mode}0", "backup", disk, "--rdma", mode))
        counts = f"{requests:g} requests, {modules} modules"
        print(f"- {mode}: {wall:.3f} s ({spread}), {cpu:.3f} s of CPU, {counts}")


def _modules(command: Command) -> int:
    settings = environment({**command.env, "PYTHONPROFILEIMPORTTIME": "1"})
    done = subprocess.run(command.arguments, env=settings, capture_output=True, check=True)
    return done.stderr.count(b"import time:") - 1  # less the heading


def force_probes(folder: Path, disk: Path) -> None:
    """A backup probes with a read. A store that has read nothing must probe with a put."""
    run(blockhaul(folder, "forced", "init"))
    run(blockhaul(folder, "forced", "backup", disk, *_FORCED))
    run(blockhaul(folder, "forced", "verify", "--read-data", *_FORCED))
    with contextlib.closing(
        open_store(f"{_PLACE}/forced", rdma=Rdma("auto", transport="ofi-tcp"))
    ) as store:
        store.put("object", data := os.urandom(MIB), if_absent=True)
        found = list(store.list(""))
        if [each for each in found if not each.size] or store.get("object") != data:
            raise BenchmarkError(f"a forced probe left an empty object: {found}")
    print(f"- after forced probes, none of {len(found)} objects is empty")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rdma_fallback", description=__doc__)
    parser.add_argument("--work", type=Path, required=True, metavar="DIR")
    parser.add_argument("--size", type=int, default=256, metavar="MIB", help="default 256")
    parser.add_argument("--runs", type=int, default=9, metavar="N", help="of each mode (default 9)")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", no_proxy="*")
    for label, serve in (("MinIO", serve_minio), ("radosgw", serve_radosgw)):
        with (
            fresh_directory(options.work.resolve() / "blockhaul-fallback") as folder,
            serve(folder) as settings,
        ):
            os.environ.update(settings)
            (disk := folder / "disk").write_bytes(os.urandom(options.size * MIB))
            print(f"{label}:", flush=True)
            compare(folder, disk, options.runs)
            force_probes(folder, disk)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")

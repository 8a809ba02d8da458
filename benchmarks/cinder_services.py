"""Backup drivers side by side, through real Cinder services on RabbitMQ, Ceph and MinIO.

    python -m benchmarks.cinder_services zlib zstd blockhaul ten --work DIR
    python -m benchmarks.cinder_services tib --work DIR

  zlib, zstd  Cinder's S3 driver, on 10 GiB holding 3 GB of random data in runs of 4 MiB. With zstd,
              also an incremental after 1% of that data has changed in runs of 1 MiB
  blockhaul   the same two, and another incremental with the volume in use, which is restored
  ten         ten backups at once, of 256 MiB each, with `memory = 1G`
  tib         1 TiB holding --tib-data GiB: blockhaul, which is read back, then Cinder's Ceph driver

A time runs from the request until the API says `available`. DIR needs twice the data's size.
"""

import argparse
import contextlib
import hashlib
import json
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import psutil
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

import blockhaul
from benchmarks import minio, workloads
from benchmarks.files import GIB, MIB
from benchmarks.measure import BenchmarkError, settle
from tests.support import cinder as rig

RUN = workloads.RUN
PARTS = ("zlib", "zstd", "blockhaul", "ten", "tib")


def noise(seed: str, offset: int, length: int) -> bytes:
    key = hashlib.sha256(f"{seed} {offset}".encode()).digest()
    return Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor().update(bytes(length))


def cpu_seconds() -> Counter[str]:
    """What the servers have used so far, all of which are children of this process."""
    used = Counter[str]()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            name, times = process.name(), process.cpu_times()
            if "blockhaul.cinder.child" in process.cmdline():
                name = "engine"
            used[name if name in ("engine", "ceph-osd", "minio") else "others"] += sum(times[:4])
    return used


class Bench:
    def __init__(self, cinder: rig.Cinder, store: minio.Minio, options: argparse.Namespace):
        self.cinder, self.store, self.options = cinder, store, options
        self.api = cinder.api("benchmark", patience=3600)
        self.endpoint = f"http://127.0.0.1:{store.port}"
        self.s3 = rig.s3_options(self.endpoint, minio.BUCKET, minio.ACCESS_KEY, store.secret_key)
        self._volume: tuple[str, list[int]] | None = None

    def report(self, part: str, step: str, **figures: object) -> None:
        print(json.dumps({"part": part, "step": step, **figures}), flush=True)

    def filled(self, gib: int, data: float, seed: str = "data") -> tuple[str, list[int]]:
        gib = max(1, round(gib * self.options.scale))
        volume = self.api.volume(gib)
        runs = workloads.pick(gib * GIB, RUN, max(1, int(data * self.options.scale) // RUN), "runs")
        self.write(volume, runs, RUN, seed)
        return volume, runs

    def write(self, volume: str, offsets: Iterable[int], length: int, seed: str) -> None:
        image = f"rbd/volume-{volume}"
        self.cinder.ceph.call(image, "hold")
        for offset in offsets:
            self.cinder.write(volume, offset, noise(seed, offset, length))
        self.cinder.ceph.call(image, "release")

    def change(self, volume: str, runs: list[int], seed: str) -> None:
        places = [run + step for run in runs for step in range(0, RUN, MIB)]
        self.write(volume, random.Random(seed).sample(places, len(places) // 100 or 1), MIB, seed)

    def timed(self, part: str, step: str, volume: str, **fields: object) -> str:
        settle(self.options.work)
        before, start = cpu_seconds(), time.monotonic()
        backup = self.api.start("backup", volume_id=volume, **fields)
        ended = self.api.settled(
            "backup", backup, lambda: min(max((time.monotonic() - start) / 50, 0.1), 1)
        )
        seconds = round(time.monotonic() - start, 2)
        if ended["status"] != "available":
            raise BenchmarkError(f"the backup failed: {ended['fail_reason']}")
        engine = re.search(rf"backup {backup}: (read .*)", self.cinder.log())
        cpu = {name: round(used, 1) for name, used in (cpu_seconds() - before).items()}
        said = {"engine": engine[1]} if engine else {}
        self.report(part, step, seconds=seconds, cpu_seconds=cpu, **said)
        return backup

    def empty_the_store(self, prefix: str) -> None:
        client = self.store.client
        for page in client.get_paginator("list_objects_v2").paginate(
            Bucket=minio.BUCKET, Prefix=prefix
        ):
            for item in page.get("Contents", []):
                client.delete_object(Bucket=minio.BUCKET, Key=item["Key"])

    def ten_gigabytes(self, part: str) -> None:
        volume, runs = self._volume = self._volume or self.filled(10, 3e9)
        if part == "blockhaul":
            self.cinder.start_backup(rig.BLOCKHAUL, self.s3)
        else:
            self.cinder.start_backup(
                rig.S3_DRIVER, {**self.s3, "backup_compression_algorithm": part}
            )
        self.timed(part, "full", volume)
        if part != "zlib":  # its incremental does what zstd's does, and compresses more slowly
            self.change(volume, runs, part)
            self.timed(part, "incremental", volume, incremental=True)
        if part != "blockhaul":
            self.empty_the_store("volume_")
            return
        self.change(volume, runs, "in use")
        self.api.attach(volume)
        backup = self.timed(part, "incremental, in use", volume, incremental=True, force=True)
        self.api.detach(volume)
        start = time.monotonic()
        restored = self.api.restore(backup)
        seconds = round(time.monotonic() - start, 2)
        if self.cinder.content(restored) != self.cinder.content(volume):
            raise BenchmarkError("the restore differs from the volume")
        self.report(part, "restore", seconds=seconds)

    def ten_at_once(self) -> None:
        volumes = [self.filled(1, 256 * MIB, f"ten {number}")[0] for number in range(10)]
        self.cinder.start_backup(rig.BLOCKHAUL, self.s3, memory="1G")
        with self._watched() as (beats, peaks):
            start = time.monotonic()
            backups = [self.api.start("backup", volume_id=volume) for volume in volumes]
            for backup in backups:
                self.api.expect("backup", backup)
            seconds = round(time.monotonic() - start, 2)
        gaps = [later - earlier for earlier, later in pairwise(beats)]
        self.report(
            "ten",
            "full",
            seconds=seconds,
            heartbeat_interval=rig.REPORT_INTERVAL,
            longest_gap=round(max(gaps), 2),
            heartbeats_missed=sum(max(0, int(gap // rig.REPORT_INTERVAL) - 1) for gap in gaps),
            budget_mib=1024,
            **peaks,
        )

    @contextlib.contextmanager
    def _watched(self) -> Iterator[tuple[list[float], dict[str, int]]]:
        """When heartbeats were seen, between the start and the end, and the most that was used."""
        beats, peaks, ended = [time.monotonic()], {"most_at_once": 0}, threading.Event()
        child = psutil.Process(self.cinder.engine_pid())

        def watch() -> None:
            count = self.cinder.heartbeats()
            while not ended.wait(0.1):
                if count != (count := self.cinder.heartbeats()):
                    beats.append(time.monotonic())
                names = Path(f"/proc/{child.pid}/task").glob("*/comm")
                with contextlib.suppress(OSError):  # a thread has ended
                    clients = sum(name.read_text() == "ms_dispatch\n" for name in names)
                    peaks["most_at_once"] = max(peaks["most_at_once"], clients)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            yield beats, peaks
        finally:
            ended.set()
            watcher.join()
        beats.append(time.monotonic())
        for name, pid in (("engine", child.pid), ("service", self.cinder.backup_service.pid)):
            peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
            peaks[f"{name}_peak_mib"] = int(peak[1]) >> 10

    def tebibyte(self) -> None:
        start = time.monotonic()
        volume, runs = self.filled(1024, self.options.tib_data * GIB)
        self.report("tib", "fill", seconds=round(time.monotonic() - start), gib=len(runs) / 256)
        self.cinder.start_backup(rig.BLOCKHAUL, self.s3)
        backup = self.timed("tib", "blockhaul", volume)
        self._read_back(f"cinder:{volume}/{backup}", runs)
        self.empty_the_store("blockhaul/projects/")  # the disk need not hold three copies
        self.cinder.start_backup(rig.CEPH_DRIVER)
        self.timed("tib", "ceph", volume)

    def _read_back(self, name: str, runs: list[int]) -> None:
        os.environ.update(
            AWS_ENDPOINT_URL_S3=self.endpoint,
            AWS_ACCESS_KEY_ID=minio.ACCESS_KEY,
            AWS_SECRET_ACCESS_KEY=self.store.secret_key,
        )
        location = f"s3://{minio.BUCKET}/blockhaul/projects/{self.api.project}"
        with blockhaul.Repository.open(location, blockhaul.KeyFile(self.cinder.key_file)) as opened:
            target = _Expected(opened.find(name).size, runs)
            opened.restore(name, target, overwrite=True)
        if target.written != len(runs) * RUN:
            raise BenchmarkError(f"the restore has {target.written} bytes of data")
        self.report("tib", "read back", identical=True)


class _Expected(blockhaul.WritableVolume):
    """An empty volume that keeps nothing, and takes only the right bytes."""

    holes_are_certain = True

    def __init__(self, size: int, runs: list[int]) -> None:
        self.size, self.written = size, 0
        self._runs, self._lock = set(runs), threading.Lock()

    def extents(self, offset: int, length: int) -> Iterator[blockhaul.Extent]:
        return iter(())

    def write(self, data: memoryview, offset: int) -> None:
        starts = range(offset - offset % RUN, offset + len(data), RUN)
        expected = b"".join(noise("data", start, RUN) for start in starts if start in self._runs)
        if not expected.startswith(data, offset % RUN):
            raise BenchmarkError(f"the restore differs at {offset}")
        with self._lock:
            self.written += len(data)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = bytes(len(buffer))

    def zero(self, offset: int, length: int) -> None:
        raise BenchmarkError("a hole was zeroed")

    def flush(self) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--scale", type=float, default=1, help="of all sizes, to check the harness")
    parser.add_argument("--tib-data", type=float, default=20, metavar="GIB")
    parser.add_argument("--cinder-python", default=os.environ.get("CINDER_PYTHON"))
    options = parser.parse_args()
    if not options.cinder_python:
        parser.error("give --cinder-python or CINDER_PYTHON; see docs/tested.md")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    folder = options.work.resolve() / "cinder-services"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, folder / "minio", ignore_errors=True)
        store = stack.enter_context(minio.serve(folder / "minio"))
        services = rig.run_cinder(folder / "rig", options.cinder_python, osd_size=100 * GIB)
        bench = Bench(stack.enter_context(services), store, options)
        for part in options.parts:
            others = {"ten": bench.ten_at_once, "tib": bench.tebibyte}
            others[part]() if part in others else bench.ten_gigabytes(part)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))

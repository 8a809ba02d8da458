"""Slows the source, the CPU and the link in turn, and sees whether `doctor` names each.

No limit of blockhaul's own is used. The source is nbdkit with its rate filter, the CPU is one core
shared with busy processes, and the link is a relay to MinIO that lets few bytes through.
"""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import minio
from benchmarks.bench import Bench, Key, Samples
from benchmarks.measure import BenchmarkError, Sample, UnavailableError, environment
from benchmarks.relay import Line, relay
from benchmarks.tools import Blockhaul

PARTS = ("source", "cpu", "store")
_MIB = 1 << 20
_SLOW_RATE = 1_000_000  # bytes a second: 8 Mbit/s
_HOGS = 3


class Scene:
    """A repository on MinIO, and an image of text that compresses to about a third."""

    def __init__(self, work: Path, server: minio.Minio) -> None:
        self._work, self._server, self._image = work, server, work / "image"
        numbers = random.Random(0)
        words = [numbers.randbytes(4).hex().encode() for _ in range(500)]
        text = b" ".join(numbers.choices(words, k=_MIB))[: 8 * _MIB]
        self._image.write_bytes(text * 16)
        self._blockhaul(["init"], server.port)

    def diagnose(self, slowed: str, duration: str) -> dict[str, Any]:
        with contextlib.ExitStack() as stack:
            source, port, pinned = str(self._image), self._server.port, []
            if slowed == "source":
                source = stack.enter_context(_slow_nbd(self._image))
            elif slowed == "cpu":
                pinned = stack.enter_context(_crowded_core())
            else:
                port = stack.enter_context(relay(port, Line(rate=_SLOW_RATE)))
            # One level in all three cases, at which the CPU is between 10 and 100 MB/s a core.
            arguments = ["doctor", source, "--duration", duration, "--compression", "9"]
            return self._blockhaul(arguments, port, pinned)

    def _blockhaul(self, arguments: list[str], port: int, prefix: Any = ()) -> dict[str, Any]:
        settings = {
            "HOME": str(self._work),
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": minio.ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": self._server.secret_key,
            "BLOCKHAUL_REPOSITORY": f"s3://{minio.BUCKET}/diagnosis",
        }
        program = [*prefix, sys.executable, "-m", "blockhaul"]
        options = ["--key-file", self._work / "key", "--json"]
        # In the hogs' session, since the kernel may share a core out by session first.
        done = subprocess.run(
            [*program, *arguments, *options], env=environment(settings), capture_output=True
        )
        if done.returncode:
            raise BenchmarkError(done.stderr.decode(errors="replace"))
        return json.loads(done.stdout)


@contextlib.contextmanager
def scene(work: Path) -> Iterator[Scene]:
    for program in ("nbdkit", "taskset"):
        if not shutil.which(program):
            raise UnavailableError(f"{program} is not on PATH")
    with minio.serve(work / "minio") as server:
        yield Scene(work, server)


@contextlib.contextmanager
def _running(*arguments: str | Path) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(arguments, stdin=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def _slow_nbd(image: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:  # a socket's path must be short
        path, ready = Path(folder, "nbd"), Path(folder, "pid")
        serve = ["nbdkit", "--exit-with-parent", "-r", "-U", path, "-P", ready, "--filter=rate"]
        with _running(*serve, "file", image, f"rate={8 * _SLOW_RATE}", "burstiness=0.1") as nbdkit:
            while not ready.exists():
                if nbdkit.poll() is not None:
                    raise BenchmarkError("nbdkit did not start")
                time.sleep(0.02)
            yield f"nbd+unix:///?socket={path}"


@contextlib.contextmanager
def _crowded_core() -> Iterator[list[str]]:
    """Yields the start of a command that runs there."""
    pinned = ["taskset", "-c", str(max(os.sched_getaffinity(0)))]
    hog = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100000))"
    with contextlib.ExitStack() as stack:
        for _ in range(_HOGS):
            stack.enter_context(_running(*pinned, sys.executable, "-c", hog))
        yield pinned


def doctor(bench: Bench) -> Samples:
    """`doctor` with the source slowed to 8 Mbit/s by nbdkit, then with one core that three busy
    processes share, then with a link of 8 Mbit/s to MinIO. The step is the part that it names."""
    with scene(bench.scratch) as ready:
        for slowed in PARTS:
            found = ready.diagnose(slowed, "3s")
            yield Key(slowed, found["bottleneck"], Blockhaul().label), Sample(found["seconds"])

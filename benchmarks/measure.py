"""Running one command and recording what it cost."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent


class BenchmarkError(Exception):
    """A command failed, or gave a wrong result."""


class UnavailableError(Exception):
    """This machine lacks something that a scenario needs."""


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str | Path]
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: Path = HERE.parent


@dataclass
class Sample:
    """Seconds, bytes and counts. None is for what does not apply."""

    wall: float
    cpu: float | None = None
    memory: float | None = None
    stored: float | None = None
    requests: float | None = None
    figure: float | None = None
    """Whatever else its scenario says that it measures."""


@dataclass(frozen=True)
class Finished:
    sample: Sample
    output: str
    flush_seconds: float


def environment(extra: Mapping[str, str]) -> dict[str, str]:
    """The user's credentials, proxies and tool settings must not reach a measured command."""
    kept = ("PATH", "LANG", "LD_LIBRARY_PATH", "PYTHONPATH", "TMPDIR")
    inherited = {name: os.environ[name] for name in kept if name in os.environ}
    return {**inherited, "AWS_EC2_METADATA_DISABLED": "true", **extra}


def run(command: Command, flush: Path | str = "none") -> Finished:
    """Run to the end. The wall time includes `flush`, which is as in stopwatch.py."""
    arguments = [str(argument) for argument in command.arguments]
    with subprocess.Popen(
        [sys.executable, "-I", "-S", HERE / "stopwatch.py", flush, *arguments],
        env=environment(command.env),
        cwd=command.cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,  # so that an interrupt can end the tool with its stopwatch
    ) as process:
        try:
            stdout, stderr = process.communicate()
        except KeyboardInterrupt:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        raise BenchmarkError(f"{shlex.join(arguments)}\n{stderr[-2000:].strip()}")
    output, _, costs = stdout.rstrip().rpartition("\n")
    wall, flushing, cpu, memory = map(float, costs.split())
    return Finished(Sample(wall + flushing, cpu, memory), output.strip(), flushing)


def settle(directory: Path) -> None:
    """Wait out earlier writes, and the discards that follow deletes, for at most ten seconds."""
    os.sync()
    device = directory.stat().st_dev
    counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat")
    if not counters.exists():
        return
    for _ in range(50):
        before = counters.read_text()
        time.sleep(0.2)
        if counters.read_text() == before:
            return

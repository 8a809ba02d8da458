"""A hub that lasts as long as one simulation: a child process on loopback, with SQLite."""

import contextlib
import ctypes
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from blockhaul.runtime.errors import BlockhaulError

_PR_SET_PDEATHSIG = 1


class Started(msgspec.Struct, frozen=True):
    url: str
    token: str


@contextlib.contextmanager
def throwaway_hub() -> Iterator[Started]:
    """Enter it before any thread starts. The hub ends with this process, even if that is killed."""
    prctl = ctypes.CDLL(None).prctl
    with tempfile.TemporaryDirectory(prefix="blockhaul-hub-") as folder:
        log = Path(folder, "log")
        # Every setting is given, so that none of a real hub's applies.
        command = ["hub", "--listen", "127.0.0.1:0", "--data", f"{folder}/data", "--json"]
        with log.open("wb") as messages:
            hub = subprocess.Popen(
                [sys.executable, "-P", "-m", "blockhaul", *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=messages,
                start_new_session=True,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
            )
        with hub:
            try:
                line = hub.stdout.readline() if hub.stdout else b""
                try:
                    started = msgspec.json.decode(line, type=Started)
                except ValueError:
                    said = "".join(log.read_text(errors="replace").splitlines()[-1:])
                    problem = f"the throwaway hub did not start: {said.removeprefix('error: ')}"
                    raise BlockhaulError(problem) from None
                yield started
            finally:
                hub.kill()

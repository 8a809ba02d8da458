"""Running LVM's programs. One that changes something is never killed half-way."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Generator

from blockhaul.runtime.buffers import KIB
from blockhaul.runtime.environment import for_tool
from blockhaul.runtime.errors import VolumeError

Sleep = Callable[[float], None]

_THIN_TOOLS = "thin-provisioning-tools (device-mapper-persistent-data on Red Hat)"
_PACKAGES = {"lvm": "lvm2", "dmsetup": "lvm2", "thin_dump": _THIN_TOOLS, "thin_delta": _THIN_TOOLS}
_SYSTEM_PATH = "/usr/sbin:/sbin"  # cron leaves it out
_TIMEOUT = 300
_SILENCE = 3600  # thin_delta prints nothing until it has read both maps
_GRACE = 10
_POLL = 0.2
# The program takes the shell's place, and is killed if its stdin closes before a line has come.
_TIED_TO_US = 'exec 3<&0; { read -r _ <&3 || kill -9 $$; } >/dev/null 2>&1 & exec "$@" </dev/null'


class CommandError(VolumeError):
    """A program failed. `reason` is what it said."""

    def __init__(self, action: str, reason: str, step: str) -> None:
        super().__init__(f"cannot {action}: {reason}; {step}")
        self.reason = reason


def find(program: str) -> str:
    if path := shutil.which(program) or shutil.which(program, path=_SYSTEM_PATH):
        return path
    raise VolumeError(f"{program} is not installed; install the package {_PACKAGES[program]}")


def check_host(*programs: str) -> None:
    for program in programs or _PACKAGES:
        find(program)
    if os.geteuid():
        raise VolumeError("only root may use LVM; run blockhaul as root")


def run(action: str, program: str, *arguments: str) -> str:
    """Returns what it printed."""
    process = subprocess.Popen(
        [find(program), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=_environment(),
        # Neither Ctrl-C nor our death, by SIGPIPE, may stop it while a volume is suspended.
        start_new_session=True,
        restore_signals=False,
    )
    try:
        output, errors = process.communicate(timeout=_TIMEOUT)
    except BaseException as error:
        process.send_signal(signal.SIGINT)  # LVM stops where that is safe
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_GRACE)
        if isinstance(error, subprocess.TimeoutExpired):
            reason = f"{program} did not end within {_TIMEOUT} s"
            raise CommandError(action, reason, "look for a stuck LVM command or disk") from None
        raise
    if process.returncode:
        reason = _reason(program, process.returncode, errors)
        raise CommandError(action, reason, "check the volume group with `lvs -a`")
    return output.decode(errors="replace")


def stream(sleep: Sleep, program: str, *arguments: str) -> Generator[bytes, None, None]:
    """What a program that only reads prints, piece by piece. Closing this kills the program."""
    action, step = "read the pool's metadata", "check the pool with `lvs -a`"
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            ["/bin/sh", "-c", _TIED_TO_US, program, find(program), *arguments],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=_environment(),
            start_new_session=True,
        ) as process,
    ):
        assert process.stdin
        assert process.stdout
        poll = select.poll()
        poll.register(process.stdout, select.POLLIN)
        heard = time.monotonic()
        while True:
            sleep(0)
            if poll.poll(_POLL * 1000):
                if not (piece := process.stdout.read(64 * KIB)):
                    break
                yield piece
                heard = time.monotonic()
            elif time.monotonic() - heard > _SILENCE:
                raise CommandError(action, f"{program} was silent for {_SILENCE} s", step)
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(b"\n")
        if status := process.wait():
            errors.seek(0)
            raise CommandError(action, _reason(program, status, errors.read(64 * KIB)), step)


def _environment() -> dict[str, str]:
    return for_tool(LC_ALL="C", LVM_SUPPRESS_FD_WARNINGS="1")


def _reason(program: str, status: int, errors: bytes) -> str:
    text = errors.decode(errors="replace").partition("Usage:")[0]
    lines = [line.strip().rstrip(".") for line in text.splitlines() if line.strip()]
    # Each new thin volume brings warnings about overprovisioning, which are not why it failed.
    causes = [line for line in lines if not line.startswith("WARNING")] or lines
    return ". ".join(causes[:3])[:400] or f"{program} ended with status {status}"

"""Running the command line: in this process, in another, and on a terminal."""

import contextlib
import fcntl
import json
import os
import random
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
BLOCK = 256 * KIB
CONTENT = random.Random(0).randbytes(2 * BLOCK) + bytes(BLOCK) + b"tail" * 250
REPO = ("-r", "repo", "--key-file", "key")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def failed(self, status, message):
        """Whether it ended in a message written for people, and not in one for a bug."""
        is_bug = "Traceback" in self.err or "BLOCKHAUL_DEBUG" in self.err
        return self.status == status and message in self.err and not is_bug


def command(*argv, prelude=""):
    return [sys.executable, "-c", f"{prelude}\nfrom blockhaul.cli.main import run\nrun()", *argv]


def spawn(*argv, prelude="", **options):
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    done = subprocess.run(command(*argv, prelude=prelude), text=True, **streams | options)
    return Outcome(done.returncode, done.stdout, done.stderr)


def on_terminal(*argv, answers=(), prelude="", columns=100):
    """Types each answer at a prompt. The outcome's `out` and `err` are both the screen."""
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", columns and 24, columns, 0, 0))
    prelude = f"import os; os.login_tty(os.dup(0))\n{prelude}"
    screen, answers = b"", list(answers)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(command(*argv, prelude=prelude), **streams)
    os.close(theirs)
    try:
        with contextlib.suppress(OSError):  # EIO, once the other side is closed
            while more := os.read(ours, 65536):
                screen += more
                if answers and screen.endswith(b": "):
                    _wait_until_asleep(process.pid)
                    os.write(ours, answers.pop(0).encode())
        return Outcome(process.wait(60), screen.decode(), screen.decode())
    finally:
        process.kill()
        os.close(ours)


def _wait_until_asleep(pid):
    """Python misses a signal that lands just before a read blocks. No person types that fast."""
    status = Path(f"/proc/{pid}/status")
    for _ in range(2):
        time.sleep(0.02)
        while "State:\tR" in status.read_text():
            time.sleep(0.01)


def holds(path, content):
    return Path(path).read_bytes() == content


def patch(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flip_a_bit(area):
    path = next(path for path in Path("repo", area).rglob("*") if path.is_file())
    patch(path, 200, bytes([path.read_bytes()[200] ^ 1]))

"""A pair of commands of which the second runs whatever becomes of this process, `kill -9` too."""

import contextlib
import os
import select
import signal
import subprocess
from collections.abc import Mapping

from blockhaul.runtime.environment import for_users_command
from blockhaul.runtime.priority import at_usual_priority
from blockhaul.runtime.text import system_text

# The shell outlives us. It goes on to the second command when its stdin closes, and never before
# the first has ended. A handler, unlike an ignored signal, is not passed on to the commands.
_SCRIPT = """
trap : HUP INT PIPE TERM
sh -c "$1" </dev/null >&2
echo $?
read -r _
sh -c "$2" </dev/null >&2
"""
# Ctrl-C also ends the `tee` that reads our stderr, and a command must not die of that.
_RELAY = "trap : HUP INT PIPE TERM; cat >&2; exec cat"
_SECONDS_TO_RELAY = 1  # a command may leave a child that holds the pipe


class Guard:
    """Starts the shell command `first` at once. Both print to our stderr, and have no terminal."""

    def __init__(self, first: str, second: str, variables: Mapping[str, str] | None = None) -> None:
        # An application may be frozen until the second command has run.
        at_usual_priority(lambda: self._start(first, second, variables or {}))

    def _start(self, first: str, second: str, variables: Mapping[str, str]) -> None:
        environment = for_users_command()
        self._relay = subprocess.Popen(
            ["/bin/sh", "-c", _RELAY],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,
        )
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "blockhaul-guard", first, second],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._relay.stdin,
            env=environment | {name: system_text(value) for name, value in variables.items()},
            start_new_session=True,  # Ctrl-C is for us
        )

    def first_status(self) -> int:
        """Wait for the first command."""
        assert self._shell.stdout
        return int(self._shell.stdout.readline() or 1)

    def first_has_ended(self, seconds: float) -> bool:
        """Wait for it, but no longer than that."""
        assert self._shell.stdout
        poll = select.poll()
        poll.register(self._shell.stdout, select.POLLIN)
        return bool(poll.poll(seconds * 1000))

    def stop_first(self) -> None:
        """Ask the first command to end. Only while `first_status` has not returned."""
        os.killpg(self._shell.pid, signal.SIGTERM)

    def finish(self) -> int:
        """Run the second command, once, and return its status."""
        assert self._shell.stdin
        assert self._shell.stdout
        if not self._shell.stdin.closed:
            with contextlib.suppress(BrokenPipeError), self._shell.stdin as pipe:
                pipe.write(b"\n")  # a forked child of ours may hold the pipe open
        status = self._shell.wait()
        self._shell.stdout.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._relay.communicate(timeout=_SECONDS_TO_RELAY)
        return status

"""The entry point, and the one place where errors become messages and exit statuses."""

import contextlib
import gc
import importlib
import io
import itertools
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence

from blockhaul.cli.arguments import parse
from blockhaul.cli.flags import COMMANDS
from blockhaul.cli.interrupts import take_signals, wake_for_signals
from blockhaul.cli.output import print_json, say
from blockhaul.cli.statuses import DAMAGE_FOUND, FAILED, INTERRUPTED, UnopenedError, status_of
from blockhaul.runtime.errors import BlockhaulError


def main(argv: Sequence[str]) -> int:
    command, wants_json = "", "--json" in itertools.takewhile("--".__ne__, argv)
    try:
        arguments = parse(argv)
        command = arguments.command
        return _run_job(arguments) if COMMANDS[command].is_job else _load(command)(arguments)
    except KeyboardInterrupt:
        message, status = "interrupted; every earlier snapshot is whole", INTERRUPTED
    except BrokenPipeError:  # as in `blockhaul snapshots | head`
        return FAILED
    except BlockhaulError as error:
        message, status = str(error), status_of(error)
        if status == DAMAGE_FOUND and command not in ("verify", "import"):
            message = f"damage found: {message}"
            if not isinstance(error, UnopenedError):
                message += ". `blockhaul verify --read-data` shows its extent"
    except MemoryError:
        message, status = "out of memory; allow the process more, or lower --memory", FAILED
    except Exception as error:
        if os.environ.get("BLOCKHAUL_DEBUG"):
            raise
        message = f"{type(error).__name__}: {error}; BLOCKHAUL_DEBUG=1 shows where it happened"
        status = FAILED
    say(f"error: {message}")
    if wants_json:
        with contextlib.suppress(OSError, BlockhaulError):
            print_json({"error": message, "status": status})
    return status


def _run_job(arguments: Namespace) -> int:
    from blockhaul.cli.observing import observed, recording_failure  # these load the engine
    from blockhaul.cli.resources import applied

    with contextlib.ExitStack() as stack:
        # `observed` starts threads, so it must follow `applied`, and cannot see these fail.
        with recording_failure(arguments):
            if getattr(arguments, "profile", None):
                from blockhaul.cli.profiles import profiled

                stack.enter_context(profiled(arguments))
            stack.enter_context(applied(arguments))
            command = _load(arguments.command)
        wake_for_signals()
        return observed(arguments, command)


def _load(command: str) -> Callable[[Namespace], int]:
    """Importing a command loads the engine, which --help does without."""
    name = "import_" if command == "import" else command.split()[0]  # a keyword names no function
    module = importlib.import_module(f"blockhaul.cli.commands.{name}")
    function: Callable[[Namespace], int] = getattr(module, name)
    return function


def run() -> None:
    _occupy_closed_streams()
    take_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(50_000)  # imports and maps make many objects and next to no cycles
    try:
        status = main(sys.argv[1:])
    except KeyboardInterrupt:  # while an error was being reported
        status = INTERRUPTED
    # All is flushed and durable. Tearing the interpreter down would only take time.
    os._exit(status)


def _occupy_closed_streams() -> None:
    """Else a target could be opened as descriptor 2, and have a message written into it."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)

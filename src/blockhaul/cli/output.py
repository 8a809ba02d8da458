"""Printing. Names come from users and stores, so nothing in them reaches a terminal as a code."""

import contextlib
import sys
from collections.abc import Sequence

from blockhaul.runtime.errors import BlockhaulError
from blockhaul.runtime.text import printable


def say(message: str) -> None:
    """A message, on stderr. A log that cannot be written must not fail a backup."""
    with contextlib.suppress(OSError):
        if sys.stderr:
            sys.stderr.write(printable(message) + "\n")
            sys.stderr.flush()


def warn(message: str) -> None:
    say(f"warning: {message}")


def print_lines(*lines: str) -> None:
    _print("".join(printable(line) + "\n" for line in lines))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    _print("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells))


def print_json(document: object) -> None:
    import json  # not needed for --help

    _print(json.dumps(document, indent=2) + "\n")


def _print(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BlockhaulError(
            f"the job is done, but its result cannot be written to stdout: {error.strerror}"
        ) from error

"""Printing. Names come from users and stores, so nothing in them reaches a terminal as a code."""

import contextlib
import sys
from collections.abc import Sequence


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(message: str) -> None:
    """A message, on stderr. A log that cannot be written must not fail a backup."""
    with contextlib.suppress(OSError):
        if sys.stderr:
            sys.stderr.write(printable(message) + "\n")
            sys.stderr.flush()


def print_lines(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_json(document: object) -> None:
    import json  # not needed for --help

    print(json.dumps(document, indent=2))

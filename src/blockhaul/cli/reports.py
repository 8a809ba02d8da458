"""Parts of the text for people that commands share."""

from collections.abc import Sequence
from datetime import datetime

from blockhaul.api import Affected, Extent, RdmaUse
from blockhaul.cli.output import print_lines
from blockhaul.runtime.units import size_text

SHORT_ID = 8
_MOST_ROWS = 20


def print_affected(affected: Affected, state: str) -> None:
    snapshot = f"snapshot {affected.snapshot[:SHORT_ID]}"
    if affected.member is None:
        print_lines(f"{snapshot} is unreadable")
    else:
        heading = f"{snapshot} of {affected.name}: {affected.member} {state}"
        paths = [f"  {path}" for path in affected.paths[:_MOST_ROWS]]
        if rest := len(affected.paths) - len(paths) + affected.more_paths:
            paths.append(
                f"  and {rest:,} more; --json lists {'more' if affected.more_paths else 'them'}"
            )
        print_lines(heading, *extent_lines(affected.extents), *paths)


def rdma_lines(use: RdmaUse, uploaded: int = 0, downloaded: int = 0) -> list[str]:
    """Which path the bytes took. Nothing, if RDMA had no part."""
    if not (use.transports or use.fallbacks):
        return []
    name = f" ({', '.join(use.transports)})" if use.transports else ""
    directions = (
        ("uploaded", use.bytes_uploaded, uploaded),
        ("downloaded", use.bytes_downloaded, downloaded),
    )
    return [
        f"{verb} {size_text(part)} by RDMA{name}, and {size_text(whole - part)} over HTTP"
        for verb, part, whole in directions
        if whole
    ]


def extent_lines(extents: Sequence[Extent]) -> list[str]:
    return shortened([f"  at byte {offset}, {size_text(length)}" for offset, length in extents])


def shortened(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_ROWS
    return [*lines[:_MOST_ROWS], f"  and {rest:,} more; --json lists them"] if rest > 0 else lines


def without_empty_columns(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> list[list[str]]:
    used = [column for column in range(len(heading)) if any(row[column] for row in rows)]
    return [[row[column] for column in used] for row in (heading, *rows)]


def local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"

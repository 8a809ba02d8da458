"""Results as text for people."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from blockhaul.api import (
    Affected,
    BackupResult,
    Diff,
    Extent,
    Key,
    Outcome,
    RestoreResult,
    Snapshot,
    Stats,
    VerifyResult,
)
from blockhaul.cli.output import print_lines, print_table
from blockhaul.cli.units import counted, duration_text, size_text

_SHORT_ID = 8
_MOST_ROWS = 20
_PACE = {
    "read": "reading the source",
    "hash": "hashing (CPU)",
    "dedupe": "looking for duplicates",
    "compress": "compression (CPU)",
    "seal": "encryption (CPU)",
    "upload": "writing to the repository",
}


def print_backup(result: BackupResult) -> None:
    snapshot = result.snapshot
    parent = f", building on {snapshot.parent[:_SHORT_ID]}" if snapshot.parent else ""
    print_lines(f"snapshot {snapshot.id[:_SHORT_ID]} of {snapshot.name} is saved{parent}")
    zeros = f"of which {size_text(result.bytes_zero)} zeros" if result.bytes_zero else ""
    rate = f"{size_text(result.bytes_read / result.seconds)}/s read"
    print_table(
        [
            ["  size", size_text(snapshot.size), ""],
            *_how_taken(result),
            ["  skipped", size_text(result.bytes_skipped), "holes, or known to be unchanged"],
            ["  read", size_text(result.bytes_read), zeros],
            ["  new", size_text(result.bytes_new), ""],
            [
                "  uploaded",
                size_text(result.bytes_uploaded),
                counted(result.requests.put, "object"),
            ],
            [
                "  time",
                duration_text(result.seconds),
                f"{rate}; {_PACE[result.bottleneck]} set the pace",
            ],
        ]
    )


def _how_taken(result: BackupResult) -> Iterator[list[str]]:
    if result.snapshot.consistency != "crash":
        yield ["  taken", result.snapshot.consistency, ""]
    for member, tracking in result.tracking.items() if result.snapshot.parent else ():
        whose = f"{member}: " * (len(result.tracking) > 1)
        state, reason = ("used", "") if tracking == "used" else ("not used", tracking)
        yield ["  tracking", state, (whose + reason).rstrip(": ")]


def print_each(outcomes: Sequence[Outcome]) -> None:
    failed = [each for each in outcomes if each.error]
    print_lines(f"backed up {len(outcomes) - len(failed):,} of {counted(len(outcomes), 'source')}")
    print_lines(*(f"failed: {each.source}" for each in failed))


def restore_lines(result: RestoreResult, target: str, *, dry_run: bool) -> list[str]:
    snapshot = result.snapshot
    what = f"snapshot {snapshot.id[:_SHORT_ID]} of {snapshot.name} to {target}"
    changes = f"{size_text(result.bytes_written)} written"
    if result.bytes_zeroed:
        changes += f", {size_text(result.bytes_zeroed)} zeroed"
    cost = f"{size_text(result.bytes_downloaded)} downloaded, {duration_text(result.seconds)}"
    lines = [
        f"would restore {what}: {changes}" if dry_run else f"restored {what}: {changes}, {cost}"
    ]
    if "used" in result.tracking.values():
        lines.append(f"change tracking left only {size_text(result.bytes_read)} to compare")
    if result.tail_kept:
        lines.append(f"the target is larger: its tail of {size_text(result.tail_kept)} is kept")
    return lines


def print_snapshots(snapshots: Sequence[Snapshot]) -> None:
    rows = [
        [s.id[:_SHORT_ID], _local(s.time), size_text(s.size), s.name, _members(s), ",".join(s.tags)]
        for s in snapshots
    ]
    print_table([["ID", "TIME", "SIZE", "NAME", "MEMBERS", "TAGS"], *rows])


def print_diff(diff: Diff) -> None:
    for member in diff.members:
        line = f"{member.name}: {member.change}"
        if member.change != "same":
            line += (
                f", {size_text(member.bytes_changed)} in {counted(len(member.extents), 'extent')}"
            )
        if member.change == "changed" and member.old_size != member.new_size:
            line += f"; the size went from {member.old_size} to {member.new_size} bytes"
        if not member.exact:
            line += "; the block sizes differ, so all that holds data is counted"
        print_lines(line, *_extent_lines(member.extents))


def print_stats(stats: Stats) -> None:
    kinds = [[f"  {kind}", size_text(size)] for kind, size in stats.bytes_by_kind.items()]
    print_table(
        [
            ["repository", f"{stats.repository[:_SHORT_ID]}, format {stats.format_version}"],
            ["block size", size_text(stats.block_size)],
            ["snapshots", f"{stats.snapshots:,} of {counted(stats.names, 'name')}"],
            ["protected", f"{size_text(stats.bytes_protected)} in all snapshots"],
            ["  not zeros", size_text(stats.bytes_data)],
            ["stored", f"{size_text(stats.bytes_stored)} in {counted(stats.objects, 'object')}"],
            *kinds,
        ]
    )


def print_verify(result: VerifyResult, against: str | None) -> None:
    print_lines(*_shortened([f"problem: {problem}" for problem in result.problems]))
    for affected in result.damaged:
        _print_affected(affected, "depends on damaged data")
    for affected in result.differing:
        _print_affected(affected, "differs from the source")
    scope = f"{counted(result.snapshots, 'snapshot')} and {counted(result.packs, 'pack')}"
    read = f"read {result.packs_read:,} back" if result.packs_read else "read no pack back"
    read += f", compared with {against}" if against else ""
    verdict = "no damage found" if result.ok else counted(len(result.problems), "problem")
    print_lines(f"checked {scope}, {read}: {verdict}")
    if result.damaged:
        print_lines("back these sources up again: a new snapshot will not use the damaged data")


def print_keys(keys: Sequence[Key]) -> None:
    rows = [
        [
            key.id + " *" * key.current,
            key.kind,
            "full" if key.can_read else "write-only" if key.write_only else "",
            _local(key.time) if key.time else "",
            key.host,
            key.label,
        ]
        for key in keys
    ]
    print_table([["ID (* in use)", "KIND", "ACCESS", "ADDED", "HOST", "LABEL"], *rows])


def _print_affected(affected: Affected, state: str) -> None:
    snapshot = f"snapshot {affected.snapshot[:_SHORT_ID]}"
    if affected.member is None:
        print_lines(f"{snapshot} is unreadable")
    else:
        heading = f"{snapshot} of {affected.name}: {affected.member} {state}"
        print_lines(heading, *_extent_lines(affected.extents))


def _extent_lines(extents: Sequence[Extent]) -> list[str]:
    return _shortened([f"  at byte {offset}, {size_text(length)}" for offset, length in extents])


def _shortened(lines: list[str]) -> list[str]:
    rest = len(lines) - _MOST_ROWS
    return [*lines[:_MOST_ROWS], f"  and {rest:,} more; --json lists them"] if rest > 0 else lines


def _members(snapshot: Snapshot) -> str:
    return ",".join(member.name for member in snapshot.members)


def _local(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"

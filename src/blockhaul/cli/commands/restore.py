"""`blockhaul restore`."""

import sys
from argparse import Namespace
from dataclasses import asdict

from blockhaul.api import RestoreResult, UsageError
from blockhaul.cli.connect import connect
from blockhaul.cli.documents import Document, costs_of, extents_document, fields_of
from blockhaul.cli.output import print_json, print_lines, say
from blockhaul.cli.reports import SHORT_ID, extent_lines, rdma_lines, shortened
from blockhaul.cli.resources import budget_of
from blockhaul.cli.statuses import DAMAGE_FOUND, DONE
from blockhaul.cli.thawing import thaw_document, thaw_lines, thawing_of
from blockhaul.runtime.units import duration_text, size_text


def restore(arguments: Namespace) -> int:
    budget, thawing, dry_run = budget_of(arguments), thawing_of(arguments), arguments.dry_run
    to_stdout = means_stdout(arguments.target, arguments)
    with connect(arguments) as repository:
        result = repository.restore(
            arguments.snapshot,
            sys.stdout.buffer if to_stdout else arguments.target,
            member=arguments.member,
            paths=arguments.path,
            overwrite=arguments.overwrite,
            force_in_use=arguments.force_in_use,
            dry_run=dry_run,
            salvage=arguments.salvage,
            thawing=thawing,
            budget=budget,
        )
    if arguments.json:
        print_json(_restore_document(result, dry_run=dry_run))
    else:
        target = "stdout" if to_stdout else result.created or arguments.target
        for line in _restore_lines(result, target, dry_run=dry_run):
            (say if to_stdout else print_lines)(line)
    return DAMAGE_FOUND if result.lost or result.lost_paths else DONE


def means_stdout(target: str, arguments: Namespace) -> bool:
    """Raises if it does, and data cannot go there."""
    if target not in ("-", "/dev/stdout"):
        return False
    if arguments.json:
        raise UsageError("stdout cannot carry both the data and JSON; leave --json out")
    if not sys.stdout:
        raise UsageError("stdout is closed; redirect it, or give a file as the target")
    if sys.stdout.isatty() and not arguments.dry_run:
        raise UsageError("stdout is a terminal; redirect it, or give a file as the target")
    return True


def _restore_document(result: RestoreResult, *, dry_run: bool) -> Document:
    sizes = "bytes_written bytes_zeroed bytes_read bytes_downloaded tail_kept"
    fields = fields_of(result, f"{sizes} tracking created lost_paths")
    fields["lost"] = [
        {"member": member, "extents": extents_document(extents)}
        for member, extents in result.lost.items()
    ]
    fields["bytes_lost"] = result.bytes_lost
    fields["rdma"] = asdict(result.rdma)
    fields["thaw"] = thaw_document(result.thaw)
    return {"snapshot": result.snapshot.id, "dry_run": dry_run} | fields | costs_of(result)


def _restore_lines(result: RestoreResult, target: str, *, dry_run: bool) -> list[str]:
    snapshot = result.snapshot
    what = f"snapshot {snapshot.id[:SHORT_ID]} of {snapshot.name} to {target}"
    changes = f"{size_text(result.bytes_written)} written"
    if result.bytes_zeroed:
        changes += f", {size_text(result.bytes_zeroed)} zeroed"
    cost = f"{size_text(result.bytes_downloaded)} downloaded, {duration_text(result.seconds)}"
    if result.lost:
        changes += f", {size_text(result.bytes_lost)} lost"
    verb = "salvaged" if result.lost or result.lost_paths else "restored"
    lines = [f"would restore {what}: {changes}" if dry_run else f"{verb} {what}: {changes}, {cost}"]
    lines += thaw_lines(result.thaw) if dry_run else []
    lines += rdma_lines(result.rdma, downloaded=result.bytes_downloaded)
    if "used" in result.tracking.values():
        lines.append(f"change tracking left only {size_text(result.bytes_read)} to compare")
    if result.tail_kept:
        lines.append(f"the target is larger: its tail of {size_text(result.tail_kept)} is kept")
    for member, extents in result.lost.items():
        state = "would hold" if dry_run else "hold"
        lines += [f"these ranges of {member} are lost, and {state} zeros:", *extent_lines(extents)]
    for member, paths in result.lost_paths.items():
        lines.append(f"in {member}, these are missing or hold zeros where data is lost:")
        lines += shortened([f"  {path}" for path in paths])
    if result.lost or result.lost_paths:
        lines.append("`blockhaul repair` may heal them; then restore again with --overwrite")
    return lines

"""`blockhaul prune`."""

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict

from blockhaul.api import PruneResult
from blockhaul.cli.connect import connect
from blockhaul.cli.documents import Document, time_document
from blockhaul.cli.output import print_json, print_lines
from blockhaul.cli.reports import shortened
from blockhaul.cli.resources import budget_of
from blockhaul.cli.statuses import DAMAGE_FOUND, DONE
from blockhaul.runtime.units import counted, size_text


def prune(arguments: Namespace) -> int:
    names = ("max_unused", "grace", "dead_after", "wait", "exclusive", "dry_run")
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    budget = budget_of(arguments)
    with connect(arguments) as repository:
        result = repository.prune(budget=budget, **options)
    if arguments.json:
        print_json(prune_document(result, dry_run=arguments.dry_run))
    else:
        print_lines(*prune_lines(result, dry_run=arguments.dry_run))
    return DAMAGE_FOUND if result.damaged_packs else DONE


def prune_document(result: PruneResult, *, dry_run: bool) -> Document:
    document: Document = asdict(result) | {"dry_run": dry_run}
    for backup in document["waiting_for"]:
        backup["last_seen"] = time_document(backup["last_seen"])
    return document


def prune_lines(result: PruneResult, *, dry_run: bool) -> Iterator[str]:
    removed, freed = ("would remove", "free") if dry_run else ("removed", "freed")
    yield (
        f"{removed} {counted(result.snapshots_removed, 'snapshot')} and {freed} "
        f"{size_text(max(0, result.bytes_freed))}: {counted(result.packs_deleted, 'pack')} "
        f"deleted, {result.packs_shrunk:,} rewritten to {size_text(result.bytes_rewritten)}"
    )
    if result.bytes_freed < 0:
        growth = size_text(-result.bytes_freed)
        yield f"the store grew by {growth}, until the packs that were rewritten can be deleted"
    if result.bytes_used is not None and result.bytes_unused is not None:
        yield f"{size_text(result.bytes_used)} is in use, {size_text(result.bytes_unused)} unused"
    if result.snapshots_in_grace:
        yield (
            f"left {size_text(result.bytes_in_grace)} for "
            f"{counted(result.snapshots_in_grace, 'snapshot')} in the grace period; "
            "--grace 0 removes that too"
        )
    if result.backups_fenced:
        yield f"took {counted(result.backups_fenced, 'backup')} for dead"
    for each in result.deferred:
        yield f"deferred {counted(each.objects, 'object')}, {size_text(each.bytes)}: {each.reason}"
    yield from shortened([f"problem: {pack} is damaged" for pack in result.damaged_packs])
    yield from (f"waiting for {backup}" for backup in result.waiting_for)
    if result.waiting_for:
        yield "the next prune finishes this one; --wait does so as soon as it can"

"""`blockhaul repair`."""

import contextlib
from argparse import Namespace
from dataclasses import asdict

from blockhaul.api import RepairResult, UsageError, open_source
from blockhaul.cli.connect import connect, connect_other
from blockhaul.cli.documents import Document, affected_document, costs_of, fields_of
from blockhaul.cli.output import print_json, print_lines
from blockhaul.cli.reports import SHORT_ID, print_affected, shortened
from blockhaul.cli.resources import budget_of
from blockhaul.cli.secrets import names_secret
from blockhaul.cli.statuses import DAMAGE_FOUND, DONE
from blockhaul.cli.thawing import thawing_of
from blockhaul.runtime.units import counted


def repair(arguments: Namespace) -> int:
    budget, thawing = budget_of(arguments), thawing_of(arguments)
    if arguments.other is None and names_secret(arguments, "from-"):
        raise UsageError("the copy's secret is given, but no copy; give --from REPO")
    sources = [open_source(each) for each in arguments.source]
    with connect(arguments) as repository, contextlib.ExitStack() as stack:
        has_copy = arguments.other is not None
        copy = stack.enter_context(connect_other(arguments, "from-")) if has_copy else None
        result = repository.repair(
            copy=copy, sources=sources, dry_run=arguments.dry_run, thawing=thawing, budget=budget
        )
    if arguments.json:
        print_json({"dry_run": arguments.dry_run, **_repair_document(result)})
    else:
        _print_repair(result, dry_run=arguments.dry_run, had_donors=has_copy or bool(sources))
    return DONE if result.ok else DAMAGE_FOUND


def _repair_document(result: RepairResult) -> Document:
    counts = "blobs_healed packs_rewritten blocks_indexed bytes_downloaded bytes_uploaded"
    return {
        **fields_of(result, f"ok problems {counts}"),
        "found": [affected_document(each) for each in result.found],
        "rebuilt": [asdict(each) for each in result.rebuilt],
        "damaged": [affected_document(each) for each in result.damaged],
        **costs_of(result),
    }


def _print_repair(result: RepairResult, *, dry_run: bool, had_donors: bool) -> None:
    if result.packs_rewritten:
        packs, blobs = counted(result.packs_rewritten, "pack"), counted(result.blobs_healed, "blob")
        gain = f"healing {blobs}" if result.blobs_healed else "from the blobs that were left"
        print_lines(f"{'would rewrite' if dry_run else 'rewrote'} {packs}, {gain}")
    for each in result.rebuilt:
        old = f"snapshot {each.snapshot[:SHORT_ID]} of {each.name}"
        new = (each.replacement or "")[:SHORT_ID]
        print_lines(f"rebuilt {old} as {new}, and forgot it" if new else f"would rebuild {old}")
    if result.blocks_indexed is None:
        print_lines("would rebuild the index")
    else:
        print_lines(f"rebuilt the index, of {counted(result.blocks_indexed, 'block')}")
    print_lines(*shortened([f"problem: {problem}" for problem in result.problems]))
    for affected in result.damaged:
        print_affected(affected, "depends on damaged data")
    left = {each.snapshot for each in result.damaged}
    if healed := {each.snapshot for each in result.found} - left:
        print_lines(f"{'would heal' if dry_run else 'healed'} {counted(len(healed), 'snapshot')}")
    if left:
        which, verb = "another" if had_donors else "a", "would remain" if dry_run else "remains"
        print_lines(
            f"damage {verb} in {counted(len(left), 'snapshot')}",
            f"to heal it, run this again with --from {which} copy or --source {which} source",
            "or else save the rest with `blockhaul restore --salvage`, back the source up again, "
            "and `blockhaul forget` what is damaged",
        )
    elif result.ok:
        state = "would be left" if dry_run else "is left"
        print_lines(
            f"no known damage {state if result.found else 'was found'}; to look for more, run "
            "`blockhaul verify --read-data` and then this again"
        )
    if result.rebuilt and not dry_run:
        print_lines("`blockhaul prune --grace 0` removes the snapshots that were replaced")

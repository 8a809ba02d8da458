"""`blockhaul verify`."""

from argparse import Namespace
from dataclasses import asdict

from blockhaul.api import VerifyResult
from blockhaul.cli.commands.backup import stdin_source
from blockhaul.cli.connect import connect
from blockhaul.cli.documents import Document, affected_document, costs_of, fields_of
from blockhaul.cli.output import print_json, print_lines
from blockhaul.cli.reports import print_affected, rdma_lines, shortened
from blockhaul.cli.resources import budget_of
from blockhaul.cli.statuses import DAMAGE_FOUND, DONE
from blockhaul.cli.thawing import thawing_of
from blockhaul.runtime.units import counted


def verify(arguments: Namespace) -> int:
    budget, thawing = budget_of(arguments), thawing_of(arguments)
    with connect(arguments) as repository:
        result = repository.verify(
            arguments.snapshot,
            read_data=arguments.read_data,
            against=stdin_source() if arguments.against == "-" else arguments.against,
            member=arguments.member,
            thawing=thawing,
            budget=budget,
        )
    if arguments.json:
        print_json(_verify_document(result))
    else:
        _print_verify(result, arguments.against)
    return DONE if result.ok else DAMAGE_FOUND


def _verify_document(result: VerifyResult) -> Document:
    return {
        **fields_of(result, "ok snapshots packs packs_read problems bytes_downloaded"),
        "damaged": [affected_document(each) for each in result.damaged],
        "differing": [affected_document(each) for each in result.differing],
        "rdma": asdict(result.rdma),
        **costs_of(result),
    }


def _print_verify(result: VerifyResult, against: str | None) -> None:
    print_lines(*shortened([f"problem: {problem}" for problem in result.problems]))
    for affected in result.damaged:
        print_affected(affected, "depends on damaged data")
    for affected in result.differing:
        print_affected(affected, "differs from the source")
    scope = f"{counted(result.snapshots, 'snapshot')} and {counted(result.packs, 'pack')}"
    read = f"read {result.packs_read:,} back" if result.packs_read else "read no pack back"
    read += f", compared with {against}" if against else ""
    verdict = "no damage found" if result.ok else counted(len(result.problems), "problem")
    print_lines(f"checked {scope}, {read}: {verdict}")
    print_lines(*rdma_lines(result.rdma, downloaded=result.bytes_downloaded))
    if result.damaged:
        print_lines(
            "run `blockhaul repair`, with --from a copy or --source a source, to heal them",
            "or back these sources up again: a new snapshot will not use the damaged data",
        )

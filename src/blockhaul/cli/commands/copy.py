"""`blockhaul copy`."""

from argparse import Namespace
from collections import Counter
from dataclasses import asdict

from blockhaul.api import Copied, CopyResult
from blockhaul.cli.connect import connect, connect_other
from blockhaul.cli.documents import Document, costs_of, fields_of, time_document
from blockhaul.cli.output import print_json, print_lines
from blockhaul.cli.reports import SHORT_ID, local_time, rdma_lines
from blockhaul.cli.resources import budget_of
from blockhaul.cli.statuses import DAMAGE_FOUND, DONE
from blockhaul.cli.stores import is_s3, named_repository
from blockhaul.cli.thawing import thaw_document, thaw_lines, thawing_of
from blockhaul.runtime.units import counted, duration_text, size_text


def copy(arguments: Namespace) -> int:
    budget, thawing, dry_run = budget_of(arguments), thawing_of(arguments), arguments.dry_run

    def tell(outcome: Copied) -> None:
        is_news = arguments.snapshots or outcome.state not in ("present", "forgotten")
        if is_news and not arguments.json:
            print_lines(_outcome_line(outcome, dry_run=dry_run))

    with connect(arguments) as source, connect_other(arguments, "to-") as destination:
        result = source.copy(
            destination,
            arguments.snapshots or None,
            dry_run=dry_run,
            thawing=thawing,
            on_outcome=tell,
            budget=budget,
        )
    if arguments.json:
        print_json(_copy_document(result, dry_run=dry_run))
    else:
        print_lines(*_summary(result, arguments))
    return DONE if result.ok else DAMAGE_FOUND


def _copy_document(result: CopyResult, *, dry_run: bool) -> Document:
    snapshots = [
        {"snapshot": each.id, "time": time_document(each.time)}
        | fields_of(each, "name state copy bytes_read error")
        for each in result.snapshots
    ]
    return (
        {"dry_run": dry_run, "snapshots": snapshots, "thaw": thaw_document(result.thaw)}
        | fields_of(result, "ok bytes_read bytes_new bytes_downloaded bytes_uploaded")
        | {"rdma": asdict(result.rdma)}
        | costs_of(result)
    )


def _outcome_line(outcome: Copied, *, dry_run: bool) -> str:
    name = f" of {outcome.name}" if outcome.name else ""
    what = f"snapshot {outcome.id[:SHORT_ID]}{name} ({local_time(outcome.time)})"
    there, size = (outcome.copy or "")[:SHORT_ID], size_text(outcome.bytes_read)
    match outcome.state:
        case "copied" if dry_run:
            return f"would copy {what}: {size} to read"
        case "copied":
            return f"copied {what} as {there}: {size} read"
        case "present":
            return f"{what} is there already, as {there}"
        case "forgotten":
            return f"{what} is forgotten there; `blockhaul forget --undo {there}` brings it back"
        case "pruned":
            return f"{what} was forgotten and pruned before it could be copied"
        case "damaged":
            return f"{what} is damaged, and not copied: {outcome.error}"


def _summary(result: CopyResult, arguments: Namespace) -> list[str]:
    counts = Counter(each.state for each in result.snapshots)
    what = f"{counted(counts['copied'], 'snapshot')} to {arguments.other}"
    read = size_text(result.bytes_read)
    if arguments.dry_run:
        lines = [f"would copy {what}: {read} to read", *thaw_lines(result.thaw)]
    else:
        uploaded, seconds = size_text(result.bytes_uploaded), duration_text(result.seconds)
        lines = [f"copied {what}: {read} read, {uploaded} uploaded, {seconds}"]
        # The bytes of a directory went by neither path.
        sent = result.bytes_uploaded if is_s3(arguments.other) else 0
        fetched = result.bytes_downloaded if is_s3(named_repository(arguments)) else 0
        lines += rdma_lines(result.rdma, sent, fetched)
    if counts["present"] and not arguments.snapshots:
        lines.append(f"skipped {counted(counts['present'], 'snapshot')} that it has")
    if counts["forgotten"] and not arguments.snapshots:
        lines.append(
            f"skipped {counted(counts['forgotten'], 'snapshot')} that it had and gave up; "
            "to copy one again, give its id"
        )
    if counts["damaged"]:
        lines.append(
            f"left out {counted(counts['damaged'], 'damaged snapshot')}; "
            "run `blockhaul verify --read-data` and `blockhaul repair`, then this again"
        )
    return lines

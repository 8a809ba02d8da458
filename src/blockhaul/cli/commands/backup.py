"""`blockhaul backup`."""

import contextlib
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from blockhaul.api import (
    BackupResult,
    BlockhaulError,
    CommandSource,
    Outcome,
    Source,
    StreamSource,
    UsageError,
    find_sources,
    open_source,
)
from blockhaul.cli.changed import read_changed
from blockhaul.cli.connect import connect
from blockhaul.cli.documents import (
    Document,
    costs_of,
    fields_of,
    snapshot_document,
)
from blockhaul.cli.output import print_json, print_lines, print_table, say
from blockhaul.cli.reports import SHORT_ID, rdma_lines
from blockhaul.cli.resources import budget_of
from blockhaul.cli.statuses import DONE, FAILED, FILES_UNREADABLE, status_of
from blockhaul.cli.stores import named_repository
from blockhaul.runtime.units import counted, duration_text, size_text

_PACE = {
    "read": "reading the source",
    "hash": "hashing (CPU)",
    "dedupe": "looking for duplicates",
    "compress": "compression (CPU)",
    "seal": "encryption (CPU)",
    "upload": "writing to the repository",
}


def backup_options(arguments: Namespace) -> dict[str, Any]:
    names = [
        "rescan",
        "compression",
        "block_size",
        "pre_command",
        "post_command",
        "ageing",
        "checkpoint_every",
    ]
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    exclude = [line for path in arguments.exclude_file for line in _lines_of(path)]
    options |= {
        "exclude": exclude + arguments.exclude,
        "one_file_system": arguments.one_file_system,
    }
    return options | {"tags": arguments.tag, "budget": budget_of(arguments)}


def _lines_of(path: str) -> list[str]:
    try:
        text = Path(path).read_text("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; check --exclude-file") from None
    if "\0" in text:
        raise UsageError(f"{path} is not UTF-8 text; save it as that, with a pattern on each line")
    return text.split("\n")


def open_sources(
    locators: Sequence[str], command: str | None, options: dict[str, Any]
) -> list[Source]:
    rules = {name: options[name] for name in ("exclude", "one_file_system")}
    sources = [_stdin() if each == "-" else open_source(each, **rules) for each in locators]
    return sources + ([CommandSource(command)] if command else [])


def stdin_source() -> Source:
    if not sys.stdin or sys.stdin.isatty():
        raise UsageError("stdin is closed or a terminal; pipe the data in")
    return StreamSource(open(sys.stdin.fileno(), "rb", buffering=0, closefd=False))


def _stdin() -> Source:
    source = stdin_source()
    say(
        "note: if the program that writes to stdin fails, that cannot be seen, and what came is "
        "saved as if it were whole; --command sees it"
    )
    return source


def status_of_backups(results: Iterable[BackupResult | None]) -> int:
    return FILES_UNREADABLE if any(result and result.problems for result in results) else DONE


def say_problems(result: BackupResult) -> None:
    several = len(result.snapshot.members) > 1
    for problem in result.problems:
        say(f"warning: {f'{problem.member}/' * several}{problem.path}: {problem.cause}")
    if more := sum(member.problems for member in result.snapshot.members) - len(result.problems):
        say(f"warning: and {more:,} more")


def backup(arguments: Namespace) -> int:
    options = backup_options(arguments)
    if arguments.each:
        return _backup_each(arguments, options)
    changed = None if arguments.changed is None else read_changed(arguments.changed)
    sources = open_sources(arguments.sources, arguments.stream_command, options)
    with connect(arguments, sources=sources) as repository:
        result = repository.backup(
            sources, name=arguments.name, parent=arguments.parent, changed=changed, **options
        )
    say_problems(result)
    if arguments.json:
        print_json(backup_document(result))
    else:
        print_backup(result)
    return status_of_backups([result])


def _backup_each(arguments: Namespace, options: dict[str, Any]) -> int:
    def report(outcome: Outcome) -> None:
        if outcome.result is None:
            say(f"error: {outcome.source}: {outcome.error}")
            return
        say_problems(outcome.result)
        if not arguments.json:
            print_backup(outcome.result)

    patterns = [*arguments.each, *arguments.sources]  # a shell may have expanded the first
    sources = []
    if named_repository(arguments) is None:
        for locator in (found for pattern in patterns for found in find_sources(pattern)):
            with contextlib.suppress(BlockhaulError):  # it is reported in its turn
                sources.append(open_source(locator))
    jobs = 1 if arguments.jobs is None else arguments.jobs
    with connect(arguments, sources=sources) as repository:
        outcomes = repository.backup_each(patterns, jobs=jobs, on_outcome=report, **options)
    if arguments.json:
        print_json(_each_document(outcomes))
    else:
        _print_each(outcomes)
    if any(outcome.error for outcome in outcomes):
        return FAILED
    return status_of_backups(outcome.result for outcome in outcomes)


def backup_document(result: BackupResult) -> Document:
    document = snapshot_document(result.snapshot)
    for member in document["members"]:
        member["tracking"] = result.tracking[member["name"]]
    sizes = "bytes_read bytes_skipped bytes_zero bytes_new bytes_renewed bytes_uploaded"
    rest = fields_of(result, f"{sizes} resumed stages bottleneck levels")
    rest["problems"] = [asdict(problem) for problem in result.problems]
    rest["rdma"] = asdict(result.rdma)
    return document | rest | costs_of(result)


def _each_document(outcomes: Sequence[Outcome]) -> Document:
    return {
        "backups": [backup_document(each.result) for each in outcomes if each.result],
        "failed": [
            {"source": each.source, "error": str(each.error), "status": status_of(each.error)}
            for each in outcomes
            if each.error
        ],
    }


def print_backup(result: BackupResult) -> None:
    snapshot = result.snapshot
    parent = f", building on {snapshot.parent[:SHORT_ID]}" if snapshot.parent else ""
    print_lines(f"snapshot {snapshot.id[:SHORT_ID]} of {snapshot.name} is saved{parent}")
    zeros = f"of which {size_text(result.bytes_zero)} zeros" if result.bytes_zero else ""
    renewed = f"and {size_text(result.bytes_renewed)} of scattered blocks stored again"
    renewed *= bool(result.bytes_renewed)
    rate = f"{size_text(result.bytes_read / result.seconds)}/s read"
    print_table(
        [
            ["  size", size_text(snapshot.size), ""],
            *_how_taken(result),
            ["  skipped", size_text(result.bytes_skipped), "holes, or known to be unchanged"],
            ["  read", size_text(result.bytes_read), zeros],
            ["  new", size_text(result.bytes_new), renewed],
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
    print_lines(*rdma_lines(result.rdma, result.bytes_uploaded))


def _how_taken(result: BackupResult) -> Iterator[list[str]]:
    trees = [member for member in result.snapshot.members if member.kind == "tree"]
    if trees:
        problems = sum(tree.problems for tree in trees)
        entries = f"{sum(tree.entries for tree in trees):,}"
        yield ["  entries", entries, f"{problems:,} unreadable or changing" * bool(problems)]
    if result.resumed:
        yield ["  resumed", "yes", "from the checkpoint of an interrupted backup"]
    if result.snapshot.consistency != "crash":
        yield ["  taken", result.snapshot.consistency, ""]
    for member, tracking in (
        result.tracking.items() if result.snapshot.parent or result.resumed else ()
    ):
        whose = f"{member}: " * (len(result.tracking) > 1)
        state, reason = ("used", "") if tracking == "used" else ("not used", tracking)
        yield ["  tracking", state, (whose + reason).rstrip(": ")]


def _print_each(outcomes: Sequence[Outcome]) -> None:
    failed = [each for each in outcomes if each.error]
    print_lines(f"backed up {len(outcomes) - len(failed):,} of {counted(len(outcomes), 'source')}")
    print_lines(*(f"failed: {each.source}" for each in failed))

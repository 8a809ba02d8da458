"""`blockhaul forget`."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields

from blockhaul.api import Decision, ForgetResult, Keep, UsageError
from blockhaul.api.retention import Selection
from blockhaul.cli.connect import connect
from blockhaul.cli.documents import Document, fields_of, time_document
from blockhaul.cli.marks import report_marks
from blockhaul.cli.output import print_json, print_lines, print_table, say
from blockhaul.cli.reports import SHORT_ID, local_time, without_empty_columns
from blockhaul.cli.statuses import DAMAGE_FOUND, DONE
from blockhaul.runtime.units import counted

_NEXT = "`blockhaul prune` frees the space; until then, `blockhaul forget --undo ID` takes it back"
_REASONS = {"stand-in": "stands in for a damaged one", "future": "dated in the future"}


def forget(arguments: Namespace) -> int:
    values = {rule.name: getattr(arguments, f"keep_{rule.name}") for rule in fields(Keep)}
    rules = {rule: value for rule, value in values.items() if value is not None}
    by_rules = rules or arguments.name or arguments.tag or arguments.all
    if arguments.undo and (by_rules or not arguments.snapshots):
        raise UsageError("--undo takes ids alone; `blockhaul snapshots --forgotten` shows them")
    if by_rules and arguments.snapshots:
        raise UsageError(
            "forget takes ids or rules, never both; for rules, give --name and quote its glob"
        )
    if not (by_rules or arguments.snapshots):
        raise UsageError("give the ids to forget, or rules such as --all --keep-daily 7")
    return _by_rules(arguments, Keep(**rules)) if by_rules else _by_id(arguments)


def _by_id(arguments: Namespace) -> int:
    dry_run = arguments.dry_run
    with connect(arguments) as repository:
        mark = repository.undo_forget if arguments.undo else repository.forget
        marked = mark(arguments.snapshots, dry_run=dry_run)
    if arguments.undo:
        done, same = "would bring back" if dry_run else "brought back", "is not forgotten"
    else:
        done, same = "would forget" if dry_run else "forgot", "was forgotten already"
    report_marks(arguments, marked, done, same)
    if not (arguments.undo or dry_run):
        say(_NEXT)
    return DONE


def _by_rules(arguments: Namespace, keep: Keep) -> int:
    Selection(arguments.name, arguments.tag, arguments.all)  # refuses before a password is asked
    with connect(arguments) as repository:
        result = repository.forget_by_rules(
            keep,
            names=arguments.name,
            tags=arguments.tag,
            everything=arguments.all,
            dry_run=arguments.dry_run,
        )
    if not result.decisions:
        say("there are no snapshots")
    if arguments.json:
        print_json(forget_document(result))
    elif result.decisions:
        _print_decisions(result)
    if result.forgotten and not result.dry_run:
        say(_NEXT)
    return DAMAGE_FOUND if any(each.name is None for each in result.decisions) else DONE


def forget_document(result: ForgetResult) -> Document:
    def documents(decisions: Sequence[Decision]) -> list[Document]:
        return [
            {"snapshot": each.id, "time": time_document(each.time)}
            | fields_of(each, "name tags reasons")
            for each in decisions
        ]

    lists = {"kept": documents(result.kept), "forgotten": documents(result.forgotten)}
    return lists | fields_of(result, "dry_run warnings")


def _print_decisions(result: ForgetResult) -> None:
    verb = "would forget" if result.dry_run else "forgot"
    rows = [
        [
            each.id[:SHORT_ID],
            local_time(each.time),
            each.name or "?",
            ",".join(each.tags),
            "keep" if each.reasons else "forget",
            ", ".join(_REASONS.get(reason, reason) for reason in each.reasons),
        ]
        for each in sorted(result.decisions, key=lambda each: each.name or "")
    ]
    print_table(without_empty_columns(["ID", "TIME", "NAME", "TAGS", "ACTION", "WHY"], rows))
    print_lines(zone_line(result))
    print_lines(f"{verb} {len(result.forgotten):,} of {counted(len(rows), 'snapshot')}")


def zone_line(result: ForgetResult) -> str:
    """A misspelt TZ silently means UTC, and the offset gives that away."""
    times = (each.time.astimezone() for each in result.decisions)
    zones = dict.fromkeys(f"{time:%Z} (UTC{time:%z})" for time in times)
    return f"the rules go by local time: {', '.join(zones)}"

"""`blockhaul import`."""

import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict

from blockhaul.api import (
    FileProblem,
    Imported,
    ImportResult,
    OldRepository,
    OldSnapshot,
    Password,
    UsageError,
)
from blockhaul.cli.commands.restore import means_stdout
from blockhaul.cli.connect import connect, opening_settings
from blockhaul.cli.documents import Document, costs_of, fields_of, time_document
from blockhaul.cli.output import print_json, print_lines, print_table, say
from blockhaul.cli.reports import SHORT_ID, local_time
from blockhaul.cli.resources import budget_of
from blockhaul.cli.secrets import get_secret, names_secret, password_variable
from blockhaul.cli.statuses import DAMAGE_FOUND, DONE, FAILED, FILES_UNREADABLE
from blockhaul.runtime.units import counted, duration_text, size_text


def import_(arguments: Namespace) -> int:
    tool, location = arguments.tool, arguments.other
    with opening_settings(arguments, location) as settings:
        old = OldRepository(tool, location, lambda: _password(arguments), **settings)
        if arguments.list:
            return _list(arguments, old)
        return _restore(arguments, old) if arguments.restore else _import(arguments, old)


def _password(arguments: Namespace) -> str:
    """As it was typed: the other tools do not normalise accents, and restic's may be empty."""
    if names_secret(arguments, "import-"):
        secret = get_secret(arguments, prefix="import-")
        assert isinstance(secret, Password)
        return secret.typed
    if (variable := password_variable("import-")) in os.environ:
        return os.environ[variable]
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError(
            f"the {arguments.tool} repository's password was not given, and there is no terminal "
            f"to ask on; set {variable}, or pass --import-password-file"
        )
    from getpass import getpass

    try:
        return getpass(f"Password of the {arguments.tool} repository: ")
    except EOFError:
        raise UsageError("no password was typed; try again") from None


def _list(arguments: Namespace, old: OldRepository) -> int:
    listing = old.snapshots(arguments.snapshots or None, budget=budget_of(arguments))
    _say_damage(listing.damage)
    if arguments.json:
        snapshots = [_old_document(each) for each in listing.snapshots]
        print_json({"snapshots": snapshots, "damage": listing.damage})
    else:
        ids = [each.id for each in listing.snapshots]
        are_distinct = len({each[:SHORT_ID] for each in ids}) == len(ids)
        rows = [
            [
                each.id[:SHORT_ID] if are_distinct else each.id,
                local_time(each.time),
                "volume" if each.is_volume else "files",
                "" if each.size is None else size_text(each.size),
                each.name,
                ",".join(each.tags),
            ]
            for each in listing.snapshots
        ]
        print_table([["ID", "TIME", "KIND", "SIZE", "NAME", "TAGS"], *rows])
    return DAMAGE_FOUND if listing.damage else DONE


def _restore(arguments: Namespace, old: OldRepository) -> int:
    (wanted, target), dry_run = arguments.restore, arguments.dry_run
    to_stdout = means_stdout(target, arguments)
    result = old.restore(
        wanted,
        sys.stdout.buffer if to_stdout else target,
        overwrite=arguments.overwrite,
        force_in_use=arguments.force_in_use,
        dry_run=dry_run,
        budget=budget_of(arguments),
    )
    _say_problems(result.problems)
    if arguments.json:
        print_json(
            _old_document(result.old)
            | {"dry_run": dry_run, "problems": [asdict(each) for each in result.problems]}
            | fields_of(result, "bytes_written bytes_downloaded tail_kept created")
            | costs_of(result)
        )
    else:
        what = f"{_title(result.old)} to {'stdout' if to_stdout else result.created or target}"
        cost = f"{size_text(result.bytes_written)} written, {duration_text(result.seconds)}"
        tell = say if to_stdout else print_lines
        tell(f"would restore {what}" if dry_run else f"restored {what}: {cost}")
        if result.tail_kept:
            tell(f"the target is larger: its tail of {size_text(result.tail_kept)} is kept")
    return FILES_UNREADABLE if result.problems else DONE


def _import(arguments: Namespace, old: OldRepository) -> int:
    def tell(outcome: Imported) -> None:
        _say_problems(outcome.problems)
        is_news = arguments.snapshots or outcome.state not in ("present", "forgotten")
        if is_news and not arguments.json:
            print_lines(_outcome_line(outcome, dry_run=arguments.dry_run))

    with connect(arguments) as repository:
        result = repository.import_from(
            old,
            arguments.snapshots or None,
            as_volume=arguments.as_volume,
            dry_run=arguments.dry_run,
            on_outcome=tell,
            budget=budget_of(arguments),
        )
    _say_damage(result.damage)
    if arguments.json:
        print_json(_import_document(result, dry_run=arguments.dry_run))
    else:
        print_lines(*_summary(result, dry_run=arguments.dry_run))
    if result.damage or any(each.state == "damaged" for each in result.snapshots):
        return DAMAGE_FOUND
    if not result.ok:
        return FAILED
    return FILES_UNREADABLE if any(each.problems for each in result.snapshots) else DONE


def _say_damage(messages: Sequence[str]) -> None:
    for message in messages:
        say(f"error: damage found: {message}")


def _say_problems(problems: Sequence[FileProblem]) -> None:
    for problem in problems:
        say(f"warning: {problem.path}: {problem.cause}")


def _old_document(old: OldSnapshot) -> Document:
    return fields_of(old, "id name host paths tags size is_volume") | {
        "time": time_document(old.time)
    }


def _import_document(result: ImportResult, *, dry_run: bool) -> Document:
    snapshots = [
        _old_document(each.old)
        | fields_of(each, "state snapshot bytes_read error")
        | {"problems": [asdict(problem) for problem in each.problems]}
        for each in result.snapshots
    ]
    return (
        {"dry_run": dry_run, "snapshots": snapshots}
        | fields_of(result, "ok damage bytes_read bytes_new bytes_downloaded bytes_uploaded")
        | costs_of(result)
    )


def _title(old: OldSnapshot) -> str:
    return f"{old.id[:SHORT_ID]} of {old.name} ({local_time(old.time)})"


def _outcome_line(outcome: Imported, *, dry_run: bool) -> str:
    what, here = _title(outcome.old), (outcome.snapshot or "")[:SHORT_ID]
    match outcome.state:
        case "imported" if dry_run:
            return f"would import {what}"
        case "imported":
            return f"imported {what} as {here}: {size_text(outcome.bytes_read)} read"
        case "present" | "forgotten":
            return f"{what} is here already, as {here}"
        case "damaged" | "unsupported":
            return f"{what} is {outcome.state}, and not imported: {outcome.error}"


def _summary(result: ImportResult, *, dry_run: bool) -> list[str]:
    counts = Counter(each.state for each in result.snapshots)
    what, read = counted(counts["imported"], "snapshot"), size_text(result.bytes_read)
    cost = f"{size_text(result.bytes_uploaded)} uploaded, {duration_text(result.seconds)}"
    lines = [f"would import {what}" if dry_run else f"imported {what}: {read} read, {cost}"]
    if counts["present"]:
        lines.append(f"skipped {counted(counts['present'], 'snapshot')} imported before")
    if counts["forgotten"]:
        lines.append(
            f"skipped {counted(counts['forgotten'], 'snapshot')} imported before and forgotten; "
            "to import one again, give its id"
        )
    if not result.ok:
        lines.append(
            "some snapshots are left out, so keep the old repository; check it with its tool"
        )
    return lines

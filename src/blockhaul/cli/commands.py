"""One function for each command. It returns the exit status."""

import contextlib
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from blockhaul.api import (
    BlockhaulError,
    Budget,
    DamageError,
    Key,
    Outcome,
    UsageError,
    find_sources,
    open_source,
)
from blockhaul.cli import documents, reports
from blockhaul.cli.changed import read_changed
from blockhaul.cli.connect import connect, named_repository
from blockhaul.cli.output import print_json, print_lines, say
from blockhaul.cli.secrets import get_secret
from blockhaul.cli.statuses import DAMAGE_FOUND, DONE, FAILED

_CLOCK_SLACK = 900


def init(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        location = repository.location
    if arguments.json:
        print_json(
            {"repository": repository.id, "location": location, "block_size": repository.block_size}
        )
    else:
        print_lines(f"created a repository at {location}")
    say("keep the password or key file safe: without it, nothing can be restored")
    return DONE


def backup(arguments: Namespace) -> int:
    options = {
        "tags": arguments.tag,
        "budget": _budget(arguments),
        **{
            name: getattr(arguments, name)
            for name in ("rescan", "compression", "block_size", "pre_command", "post_command")
        },
    }
    if arguments.each:
        return _backup_each(arguments, options)
    changed = None if arguments.changed is None else read_changed(arguments.changed)
    sources = [open_source(source) for source in arguments.sources]
    with connect(arguments, sources=sources) as repository:
        result = repository.backup(
            sources, name=arguments.name, parent=arguments.parent, changed=changed, **options
        )
    if arguments.json:
        print_json(documents.backup_document(result))
    else:
        reports.print_backup(result)
    return DONE


def _backup_each(arguments: Namespace, options: dict[str, Any]) -> int:
    def report(outcome: Outcome) -> None:
        if outcome.result is None:
            say(f"error: {outcome.source}: {outcome.error}")
        elif not arguments.json:
            reports.print_backup(outcome.result)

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
        print_json(documents.each_document(outcomes))
    else:
        reports.print_each(outcomes)
    return FAILED if any(outcome.error for outcome in outcomes) else DONE


def untrack(arguments: Namespace) -> int:
    source, dry_run = open_source(arguments.source), arguments.dry_run
    if arguments.all or named_repository(arguments) is None:
        removed = list(source.untrack(None, dry_run=dry_run))
    else:
        with connect(arguments) as repository:
            removed = repository.untrack(source, dry_run=dry_run)
    if arguments.json:
        print_json({"removed": removed, "dry_run": dry_run})
    else:
        lines = [f"{'would remove' if dry_run else 'removed'} {name}" for name in removed]
        print_lines(*lines or ["there is nothing to remove"])
    return DONE


def restore(arguments: Namespace) -> int:
    budget, dry_run = _budget(arguments), arguments.dry_run
    to_stdout = arguments.target in ("-", "/dev/stdout")
    if to_stdout and arguments.json:
        raise UsageError("stdout cannot carry both the volume and JSON; leave --json out")
    if to_stdout and not sys.stdout:
        raise UsageError("stdout is closed; redirect it, or give a file as the target")
    if to_stdout and sys.stdout.isatty() and not dry_run:
        raise UsageError("stdout is a terminal; redirect it, or give a file as the target")
    with connect(arguments) as repository:
        result = repository.restore(
            arguments.snapshot,
            sys.stdout.buffer if to_stdout else arguments.target,
            member=arguments.member,
            overwrite=arguments.overwrite,
            force_in_use=arguments.force_in_use,
            dry_run=dry_run,
            budget=budget,
        )
    if arguments.json:
        print_json(documents.restore_document(result, dry_run=dry_run))
    else:
        target = "stdout" if to_stdout else result.created or arguments.target
        for line in reports.restore_lines(result, target, dry_run=dry_run):
            (say if to_stdout else print_lines)(line)
    return DONE


def snapshots(arguments: Namespace) -> int:
    damage: list[DamageError] = []
    with connect(arguments) as repository:
        found = repository.snapshots(arguments.name, on_damage=damage.append)
    status = DONE
    if not found:
        say("there are no snapshots" + (f" named {arguments.name}" if arguments.name else ""))
    if arguments.stale is not None:
        newest = {snapshot.name: snapshot for snapshot in found}.values()
        ages = {each: time.time() - each.time.timestamp() for each in newest}
        # Later snapshots are dated after it, so such a time would hide that backups have stopped.
        for each in (each for each, age in ages.items() if age < -_CLOCK_SLACK):
            say(f"warning: {each.name} is dated in the future, so its age is unknown; check clocks")
        found = [each for each, age in ages.items() if not -_CLOCK_SLACK <= age <= arguments.stale]
        found.sort(key=lambda each: each.time)
        status = FAILED if found or (arguments.name and not newest) else DONE
    if arguments.json:
        print_json([documents.snapshot_document(snapshot) for snapshot in found])
    elif found:
        reports.print_snapshots(found)
    for error in damage:
        say(f"error: a snapshot is not listed, since {error}; run `blockhaul verify`")
    return DAMAGE_FOUND if damage else status


def diff(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        result = repository.diff(arguments.old, arguments.new, member=arguments.member)
    if arguments.json:
        print_json(documents.diff_document(result))
    else:
        reports.print_diff(result)
    return DONE


def stats(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        result = repository.stats()
    if arguments.json:
        print_json(asdict(result))
    else:
        reports.print_stats(result)
    return DONE


def verify(arguments: Namespace) -> int:
    budget = _budget(arguments)
    with connect(arguments) as repository:
        result = repository.verify(
            arguments.snapshot,
            read_data=arguments.read_data,
            against=arguments.against,
            member=arguments.member,
            budget=budget,
        )
    if arguments.json:
        print_json(documents.verify_document(result))
    else:
        reports.print_verify(result, arguments.against)
    return DONE if result.ok else DAMAGE_FOUND


def key_add(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        secret = get_secret(arguments, prefix="new-", creating=True)
        key = repository.add_key(secret, write_only=arguments.write_only, label=arguments.label)
    return _report_key(arguments, key, f"added the {'write-only ' * key.write_only}key {key.id}")


def key_list(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        keys = repository.keys()
    if arguments.json:
        print_json([documents.key_document(key) for key in keys])
    else:
        reports.print_keys(keys)
    return DONE


def key_passwd(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        key = repository.change_secret(get_secret(arguments, prefix="new-", creating=True))
    return _report_key(arguments, key, f"the secret is changed; its key is now {key.id}")


def key_remove(arguments: Namespace) -> int:
    with connect(arguments) as repository:
        key = repository.remove_key(arguments.key, dry_run=arguments.dry_run)
    say(
        "removing a key revokes nothing already copied: whoever held it may have kept the "
        "keyring. To shut them out, take away their access to the store"
    )
    verb = "would remove" if arguments.dry_run else "removed"
    return _report_key(arguments, key, f"{verb} the key {key.id}")


def _report_key(arguments: Namespace, key: Key, line: str) -> int:
    if arguments.json:
        print_json(documents.key_document(key))
    else:
        print_lines(line)
    return DONE


def _budget(arguments: Namespace) -> Budget:
    given = {name: getattr(arguments, name) for name in ("cpus", "memory")}
    return Budget(**{name: value for name, value in given.items() if value is not None})


COMMANDS: dict[str, Callable[[Namespace], int]] = {
    command.__name__.replace("_", " "): command
    for command in (
        *(init, backup, restore, snapshots, diff, stats, verify, untrack),
        *(key_add, key_list, key_passwd, key_remove),
    )
}

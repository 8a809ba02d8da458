"""`blockhaul run`. The profile is in `arguments` already; see `cli.profiles`."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from blockhaul.api import (
    BlockhaulError,
    CancelledError,
    CommandSource,
    DamageError,
    ForgetResult,
    Outcome,
    Repository,
    UsageError,
    find_sources,
)
from blockhaul.api.settings import check_setting, check_source, rules_of
from blockhaul.cli.commands.backup import (
    backup_document,
    backup_options,
    open_sources,
    print_backup,
    say_problems,
)
from blockhaul.cli.commands.forget import forget_document, zone_line
from blockhaul.cli.commands.prune import prune_document, prune_lines
from blockhaul.cli.connect import connect
from blockhaul.cli.documents import Document
from blockhaul.cli.output import print_json, print_lines, say
from blockhaul.cli.resources import budget_of
from blockhaul.cli.statuses import DAMAGE_FOUND, DONE, FAILED, FILES_UNREADABLE, status_of
from blockhaul.cli.stores import named_repository
from blockhaul.runtime.units import counted


def run(arguments: Namespace) -> int:
    if named_repository(arguments) is None:
        raise UsageError(f"{arguments.config}: profiles.{arguments.profile} has no repository")
    for name, value in (backup_options(arguments) | {"jobs": arguments.jobs}).items():
        if value is not None:  # it may be a flag, which the file's checks have not seen
            check_setting(name, value)
    if arguments.each and arguments.jobs:
        replace(budget_of(arguments), shared_by=arguments.jobs)  # raises if memory is too little
    with connect(arguments) as repository:
        steps = _Steps(arguments, repository)
        if labels := _labels(arguments.sources, arguments.stream_command):
            with steps.attempt("backup", labels):
                steps.back_up_sources()
        if arguments.each:
            steps.back_up_each()
        if arguments.keep is not None and steps.names:
            with steps.attempt("forget"):
                steps.forget()
        if arguments.prune is not None:  # also after a failure, which a full store may have caused
            with steps.attempt("prune"):
                steps.prune()
    status = _status(steps.failed) or (FILES_UNREADABLE if steps.has_problems else DONE)
    if arguments.json:
        about = {name: getattr(arguments, name) for name in ("profile", "config", "dry_run")}
        outcome = {"names": steps.names, "failed": steps.failed, "status": status}
        print_json(about | steps.results | outcome)
    else:
        _print_summary(arguments, steps)
    return status


class _Steps:
    """A step that fails is noted, and stops no later one."""

    def __init__(self, arguments: Namespace, repository: Repository) -> None:
        self.names: list[str] = []  # whose backups succeeded, or in a dry run could start
        self.failed: list[Document] = []
        self.has_problems = False  # with single files of a snapshot that was made
        self.results: Document = {"backups": [], "forget": None, "prune": None}
        self._arguments, self._repository = arguments, repository

    @contextlib.contextmanager
    def attempt(self, step: str, source: str | None = None) -> Iterator[None]:
        try:
            yield
        except CancelledError:
            raise
        except BlockhaulError as error:
            self._fail(step, source, error)

    def back_up_sources(self) -> None:
        arguments = self._arguments
        if arguments.dry_run:
            self._check(arguments.sources, arguments.name, arguments.stream_command)
        else:
            options = backup_options(arguments)
            sources = open_sources(arguments.sources, arguments.stream_command, options)
            result = self._repository.backup(sources, name=arguments.name, **options)
            self._note(Outcome("", result, None))

    def back_up_each(self) -> None:
        arguments, matches = self._arguments, {}
        for pattern in arguments.each:
            with self.attempt("backup", pattern):
                matches[pattern] = find_sources(pattern)
        if arguments.dry_run:
            for source in dict.fromkeys(each for found in matches.values() for each in found):
                with self.attempt("backup", source):
                    self._check([source], None)
        elif matches:
            options: dict[str, Any] = backup_options(arguments) | {"jobs": arguments.jobs or 1}
            with self.attempt("backup", ", ".join(matches)):
                self._repository.backup_each(list(matches), on_outcome=self._note, **options)

    def forget(self) -> None:
        keep, dry_run = self._arguments.keep, self._arguments.dry_run
        tags = keep.get("tag", [])
        # A name with no snapshot yet would be refused, or be taken for a glob.
        names = [name for name in self.names if not dry_run or self._has_snapshot(name, tags)]
        result = ForgetResult((), dry_run, ())
        if names:
            result = self._repository.forget_by_rules(
                rules_of(keep), names=names, tags=tags, dry_run=dry_run
            )
        self.results["forget"] = forget_document(result)
        verb, seen = "would forget" if dry_run else "forgot", len(result.decisions)
        if seen:
            self._print(zone_line(result))
        self._print(f"{verb} {len(result.forgotten):,} of {counted(seen, 'snapshot')}")
        if unreadable := [each.id for each in result.decisions if each.name is None]:
            raise DamageError(f"snapshot {unreadable[0]} is unreadable; run `blockhaul repair`")

    def prune(self) -> None:
        arguments, dry_run = self._arguments, self._arguments.dry_run
        options = arguments.prune | {"dry_run": dry_run, "budget": budget_of(arguments)}
        result = self._repository.prune(**options)
        self.results["prune"] = prune_document(result, dry_run=dry_run)
        self._print(*prune_lines(result, dry_run=dry_run))
        if result.damaged_packs:
            raise DamageError(f"{result.damaged_packs[0]} is damaged; run `blockhaul repair`")

    def _check(self, sources: list[str], name: str | None, command: str | None = None) -> None:
        identities = [check_source(each, lambda text: say(f"warning: {text}")) for each in sources]
        identities += [CommandSource(command).identity] if command else []
        self.names.append(name or ",".join(identities))
        self._print(f"would back up {_labels(sources, command)} as {self.names[-1]}")

    def _has_snapshot(self, name: str, tags: list[str]) -> bool:
        damage: list[DamageError] = []
        found = self._repository.snapshots(name, on_damage=damage.append)
        return bool(damage) or any(not tags or set(tags) & set(each.tags) for each in found)

    def _note(self, outcome: Outcome) -> None:
        if outcome.error:
            self._fail("backup", outcome.source, outcome.error)
        elif outcome.result:
            say_problems(outcome.result)
            self.has_problems |= bool(outcome.result.problems)
            self.names.append(outcome.result.snapshot.name)
            self.results["backups"].append(backup_document(outcome.result))
            if not self._arguments.json:
                print_backup(outcome.result)

    def _fail(self, step: str, source: str | None, error: BlockhaulError) -> None:
        say(f"error: {source or step}: {error}")
        self.failed.append(
            {"step": step, "source": source, "error": str(error), "status": status_of(error)}
        )

    def _print(self, *lines: str) -> None:
        if not self._arguments.json:
            print_lines(*lines)


def _labels(sources: list[str], command: str | None) -> str:
    """A command may hold a secret, so it is not repeated."""
    return ", ".join([*sources, "the command"] if command else sources)


def _status(failed: list[Document]) -> int:
    """A cause has its own status only if it is the one cause. 2 would say that nothing changed."""
    statuses: set[int] = {each["status"] for each in failed}
    if DAMAGE_FOUND in statuses:
        return DAMAGE_FOUND
    if len(statuses) == 1 and statuses != {status_of(UsageError())}:
        return statuses.pop()
    return FAILED if statuses else DONE


def _print_summary(arguments: Namespace, steps: _Steps) -> None:
    made = "nothing was changed" if arguments.dry_run else counted(len(steps.names), "snapshot")
    print_lines(f"profile {arguments.profile}: {made}, {counted(len(steps.failed), 'failure')}")
    print_lines(*(f"failed: {each['source'] or each['step']}" for each in steps.failed))

"""Applying keep-rules to a selection of snapshots, name by name.

A snapshot that may be useless (unreadable, found damaged, wrongly dated) never displaces another.
"""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo
from fnmatch import fnmatchcase

from blockhaul.engine.catalog import Entry, list_entries, time_of
from blockhaul.engine.forget import FORGET, change_marks
from blockhaul.engine.names import MAX_NAME_LENGTH, check_label
from blockhaul.engine.rules import Keep
from blockhaul.engine.standing import touched_by_damage
from blockhaul.repository.proofs import last_verified
from blockhaul.repository.repo import Repo
from blockhaul.runtime.errors import NoSnapshotError, UsageError
from blockhaul.runtime.text import path_text

_CLOCK_SLACK = 900  # seconds


@dataclass(frozen=True)
class Decision:
    id: str
    name: str | None
    """None if the snapshot is unreadable."""
    time: datetime
    tags: tuple[str, ...]
    reasons: tuple[str, ...]
    """Why it stays: rules by name, `stand-in` (for a damaged one), `pinned`, `future` or
    `unreadable`. With none, it is forgotten."""


@dataclass(frozen=True)
class ForgetResult:
    decisions: tuple[Decision, ...]
    """For each selected snapshot, oldest first."""
    dry_run: bool
    warnings: tuple[str, ...]

    @property
    def kept(self) -> list[Decision]:
        return [each for each in self.decisions if each.reasons]

    @property
    def forgotten(self) -> list[Decision]:
        return [each for each in self.decisions if not each.reasons]


@dataclass(frozen=True)
class Selection:
    """Snapshots that have one of the names, if any are given, and one of the tags likewise."""

    names: Sequence[str]
    tags: Sequence[str]
    everything: bool

    def __post_init__(self) -> None:
        if self.everything == bool(self.names or self.tags):
            raise UsageError(
                "--all leaves nothing for --name or --tag to choose; give one or the other"
                if self.everything
                else "say which snapshots the rules apply to, with --name GLOB, --tag TAG or --all"
            )
        for name in self.names:
            check_label("a name or its pattern", path_text(name), MAX_NAME_LENGTH)
        for tag in self.tags:
            check_label("a tag", tag)


def forget_by_rules(
    repo: Repo, keep: Keep, selection: Selection, zone: tzinfo | None, *, dry_run: bool
) -> ForgetResult:
    entries = _select(repo, selection)
    doubts = _doubts(repo, entries)
    by_name: defaultdict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_name[entry.key.tag].append(entry)
    decisions = {
        each.id: each
        for group in by_name.values()
        for each in _decide(repo, group, doubts, keep, zone)
    }
    going = [entry for entry in entries if not decisions[entry.key.id].reasons]
    for marked in change_marks(repo, going, FORGET, dry_run=dry_run):
        if marked.state == "pinned":  # just now
            decisions[marked.id] = replace(decisions[marked.id], reasons=("pinned",))
    in_order = tuple(decisions[entry.key.id] for entry in entries)
    return ForgetResult(in_order, dry_run, repo.job.warnings)


def _doubts(repo: Repo, entries: list[Entry]) -> list[set[str]]:
    """The ids that a verify found damaged, and those along with all that recorded damage touches.

    Each set gets its stand-ins, as a restore blames a whole pack, and so perhaps sound snapshots.
    """
    snapshots, verified = [entry.stored for entry in entries if entry.stored], last_verified(repo)
    damaged = {each.key.id for each in snapshots if (found := verified(each)) and found.damaged}
    return [damaged, damaged | touched_by_damage(repo, snapshots)]


def _decide(
    repo: Repo, entries: list[Entry], doubts: list[set[str]], keep: Keep, zone: tzinfo | None
) -> list[Decision]:
    present = time.time_ns() + _CLOCK_SLACK * 10**9
    times = {e.key.id: time_of(e.key) for e in entries if e.stored and e.key.time <= present}
    reasons = keep.reasons(times, zone)
    for damaged in (each for each in doubts if not each.isdisjoint(times)):
        sound = {each: moment for each, moment in times.items() if each not in damaged}
        reasons = {each: ["stand-in"] for each in keep.reasons(sound, zone)} | reasons
    decisions = []
    for entry in entries:
        key, record = entry.key, entry.stored.record if entry.stored else None
        why = reasons.get(key.id, []) + ["pinned"] * (entry.mark.state == "pinned")
        if record is None:
            why.append("unreadable")
            repo.job.warn(
                f"snapshot {key.id} stays, since {entry.content}; prune refuses to run until it "
                "is repaired, or forgotten by id"
            )
        elif key.id not in times:
            why.append("future")
            repo.job.warn(
                f"{record.name} has snapshots dated in the future, which all stay; check clocks"
            )
        name, tags = (record.name, tuple(record.tags)) if record else (None, ())
        decisions.append(Decision(key.id, name, time_of(key), tags, tuple(why)))
    return decisions


def _select(repo: Repo, selection: Selection) -> list[Entry]:
    """An unreadable snapshot is taken wherever it might belong."""
    entries = _named(repo, selection.names) if selection.names else list_entries(repo, None)
    if tags := set(selection.tags):
        entries = [e for e in entries if not (e.stored and tags.isdisjoint(e.stored.record.tags))]
    if not entries and not selection.everything:
        wanted = [
            f"the {what} " + " or ".join(f"'{path_text(each)}'" for each in given)
            for what, given in (("name", selection.names), ("tag", selection.tags))
            if given
        ]
        raise NoSnapshotError(
            f"no snapshot has {' and '.join(wanted)}, so nothing was forgotten; "
            "`blockhaul snapshots` lists them"
        )
    for tag in sorted(tags.difference(*(e.stored.record.tags for e in entries if e.stored))):
        repo.job.warn(f"no selected snapshot has the tag '{tag}'")
    return entries


def _named(repo: Repo, patterns: Sequence[str]) -> list[Entry]:
    """What is a name stands for that alone, so that `vm[1]` does not reach `vm1`."""
    found = {pattern: list_entries(repo, pattern) for pattern in patterns}
    if globs := [each for each in found if not found[each] and set(each) & set("*?[")]:
        entries = list_entries(repo, None)
        names = {entry.key.tag: entry.stored.record.name for entry in entries if entry.stored}
        for glob in globs:
            others = {tag for tag, name in names.items() if not fnmatchcase(name, path_text(glob))}
            found[glob] = [entry for entry in entries if entry.key.tag not in others]
    if any(found.values()):
        for pattern in (each for each in found if not found[each]):
            repo.job.warn(f"no snapshot has the name '{path_text(pattern)}'")
    distinct = {entry.key: entry for entries in found.values() for entry in entries}
    return sorted(distinct.values(), key=lambda entry: (entry.key.time, entry.key.id))

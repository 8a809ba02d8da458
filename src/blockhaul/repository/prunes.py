"""Looking at what prunes have recorded, which decides what counts and what may be reused."""

import re
from dataclasses import dataclass

import msgspec

from blockhaul.repository.keyring import PackId
from blockhaul.repository.repo import Repo
from blockhaul.repository.sealing import Record
from blockhaul.runtime.errors import DamageError, ObjectMissingError

_LAST_NUMBER = 10**10 - 1
_NAME = re.compile(r"prunes/([0-9]{10})/(plan|verdict|done)")


class Plan(msgspec.Struct, frozen=True):
    """The part of a plan that backups read."""

    drop: frozenset[str]
    packs: frozenset[PackId]


class Verdict(msgspec.Struct, frozen=True):
    """The part of a verdict that backups and readers read."""

    stay: frozenset[str]


def record_name(number: int, step: str) -> str:
    return f"prunes/{_LAST_NUMBER - number:010}/{step}"  # the newest lists first


@dataclass(frozen=True)
class Look:
    number: int = 0  # of the newest plan
    open_plan: Plan | None = None
    verdict_number: int = 0
    stay: frozenset[str] = frozenset()

    def counts(self, snapshot_id: str, number: int) -> bool:
        """Valid only for a snapshot that was seen before this look was made."""
        return number >= self.verdict_number or snapshot_id in self.stay

    def allows_parent(self, snapshot_id: str, number: int) -> bool:
        dropped = self.open_plan is not None and snapshot_id in self.open_plan.drop
        return self.counts(snapshot_id, number) and not dropped

    def allows_index(self, number: int) -> bool:
        return number >= self.number - (self.open_plan is not None)

    def allows_pack(self, pack: PackId) -> bool:
        return self.open_plan is None or pack not in self.open_plan.packs


def look(repo: Repo, earlier: Look | None = None) -> Look:
    """Records never change, so those that an `earlier` look read are not read again."""
    earlier = earlier or Look()
    newest = done = verdict = 0
    for found in repo.store.list_sorted("prunes/"):
        if match := _NAME.fullmatch(found.name):
            number = _LAST_NUMBER - int(match[1])
            newest = max(newest, number)
            if match[2] == "done":
                done = max(done, number)
            elif match[2] == "verdict":  # it sorts last among the records of its prune
                verdict = number
                break
    # A listing may miss a record written while it ran, and show a later one that implies it.
    verdict = max(verdict, done, newest - 1)
    plan = None
    if done < newest:
        known = earlier.open_plan if earlier.number == newest else None
        plan = known or _read(repo, record_name(newest, "plan"), Plan)
    if verdict == earlier.verdict_number:
        return Look(newest, plan, verdict, earlier.stay)
    return Look(newest, plan, verdict, _read(repo, record_name(verdict, "verdict"), Verdict).stay)


def _read(repo: Repo, name: str, kind: type[Record]) -> Record:
    try:
        return repo.read_record(name, kind)
    except ObjectMissingError:
        raise DamageError(f"{name} is missing") from None

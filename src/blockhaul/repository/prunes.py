"""The records of prunes, and looking at them, which decides what counts and what may be reused."""

import re
from dataclasses import dataclass

import msgspec

from blockhaul.repository.keyring import DATA, META, PackId
from blockhaul.repository.repo import Repo
from blockhaul.repository.sealing import Record
from blockhaul.runtime.errors import DamageError, ObjectMissingError

_LAST_NUMBER = 10**10 - 1
_NAME = re.compile(r"prunes/([0-9]{10})/(plan|verdict|done)")


class Live(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The blobs of a pack that snapshots refer to."""

    bitmap: bytes = b""
    size: int = 0

    @classmethod
    def of(cls, ordinals: int, size: int) -> "Live":
        return cls(ordinals.to_bytes(-(-ordinals.bit_length() // 8)), size)

    @property
    def ordinals(self) -> int:
        return int.from_bytes(self.bitmap)


class PlannedPack(msgspec.Struct, frozen=True, array_like=True, gc=False):
    area: str
    generations: list[int]  # ascending
    sizes: list[int]  # of each
    time: float  # of the newest, by the store's clock
    live: Live
    shrink: bool

    def __post_init__(self) -> None:
        # A sweep deletes all but the last generation, so one that is named twice would be lost.
        is_ascending = self.generations == sorted(set(self.generations))
        if not (is_ascending and 0 < len(self.generations) == len(self.sizes)):
            raise ValueError("a pack's generations are not in order, each with a size")
        if self.area not in (DATA, META) or min(self.generations + self.sizes) < 0:
            raise ValueError("a pack has an impossible name or size")


class Plan(msgspec.Struct, frozen=True):
    drop: frozenset[str] = frozenset()
    packs: dict[PackId, PlannedPack] = {}
    marked: frozenset[str] = frozenset()
    checkpoints: frozenset[str] = frozenset()  # those of `drop` that go without being forgotten
    forgotten_by: float = 0.0  # a later forget is still in its grace period
    transient: frozenset[str] = frozenset()  # those of `marked` that are checkpoints


class Verdict(msgspec.Struct, frozen=True):
    stay: frozenset[str]
    revived: dict[PackId, Live] = {}  # the plan's packs in which more lives than it found
    spares_packs: bool = False  # something was unreadable, so every pack stays as it is
    transient: frozenset[str] = frozenset()  # those of `stay` that are checkpoints or fences


def record_name(number: int, step: str) -> str:
    return f"prunes/{_LAST_NUMBER - number:010}/{step}"  # the newest lists first


@dataclass(frozen=True)
class Look:
    """With `damage`, a record is unreadable: readers see every snapshot, and backups reuse only
    what was stored since the newest plan."""

    number: int = 0  # of the newest plan
    open_plan: Plan | None = None
    verdict_number: int = 0
    verdict: Verdict | None = Verdict(frozenset())  # noqa: RUF009
    is_done: bool = True
    damage: DamageError | None = None

    def counts(self, snapshot_id: str, number: int) -> bool:
        """Valid only for a snapshot that was seen before this look was made."""
        return self.verdict is None or self.surely_counts(snapshot_id, number)

    def surely_counts(self, snapshot_id: str, number: int) -> bool:
        named = self.verdict is not None and snapshot_id in self.verdict.stay
        return number >= self.verdict_number or named

    def named(self) -> frozenset[str]:
        """The snapshots that these records saw and kept, without checkpoints and fences."""
        named = self.verdict.stay - self.verdict.transient if self.verdict else frozenset()
        if self.open_plan and self.verdict_number < self.number:
            named |= self.open_plan.marked - self.open_plan.transient
        return named

    def allows_parent(self, snapshot_id: str, number: int) -> bool:
        if self.damage:
            return number >= self.number
        dropped = self.open_plan is not None and snapshot_id in self.open_plan.drop
        return self.counts(snapshot_id, number) and not dropped

    def allows_index(self, number: int) -> bool:
        return number >= self.number - (self.open_plan is not None)

    def allows_pack(self, pack: PackId) -> bool:
        return self.open_plan is None or pack not in self.open_plan.packs


def look(repo: Repo, earlier: Look | None = None) -> Look:
    """Records never change, so those that an `earlier` look read are not read again."""
    earlier = earlier or Look()
    newest = done = judged = 0
    for found in repo.store.list_sorted("prunes/"):
        if match := _NAME.fullmatch(found.name):
            number = _LAST_NUMBER - int(match[1])
            newest = max(newest, number)
            if match[2] == "done":
                done = max(done, number)
            elif match[2] == "verdict":  # it sorts last among the records of its prune
                judged = number
                break
    # A listing may miss a record written while it ran, and show a later one that implies it.
    judged = max(judged, done, newest - 1)
    damage: list[DamageError] = []

    def read(number: int, step: str, kind: type[Record]) -> Record | None:
        name = record_name(number, step)
        try:
            return repo.read_record(name, kind)
        except ObjectMissingError:
            damage.append(DamageError(f"{name} is missing"))
        except DamageError as error:
            damage.append(error)
        repo.job.warn(
            f"{damage[-1]}, so pruned snapshots may show and backups store more than they need; "
            "run `blockhaul repair`"
        )
        return None

    plan = None
    if done < newest:
        plan = (earlier.open_plan if earlier.number == newest else None) or read(
            newest, "plan", Plan
        )
    known = earlier.verdict if earlier.verdict_number == judged else None
    verdict = known or (read(judged, "verdict", Verdict) if judged else Look.verdict)
    return Look(newest, plan, judged, verdict, done >= newest, next(iter(damage), None))

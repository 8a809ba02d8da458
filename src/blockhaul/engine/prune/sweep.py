"""Step 4: deleting what the verdict gave up. Any part of it may be done twice, or late."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from blockhaul.engine.prune.holds import (
    DAMAGED,
    DENIED,
    NO_ROOM,
    TOO_YOUNG,
    UNSETTLED,
    defer,
    defer_rewrite,
    generations_of,
    is_locked,
    is_too_young,
)
from blockhaul.engine.prune.merge import merge_index
from blockhaul.engine.prune.shrink import shrink
from blockhaul.engine.prune.soundness import Soundness
from blockhaul.repository.index_files import list_index
from blockhaul.repository.keyring import PackId
from blockhaul.repository.leases import list_leases
from blockhaul.repository.marks import list_marks
from blockhaul.repository.packs import Generation
from blockhaul.repository.prunes import Plan, Verdict
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import snapshot_keys
from blockhaul.runtime.errors import DamageError, DeniedError, ObjectMissingError, StoreFullError
from blockhaul.runtime.pool import Pool
from blockhaul.stores.probe import PROBE_PREFIX

_Item = TypeVar("_Item")

_PROBE_LIFE = 3600


class Sweep:
    """What it does and defers is counted in the job, the latter under its reason."""

    def __init__(self, repo: Repo, number: int, plan: Plan, verdict: Verdict, now: float) -> None:
        self._repo = repo
        self._job = repo.job
        self._number = number
        self._verdict = verdict
        self._now = now
        self._packs = {} if verdict.spares_packs else plan.packs
        self._live = {
            pack: verdict.revived.get(pack, planned.live).ordinals
            for pack, planned in self._packs.items()
        }
        self.dead_packs = {pack for pack, live in self._live.items() if not live}
        self.soundness = Soundness(repo, number)

    def run(self) -> None:
        """What needs no room comes first."""
        self._delete_records()
        may_delete = self._job.counts["deleted"] or not self._job.counts[f"objects {DENIED}"]
        self._job.begin("packs", sum(sum(each.sizes) for each in self._packs.values()))
        self._each(self._delete_generations, self._packs, self._job.budget.fetchers)
        shrinking = [pack for pack, each in self._packs.items() if each.shrink]
        # A lease is never locked, so where packs were tried, it is they that tell.
        if self._job.counts["packs let go"] or (may_delete and not self._job.counts["packs held"]):
            self._each(self._shrink, shrinking, self._job.budget.rewriters)
        else:
            for pack in shrinking:
                defer_rewrite(self._repo, self._packs[pack])
        self.soundness.record()
        try:
            merge_index(self._repo, self._number, self._live)
        except StoreFullError:
            self._job.warn("there was no room to merge the index; `blockhaul repair` rebuilds it")
        self._delete(file.name for file, _ in list_index(self._repo) if file.number < self._number)

    def _delete_records(self) -> None:
        repo, number, stay = self._repo, self._number, self._verdict.stay
        marks = list(list_marks(repo))  # first, so that the snapshot of each is listed if it exists
        keys = list(snapshot_keys(repo))
        newer = {key.id for key in keys if key.number >= number}
        self._delete(key.object_name for key in keys if not (key.id in stay or key.id in newer))
        self._delete(m.name for m in marks if not (m.snapshot in stay or m.snapshot in newer))
        self._delete(lease.name for lease in list_leases(repo) if lease.number < number)
        probes = repo.store.list(PROBE_PREFIX)
        self._delete(found.name for found in probes if found.time < self._now - _PROBE_LIFE)

    def _delete_generations(self, pack: PackId) -> None:
        repo, planned, live = self._repo, self._packs[pack], self._live[pack]
        generations = generations_of(pack, planned)
        self._job.advance(sum(planned.sizes) - planned.shrink * planned.sizes[-1])
        doomed = generations[:-1] if live else generations
        if is_too_young(repo, planned, self._now):
            defer(repo, TOO_YOUNG, doomed)
        elif doomed and live and (reason := self._reason_to_keep(pack, doomed)):
            defer(repo, reason, doomed)
        elif all(list(map(self._delete_generation, doomed))) and not live:
            self._job.count(packs_deleted=1)

    def _reason_to_keep(self, pack: PackId, older: list[Generation]) -> str | None:
        if all(is_locked(self._repo, each) for each in older):  # saves reading the newest back
            return DENIED
        planned = self._packs[pack]
        return self.soundness.objection(
            planned.area, pack, self._live[pack], planned.generations[-1]
        )

    def _shrink(self, pack: PackId) -> None:
        repo, planned, live = self._repo, self._packs[pack], self._live[pack]
        area, old = planned.area, generations_of(pack, planned)[-1]

        def trusts_next() -> bool:
            if reason := self.soundness.objection(area, pack, live, old.number + 1):
                defer(repo, reason, [old])
            return not reason

        try:
            if is_locked(repo, old):
                defer_rewrite(repo, planned)
            elif self.soundness.is_on_record(area, pack, live):
                defer(repo, DAMAGED, [old])
            elif shrink(repo, area, pack, old, live, trusts_next):
                self._job.count(packs_shrunk=1)
                self._delete_generation(old)
        except ObjectMissingError:
            pass
        except StoreFullError:
            defer(repo, NO_ROOM, [old])
        except DamageError:  # read again, since it may have been healed, or only misread
            defer(repo, self.soundness.objection(area, pack, live, old.number) or UNSETTLED, [old])
        self._job.advance(old.size)

    def _delete_generation(self, generation: Generation) -> bool:
        if is_gone := self._try_delete(generation.name, generation.size):
            self._job.count(freed=generation.size)
        self._job.count(**{"packs let go" if is_gone else "packs held": 1})
        return is_gone

    def _delete(self, names: Iterable[str]) -> None:
        self._each(self._try_delete, list(names), self._job.budget.fetchers)

    def _try_delete(self, name: str, size: int = 0) -> bool:
        try:
            self._repo.store.delete(name)
        except DeniedError:
            self._job.count(**{f"objects {DENIED}": 1, f"bytes {DENIED}": size})
            return False
        self._job.count(deleted=1)
        return True

    def _each(self, work: Callable[[_Item], object], items: Iterable[_Item], threads: int) -> None:
        with Pool(self._job, threads, "sweep") as pool:
            pool.run(work, items)


def delete_in_place(repo: Repo, plan: Plan) -> None:
    """Free space with no record of it, which is safe only while nothing else runs.

    Marks stay, so the snapshots that the newest verdict still names do not seem lost.
    """
    for key in list(snapshot_keys(repo)):
        if key.id in plan.drop:
            repo.store.delete(key.object_name)
    for file, _ in list(list_index(repo)):
        repo.store.delete(file.name)
    repo.job.count(snapshots_removed=len(plan.drop - plan.checkpoints))
    for pack, planned in plan.packs.items():
        if not planned.live.size:
            for generation in generations_of(pack, planned):
                repo.store.delete(generation.name)
            repo.job.count(packs_deleted=1, freed=sum(planned.sizes))

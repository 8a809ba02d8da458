"""Step 4: deleting what the verdict gave up. Any part of it may be done twice, or late."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from blockhaul.engine.prune.merge import merge_index
from blockhaul.engine.prune.shrink import holds, shrink
from blockhaul.repository.index_files import list_index
from blockhaul.repository.keyring import DATA, PackId
from blockhaul.repository.leases import list_leases
from blockhaul.repository.marks import list_marks
from blockhaul.repository.packs import Generation, pack_name
from blockhaul.repository.prunes import Plan, PlannedPack, Verdict
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import snapshot_keys
from blockhaul.runtime.errors import DamageError, DeniedError, ObjectMissingError, StoreFullError
from blockhaul.runtime.pool import Pool
from blockhaul.stores.classes import class_named
from blockhaul.stores.probe import PROBE_PREFIX

_Item = TypeVar("_Item")

DENIED = "locked, or the credentials may not delete"
TOO_YOUNG = "within the minimum storage period"
NO_ROOM = "no room to rewrite"
UNREADABLE = "damaged; run `blockhaul verify --read-data`"
REASONS = (DENIED, TOO_YOUNG, NO_ROOM, UNREADABLE)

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

    def run(self) -> None:
        """What needs no room comes first."""
        self._delete_records()
        self._job.begin("packs", sum(sum(each.sizes) for each in self._packs.values()))
        self._each(self._delete_generations, self._packs, self._job.budget.fetchers)
        # Where no delete works, rewriting would only add to the bill.
        may_delete = self._job.counts["deleted"] or not self._job.counts[f"objects {DENIED}"]
        shrinking = [pack for pack, each in self._packs.items() if each.shrink and may_delete]
        self._each(self._shrink, shrinking, self._job.budget.rewriters)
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
        planned, live = self._packs[pack], self._live[pack]
        generations = _generations(pack, planned)
        self._job.advance(sum(planned.sizes) - planned.shrink * planned.sizes[-1])
        is_cold = planned.area == DATA and self._repo.is_cold
        doomed = generations[:-1] if live else generations
        days = class_named(self._repo.config.storage_class).minimum_days if is_cold else 0
        if days and self._now - planned.time < days * 86400:
            self._defer(TOO_YOUNG, doomed)
        elif doomed and live and not is_cold and not self._is_whole(generations[-1], live):
            self._defer(UNREADABLE, doomed)
        elif all(list(map(self._delete_generation, doomed))) and not live:
            self._job.count(packs_deleted=1)

    def _is_whole(self, generation: Generation, live: int) -> bool:
        try:
            return holds(self._repo, generation, live)
        except ObjectMissingError:  # only a later generation lets one that lives be deleted
            return True

    def _shrink(self, pack: PackId) -> None:
        planned = self._packs[pack]
        old = _generations(pack, planned)[-1]
        try:
            if shrink(self._repo, planned.area, pack, old, self._live[pack]):
                self._job.count(packs_shrunk=1)
                self._delete_generation(old)
        except ObjectMissingError:
            pass
        except StoreFullError:
            self._defer(NO_ROOM, [old])
        except DamageError:
            self._defer(UNREADABLE, [old])
        self._job.advance(old.size)

    def _delete_generation(self, generation: Generation) -> bool:
        if is_gone := self._try_delete(generation.name, generation.size):
            self._job.count(freed=generation.size)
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

    def _defer(self, reason: str, generations: list[Generation]) -> None:
        size = sum(each.size for each in generations)
        self._job.count(**{f"objects {reason}": len(generations), f"bytes {reason}": size})

    def _each(self, work: Callable[[_Item], object], items: Iterable[_Item], threads: int) -> None:
        with Pool(self._job, threads, "sweep") as pool:
            pool.run(work, items)


def _generations(pack: PackId, planned: PlannedPack) -> list[Generation]:
    return [
        Generation(number, pack_name(planned.area, pack, number), size)
        for number, size in zip(planned.generations, planned.sizes, strict=True)
    ]


def delete_in_place(repo: Repo, plan: Plan) -> None:
    """Free space with no record of it, which is safe only while nothing else runs."""
    for key in list(snapshot_keys(repo)):
        if key.id in plan.drop:
            repo.store.delete(key.object_name)
    for file, _ in list(list_index(repo)):
        repo.store.delete(file.name)
    repo.job.count(snapshots_removed=len(plan.drop - plan.checkpoints))
    for pack, planned in plan.packs.items():
        if not planned.live.size:
            for generation in _generations(pack, planned):
                repo.store.delete(generation.name)
            repo.job.count(packs_deleted=1, freed=sum(planned.sizes))

"""A dry run's sweep: it counts what a plan would free and defer, and reads no pack."""

from blockhaul.engine.prune.holds import (
    DAMAGED,
    DENIED,
    TOO_YOUNG,
    defer,
    defer_rewrite,
    generations_of,
    is_locked,
    is_too_young,
)
from blockhaul.engine.prune.plan import waste_of
from blockhaul.engine.prune.soundness import Soundness
from blockhaul.repository.keyring import PackId
from blockhaul.repository.prunes import Plan
from blockhaul.repository.repo import Repo
from blockhaul.runtime.pool import Pool


def rehearse(repo: Repo, plan: Plan, soundness: Soundness, now: float) -> None:
    count = repo.job.count

    def delete(pack: PackId) -> None:
        planned = plan.packs[pack]
        generations, live = generations_of(pack, planned), planned.live.ordinals
        doomed = generations[:-1] if live else generations
        if is_too_young(repo, planned, now):
            defer(repo, TOO_YOUNG, doomed)
        elif doomed and live and soundness.is_on_record(planned.area, pack, live):
            defer(repo, DAMAGED, doomed)
        else:
            locked = [each for each in doomed if is_locked(repo, each)]
            defer(repo, DENIED, locked)
            count(freed=sum(each.size for each in doomed if each not in locked))
            count(packs_deleted=not (live or locked))

    def shrink(pack: PackId) -> None:
        planned = plan.packs[pack]
        old, live = generations_of(pack, planned)[-1], planned.live
        if is_locked(repo, old):
            defer_rewrite(repo, planned)
        elif soundness.is_on_record(planned.area, pack, live.ordinals):
            defer(repo, DAMAGED, [old])
        else:
            freed = waste_of(old.size, live.ordinals, live.size)
            count(freed=freed, rewritten=old.size - freed, packs_shrunk=1)

    count(snapshots_removed=len(plan.drop - plan.checkpoints))
    with Pool(repo.job, repo.job.budget.fetchers, "sweep") as pool:
        pool.run(delete, plan.packs)
        pool.run(shrink, [pack for pack, planned in plan.packs.items() if planned.shrink])

"""What keeps a pack from being deleted or rewritten for now. A dry run asks the same questions."""

import contextlib
from collections.abc import Sequence

from blockhaul.engine.prune.plan import waste_of
from blockhaul.repository.keyring import DATA, PackId
from blockhaul.repository.packs import Generation, pack_name
from blockhaul.repository.prunes import PlannedPack
from blockhaul.repository.repo import Repo
from blockhaul.runtime.errors import DeniedError, ObjectMissingError
from blockhaul.stores.classes import class_named

DENIED = "locked, or the credentials may not delete"
NOT_REWRITTEN = "unused, in packs that could not be deleted once rewritten"
TOO_YOUNG = "within the minimum storage period"
NO_ROOM = "no room to rewrite"
DAMAGED = "damaged; run `blockhaul repair`"
UNSETTLED = "changed or misread meanwhile"
REASONS = (DENIED, NOT_REWRITTEN, TOO_YOUNG, NO_ROOM, DAMAGED, UNSETTLED)


def generations_of(pack: PackId, planned: PlannedPack) -> list[Generation]:
    return [
        Generation(number, pack_name(planned.area, pack, number), size)
        for number, size in zip(planned.generations, planned.sizes, strict=True)
    ]


def is_too_young(repo: Repo, planned: PlannedPack, now: float) -> bool:
    is_cold = planned.area == DATA and repo.is_cold
    days = class_named(repo.config.storage_class).minimum_days if is_cold else 0
    return bool(days) and now - planned.time < days * 86400


def is_locked(repo: Repo, generation: Generation) -> bool:
    """If the store will not say, only a delete tells."""
    if repo.config.object_lock and repo.store.may_have_versions:
        with contextlib.suppress(DeniedError, ObjectMissingError):
            held = repo.store.retention(generation.name)
            return held is not None and held.until > repo.store.now()
    return False


def defer(repo: Repo, reason: str, generations: Sequence[Generation]) -> None:
    size = sum(each.size for each in generations)
    repo.job.count(**{f"objects {reason}": len(generations), f"bytes {reason}": size})


def defer_rewrite(repo: Repo, planned: PlannedPack) -> None:
    """Beside a pack that cannot be deleted, its next generation would only add to the bill."""
    waste = waste_of(planned.sizes[-1], planned.live.ordinals, planned.live.size)
    repo.job.count(**{f"objects {NOT_REWRITTEN}": 1, f"bytes {NOT_REWRITTEN}": waste})

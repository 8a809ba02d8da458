"""Keeping snapshots under Object Lock, and checking that they are."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from itertools import chain, groupby, takewhile

from blockhaul.engine.keys import delete_removed_keys
from blockhaul.engine.tampering import first_tampering, local_time
from blockhaul.repository.config import CONFIG
from blockhaul.repository.keyring import PackId
from blockhaul.repository.keys import KEYS, REMOVED, key_ids
from blockhaul.repository.locks import extend_lock, record_date, recorded_date
from blockhaul.repository.packs import generations_in
from blockhaul.repository.prunes import Look, look, record_name
from blockhaul.repository.repo import Repo
from blockhaul.repository.reserve import with_room
from blockhaul.repository.snapshots import StoredSnapshot, snapshot_keys
from blockhaul.runtime.errors import BlockhaulError, DeniedError, ObjectMissingError
from blockhaul.runtime.pool import Pool, side_by_side
from blockhaul.stores.base import History, ObjectInfo, Retention

_RECORDS = ("prunes", "snapshots", "marks")
_AREAS = ("data", "meta")
_RENEW_AFTER = 0.1  # of the lock's duration; each request is billed
_ALARM_AT = 0.25  # of the lock's duration, left


def protected_until(repo: Repo) -> Callable[[StoredSnapshot], float | None]:
    """Until when all that a snapshot needs is locked, in Unix seconds. The date may have passed."""
    locked = repo.config.object_lock and repo.store.may_have_versions
    until = recorded_date(repo.store, repo.sealer) if locked else None
    return lambda snapshot: until


def extend_protection(repo: Repo, dead_packs: Container[PackId]) -> float | None:
    """Renew the locks on all that snapshots need. Returns the date until which they now hold.

    Call it once a prune has its verdict, which says what snapshots stay. `dead_packs` are those
    that it would delete whole: their locks are left to lapse.
    """
    lock, store = repo.config.object_lock, repo.store
    if lock is None or not store.may_have_versions:  # the latter is a bucket copied to a directory
        return None
    removed_keys = delete_removed_keys(repo)
    recorded = recorded_date(store, repo.sealer)
    wanted = Retention(lock.mode, until := int(store.now()) + lock.seconds)
    if recorded is not None and until - recorded < lock.seconds * _RENEW_AFTER:
        return recorded

    def extend(history: History) -> None:
        for version in history.versions:  # all, in case the current one is an attacker's
            if not version.is_marker:
                with contextlib.suppress(ObjectMissingError):  # another prune deleted it
                    extend_lock(store, history.name, version.id, wanted)

    keys = (
        history
        for history in store.histories(KEYS)
        if history.name not in removed_keys and not history.name.endswith(REMOVED)
    )
    config = (history for history in store.histories(CONFIG) if history.name == CONFIG)
    needed = chain(config, keys, _current_records(repo), _newest_packs(repo, dead_packs))
    side_by_side(repo.job, "locks", extend, needed)
    with_room(repo, lambda: record_date(store, repo.sealer, until))
    return until


def protection_problems(
    repo: Repo, snapshots: Iterable[StoredSnapshot], packs_by_area: Mapping[str, Iterable[PackId]]
) -> list[str]:
    """Asks the store for the lock on each of these snapshots and packs, and on what opens them.

    On any versioned bucket, locked or not, it also looks for hidden and overwritten records.
    `packs_by_area` has the ids of the packs that the snapshots use, under "data" and "meta".
    """
    if repo.store.read_only:
        return []
    problems = _lock_problems(repo, snapshots, packs_by_area)
    with contextlib.suppress(DeniedError):  # these credentials may not list versions
        if repo.store.is_versioned() and (found := first_tampering(repo, _RECORDS)):
            problems.append(f"{found}; `--as-of TIME` opens the repository as it was before")
    return problems


def _lock_problems(
    repo: Repo, snapshots: Iterable[StoredSnapshot], packs_by_area: Mapping[str, Iterable[PackId]]
) -> list[str]:
    lock, store = repo.config.object_lock, repo.store
    if lock is None:
        return []
    if not store.may_have_versions:
        repo.job.warn(f"this repository was made with Object Lock, which {store.location} lacks")
        return []
    recorded, now = recorded_date(store, repo.sealer) or 0, look(repo)
    keys = [snapshot.key for snapshot in snapshots]
    if not all(now.counts(key.id, key.number) for key in keys):  # their locks are left to lapse
        repo.job.warn("a prune removed snapshots meanwhile, so not all locks were checked")
        keys, packs_by_area = [], {}
    names = chain(
        [CONFIG],
        (KEYS + key_id for key_id in key_ids(store)),
        _prune_records(now),
        (key.object_name for key in keys),
        *(_newest_names(repo, area, set(packs)) for area, packs in packs_by_area.items()),
    )
    problem = _weak_locks(repo, lock.seconds, recorded, names)
    return [problem] if problem else []


def refuse_if_tampered(repo: Repo, *, renew_locks: bool = False) -> None:
    """A prune takes what is hidden for gone, and would delete the versions that undo that."""
    if repo.store.is_versioned() and (found := first_tampering(repo, _RECORDS + _AREAS)):
        if renew_locks:  # or one delete marker would make them all lapse
            extend_protection(repo, ())
        raise BlockhaulError(
            f"{found}. A prune could destroy what is needed to recover, so this one stopped. Save "
            "the snapshots with `blockhaul copy --as-of TIME --to REPO`, for a time before that; "
            "or remove the delete markers and put the first versions back, then prune again"
        )


def _weak_locks(repo: Repo, duration: int, recorded: int, names: Iterable[str]) -> str | None:
    store = repo.store
    alarm = store.now() + duration * _ALARM_AT
    refusals: list[DeniedError] = []

    def held_until(name: str) -> tuple[float, str] | None:
        try:
            held = store.retention(name)
        except ObjectMissingError:  # pruned meanwhile, or damage, which verify reports
            return None
        except DeniedError as error:  # raised in the pool, it would stop the rest of the job
            refusals.append(error)
            return None
        return held.until if held else 0.0, name

    count, first = 0, (float("inf"), "")
    with Pool(repo.job, repo.job.budget.fetchers, "locks") as pool:
        for found in pool.map(held_until, takewhile(lambda _: not refusals, names)):
            if found and found[0] < max(alarm, recorded):
                count, first = count + 1, min(first, found)
    if refusals:
        return f"the locks cannot be checked without s3:GetObjectRetention: {refusals[0]}"
    if not count:
        return None
    until, name = first
    lapse = "lapsed" if until <= store.now() else "lapses"
    state = (
        f"the lock on {name} {lapse} at {local_time(until)}" if until else f"{name} is not locked"
    )
    state += f" (the worst of {count} objects)" * (count > 1)
    if until < recorded and recorded >= alarm:  # a prune would believe the record
        return (
            f"{state}, although locks were set until {local_time(recorded)}; find out who changed "
            "them, delete the objects under locks/, and run `blockhaul prune`"
        )
    return f"{state}; run `blockhaul prune`, which renews the locks"


def _current_records(repo: Repo) -> Iterator[History]:
    """The snapshots that count, and the prune records that say so."""
    keys = list(snapshot_keys(repo))
    now = look(repo)
    dropped = {key.object_name for key in keys if not now.counts(key.id, key.number)}
    yield from (each for each in repo.store.histories("snapshots/") if each.name not in dropped)
    last = record_name(now.verdict_number, "verdict")
    for history in repo.store.histories("prunes/"):
        if history.name > last:
            return
        yield history


def _prune_records(now: Look) -> list[str]:
    """Those that a reader needs."""
    steps = [(now.verdict_number, "verdict"), (now.number, "plan"), (now.number, "done")]
    return [record_name(*step) for step in steps if step[0]]


def _newest_packs(repo: Repo, dead: Container[PackId]) -> Iterator[History]:
    for area in _AREAS:
        found = (
            (pack, generation.number, history)
            for history in repo.store.histories(f"{area}/")
            for pack, generation in generations_in([ObjectInfo(history.name, 0, 0)])
            if pack not in dead and not all(each.is_marker for each in history.versions)
        )
        for _, generations in groupby(found, lambda each: each[0]):
            yield max(generations)[2]


def _newest_names(repo: Repo, area: str, packs: Container[PackId]) -> Iterator[str]:
    found = generations_in(repo.store.list_sorted(f"{area}/"))
    for pack, generations in groupby(found, lambda each: each[0]):
        if pack in packs:
            yield max(generations)[1].name

"""The steps of a prune in their order, from wherever the last process left off."""

import contextlib
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass

from blockhaul.engine.protection import extend_protection, refuse_if_tampered
from blockhaul.engine.prune.holds import NOT_REWRITTEN, REASONS
from blockhaul.engine.prune.losses import RefusalError, losses, lost_prune, refusal_of
from blockhaul.engine.prune.options import PruneOptions
from blockhaul.engine.prune.plan import Draft, draft_plan
from blockhaul.engine.prune.rehearse import rehearse
from blockhaul.engine.prune.soundness import Soundness
from blockhaul.engine.prune.sweep import Sweep, delete_in_place
from blockhaul.engine.prune.verdict import judge
from blockhaul.engine.prune.wait import RunningBackup, end_leases
from blockhaul.repository.checks import tidy_checks
from blockhaul.repository.keyring import PackId
from blockhaul.repository.leases import BEAT_INTERVAL
from blockhaul.repository.prunes import Look, Plan, look, record_name
from blockhaul.repository.reach import Reach
from blockhaul.repository.repo import Repo
from blockhaul.repository.reserve import keep_reserve, with_room
from blockhaul.runtime.backoff import pauses
from blockhaul.runtime.errors import (
    BlockhaulError,
    DamageError,
    ObjectMissingError,
    StoreError,
    StoreFullError,
)
from blockhaul.runtime.job import Requests
from blockhaul.stores.probe import probe, store_time

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_MOST_PRUNES = 10**9  # to follow a forged number much higher would leave none for later prunes
_MOST_STARTS = 10


@dataclass(frozen=True)
class Deferred:
    """What a later prune will try again."""

    reason: str
    objects: int
    bytes: int


@dataclass(frozen=True)
class PruneResult:
    """In a dry run, what would be done."""

    snapshots_removed: int
    packs_deleted: int
    packs_shrunk: int
    bytes_freed: int
    """Negative if the packs take more room than before."""
    bytes_rewritten: int
    bytes_used: int | None
    """What snapshots refer to. None if this run only waited, and so made no plan."""
    bytes_unused: int | None
    """Dead blobs that are left in packs with live ones."""
    snapshots_in_grace: int
    bytes_in_grace: int
    """What only those forgotten snapshots refer to."""
    backups_fenced: int
    waiting_for: tuple[RunningBackup, ...]
    """If there are any, the next prune finishes this one."""
    deferred: tuple[Deferred, ...]
    damaged_packs: tuple[str, ...]
    """Left as they are, with all their generations, for a repair."""
    seconds: float
    requests: Requests
    warnings: tuple[str, ...]


def prune(repo: Repo, options: PruneOptions) -> PruneResult:
    run = _Prune(repo, options)
    if options.dead_after < 2 * BEAT_INTERVAL and not options.exclusive:
        repo.job.warn(
            f"a backup shows only every {BEAT_INTERVAL / 60:g} minutes that it is alive, so with "
            f"this --dead-after a live one may be fenced; give {2 * BEAT_INTERVAL / 60:g}m or more"
        )
    refuse_if_tampered(repo, renew_locks=not options.dry_run)
    if options.dry_run:
        run.rehearse()
        return run.result()
    try:
        run.run()
    except DamageError:
        _renew_locks(repo)  # locks must not lapse while the damage waits for repair
        raise
    except StoreFullError as error:
        if not options.exclusive:
            with contextlib.suppress(StoreFullError):  # only its record needs room
                _renew_locks(repo)
            raise StoreFullError(
                f"{repo.store.location} is too full for a prune's records, which need about 1 MiB, "
                "and 100 bytes for each snapshot and dead pack. Free that much, or stop all "
                "backups and run `blockhaul prune --exclusive`, which deletes first"
            ) from error
        delete_in_place(repo, run.draft_without_writing().plan)
        run.run()
    return run.result()


def await_verdict(repo: Repo) -> None:
    """Return once the newest plan has its verdict, which this process writes if it can."""
    _Prune(repo, PruneOptions(wait=True)).reach_verdict(look(repo), None)


def supersede_records(repo: Repo) -> None:
    """Where the newest records are unreadable or lost, write later ones that drop nothing."""
    run = _Prune(repo, PruneOptions(wait=True))
    if highest := lost_prune(repo):
        if highest > _MOST_PRUNES:
            raise DamageError(
                f"no repository has had {highest} prunes, so the objects under snapshots/, leases/ "
                "and index/ with that number in their names are forged; delete them from the store"
            )
        # A lost prune may have swept under the next number, and left no object that carries it.
        # Past that, no verdict comes before this plan, and no index file from before is used.
        run.record(highest + 2, "plan", Plan())
    while (current := look(repo)).damage:
        if current.verdict_number < current.number:
            run.reach_verdict(current, None)
        elif current.is_done:
            run.record(current.number + 1, "plan", Plan())
        else:
            run.record(current.number, "done", {})


class _Prune:
    def __init__(self, repo: Repo, options: PruneOptions) -> None:
        self._repo = repo
        self._options = options
        self._draft: Draft | None = None
        self._waiting: list[RunningBackup] = []
        self._damage: DamageError | None = None  # that made this process's verdict drop nothing
        self._damaged_packs: set[str] = set()
        self._left_earlier = 0  # unused bytes that the sweep of an earlier plan did not rewrite

    def run(self) -> None:
        repo = self._repo
        if not (with_room(repo, lambda: probe(repo.store)) or self._options.exclusive):
            _renew_locks(repo)
            raise BlockhaulError(
                f"{repo.store.location} ignores put-if-absent, so a prune is not safe beside other "
                "commands there; stop all of them, and run `blockhaul prune --exclusive`"
            )
        self._refuse_if_lost()
        for _ in range(_MOST_STARTS):
            current = self._look()
            if not current.is_done:
                if not self._finish(current, None):
                    return
            elif draft := self._plan(current):
                self._finish(self._look(), (current.number + 1, draft.reach))
                if self._damage:
                    raise _refusal(self._damage)
                return
        raise BlockhaulError(f"other prunes got in the way {_MOST_STARTS} times; try again later")

    def rehearse(self) -> None:
        repo, now = self._repo, self._time_of_newest_record()
        with contextlib.suppress(StoreError):
            now = store_time(repo.store)
        plan = self.draft_without_writing(now).plan
        soundness = Soundness(repo, 0)
        rehearse(repo, plan, soundness, now)
        self._damaged_packs = soundness.damaged

    def draft_without_writing(self, now: float | None = None) -> Draft:
        self._refuse_if_lost()
        now = now or self._time_of_newest_record()
        with _refusing():
            self._draft = draft_plan(self._repo, self._look(), self._options, now)
        return self._draft

    def _time_of_newest_record(self) -> float:
        """With no probe to ask, the store's clock is known only to have reached this."""
        records = (self._repo.store.list(prefix) for prefix in ("marks/", "leases/"))
        return max((found.time for listing in records for found in listing), default=0.0)

    def _refuse_if_lost(self) -> None:
        if refusal := refusal_of(losses(self._repo)):
            raise refusal

    def _plan(self, current: Look) -> Draft | None:
        """None if another prune was first."""
        try:
            draft = draft_plan(self._repo, current, self._options, self._now())
        except DamageError as error:
            if look(self._repo, current).number != current.number:
                return None  # it has deleted what was being read
            raise _refusal(error) from None
        if not self.record(current.number + 1, "plan", draft.plan):
            return None
        self._draft, self._damage = draft, None
        self._left_earlier = self._repo.job.counts[f"bytes {NOT_REWRITTEN}"]
        return draft

    def _finish(self, current: Look, own: tuple[int, Reach] | None) -> bool:
        """False if backups are still running."""
        repo, plan, number = self._repo, current.open_plan, current.number
        if plan is None or (own and own[0] != number):  # another process has finished it
            return True
        if not self.reach_verdict(current, own[1] if own else None):
            _renew_locks(repo)  # where backups never stop, this may be as far as prunes get
            return False
        current = self._look(current)
        if current.is_done or current.number != number or current.verdict is None:
            return True
        stay = current.verdict.stay
        repo.job.count(snapshots_removed=len(plan.drop - plan.checkpoints - stay))
        sweep = Sweep(repo, number, plan, current.verdict, self._now())
        sweep.run()
        self._damaged_packs |= sweep.soundness.damaged
        extend_protection(repo, sweep.dead_packs)
        tidy_checks(repo, ChainMap(*own[1].packs.values()) if own else (), stay)
        self.record(number, "done", {})
        keep_reserve(repo)
        return True

    def reach_verdict(self, current: Look, reach: Reach | None) -> bool:
        repo, number, pause = self._repo, current.number, pauses(_FIRST_PAUSE, _LONGEST_PAUSE)
        silence, committed = self._options.silence, set[str]()
        while current.verdict_number < number:
            self._waiting, damage = end_leases(repo, current, self._now(), silence, committed)
            if not self._waiting:
                verdict, damage = judge(repo, current, reach, damage or current.damage)
                if self.record(number, "verdict", verdict):
                    self._damage = damage
                return True
            if not self._options.wait:
                return False
            for backup in self._waiting:
                repo.job.warn(f"waiting for {backup}")
            repo.job.sleep(next(pause))
            current = look(repo, current)
        self._waiting = []
        return True

    def record(self, number: int, step: str, record: object) -> bool:
        return with_room(self._repo, lambda: self._repo.claim(record_name(number, step), record))

    def _now(self) -> float:
        return with_room(self._repo, lambda: store_time(self._repo.store))

    def _look(self, earlier: Look | None = None) -> Look:
        current = look(self._repo, earlier)
        if current.damage:
            raise DamageError(f"{current.damage}, so nothing is deleted; run `blockhaul repair`")
        return current

    def result(self) -> PruneResult:
        job, draft = self._repo.job, self._draft
        counts = job.counts
        left = counts[f"bytes {NOT_REWRITTEN}"] - self._left_earlier
        return PruneResult(
            snapshots_removed=counts["snapshots_removed"],
            packs_deleted=counts["packs_deleted"],
            packs_shrunk=counts["packs_shrunk"],
            bytes_freed=counts["freed"],
            bytes_rewritten=counts["rewritten"],
            bytes_used=draft.bytes_used if draft else None,
            bytes_unused=draft.bytes_unused + left if draft else None,
            snapshots_in_grace=draft.snapshots_in_grace if draft else 0,
            bytes_in_grace=draft.bytes_in_grace if draft else 0,
            backups_fenced=counts["fenced"],
            waiting_for=tuple(self._waiting),
            deferred=tuple(
                Deferred(reason, objects, counts[f"bytes {reason}"])
                for reason in REASONS
                if (objects := counts[f"objects {reason}"])
            ),
            damaged_packs=tuple(sorted(self._damaged_packs)),
            seconds=job.seconds,
            requests=job.requests,
            warnings=job.warnings,
        )


def _renew_locks(repo: Repo) -> None:
    """For a prune that stops short of its verdict. What an open plan gives up may yet be needed."""
    if repo.config.object_lock:
        extend_protection(repo, _dead_for_good(repo))


def _dead_for_good(repo: Repo) -> set[PackId]:
    """By the newest verdict. If these were renewed too, they might never be deleted."""
    current = look(repo)
    number, verdict = current.verdict_number, current.verdict
    if not number or verdict is None or verdict.spares_packs:
        return set()
    try:
        plan = repo.read_record(record_name(number, "plan"), Plan)
    except (DamageError, ObjectMissingError):
        return set()
    return {
        pack
        for pack, planned in plan.packs.items()
        if not verdict.revived.get(pack, planned.live).ordinals
    }


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except DamageError as error:
        raise _refusal(error) from None


def _refusal(error: DamageError) -> DamageError:
    if isinstance(error, RefusalError):
        return error
    return DamageError(
        f"{error}, so the prune deletes no data. Heal it with `blockhaul repair`, or forget the "
        "snapshots that `blockhaul verify` names and prune with --grace 0"
    )

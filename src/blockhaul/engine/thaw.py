"""Making archived packs readable. The store remembers what was asked, so a rerun asks no more."""

import contextlib
import math
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import chain
from typing import NamedTuple

from blockhaul.repository.keyring import DATA, PackId
from blockhaul.repository.packs import list_generations
from blockhaul.repository.repo import Repo
from blockhaul.runtime.backoff import pauses
from blockhaul.runtime.buffers import GIB
from blockhaul.runtime.errors import BlockhaulError, DeniedError, ObjectMissingError, UsageError
from blockhaul.runtime.pool import Pool
from blockhaul.runtime.units import counted, size_text
from blockhaul.stores.base import ArchivedError
from blockhaul.stores.classes import TIERS, class_named

_DAY = 86400
_MOST_DAYS = 365
_SPARE_DAYS = 2
_READ_IN_A_DAY = 2048 * GIB  # at 25 MiB/s
_FIRST_PAUSE = 15.0
_LONGEST_PAUSE = 900.0
_POLLS = 30  # within the longest time that a tier takes


@dataclass(frozen=True, kw_only=True)
class Thawing:
    """How to ask for packs whose storage class cannot be read at once."""

    tier: str = "standard"
    """`expedited`, `standard` or `bulk`."""
    days: int | None = None
    """How long they stay readable. By default, long enough to wait for all and to read them."""
    wait: bool = True
    """If not, the job raises NotThawedError once it has asked, unless all are ready."""

    def __post_init__(self) -> None:
        if self.tier not in TIERS:
            raise UsageError(f"'{self.tier}' is no thaw tier; give expedited, standard or bulk")
        if self.days is not None and not 1 <= self.days <= _MOST_DAYS:
            raise UsageError(f"--thaw-days must be 1 to {_MOST_DAYS}, not {self.days}")


@dataclass(frozen=True)
class Thaw:
    """What a job needs from an archive class."""

    storage_class: str
    tier: str
    days: int
    packs_needed: int
    packs_frozen: int
    """Those that were not readable when the job began, whether asked for earlier or not."""
    bytes_frozen: int
    seconds: int
    """The longest that the tier takes, or 0 if nothing is frozen."""
    cost: float | None
    """To thaw them and keep them readable, at list prices. None if there is no price."""
    currency: str

    def __str__(self) -> str:
        wait = f"{self.seconds // 3600} h" if self.seconds >= 3600 else f"{self.seconds // 60} min"
        if self.cost is None:
            price = "an unknown price"
        else:
            amount = "less than 0.01" if self.cost < 0.01 else f"about {self.cost:,.2f}"
            price = f"{amount} {self.currency}"
        return (
            f"{size_text(self.bytes_frozen)} in {counted(self.packs_frozen, 'pack')} of "
            f"{self.storage_class} for {counted(self.days, 'day')}: up to {wait} at the "
            f"{self.tier} tier, for {price}"
        )


class NotThawedError(BlockhaulError):
    """The packs are asked for, and the job was told not to wait for them."""

    def __init__(self, message: str, thaw: Thaw, ready_by: datetime) -> None:
        super().__init__(message)
        self.thaw = thaw
        self.ready_by = ready_by


class _Object(NamedTuple):
    pack: PackId
    name: str
    size: int
    is_thawed: bool


def needs_thawing(repo: Repo) -> bool:
    return class_named(repo.config.storage_class).needs_thawing


def check_tier(repo: Repo, thawing: Thawing) -> None:
    found = class_named(repo.config.storage_class)
    if found.needs_thawing and thawing.tier not in found.tiers:
        raise UsageError(
            f"{found.name} has no {thawing.tier} tier; give --thaw-tier {' or '.join(found.tiers)}"
        )


def thaw(
    repo: Repo, packs: Iterable[PackId], thawing: Thawing, *, dry_run: bool = False
) -> Thaw | None:
    """Return once these data packs can be read. `packs` is used only if their class needs it.

    A pack that is missing is left for its reader to report. A dry run asks for nothing.
    """
    if not needs_thawing(repo):
        return None
    check_tier(repo, thawing)
    job, needed = repo.job, sorted(set(packs))
    with Pool(job, job.budget.fetchers, "thaw") as pool:
        objects = list(chain.from_iterable(pool.map(lambda pack: _locate(repo, pack), needed)))
        plan, least_days = _plan(repo, thawing, len(needed), objects)
        if dry_run:
            return plan

        def keep(thawed: _Object) -> list[_Object]:
            """A copy from an earlier job may be about to expire, and is then extended."""
            with contextlib.suppress(DeniedError):
                return _ask(repo, thawed, least_days, plan.tier)
            return []

        def ask(one: _Object) -> list[_Object]:
            return keep(one) if one.is_thawed else _ask(repo, one, plan.days, plan.tier)

        if plan.packs_frozen:
            job.note(f"thawing {plan}")
        pending = deque(chain.from_iterable(pool.map(ask, objects)))
        ready_by = datetime.now(UTC) + timedelta(seconds=plan.seconds)
        moment = f"{ready_by.astimezone():%Y-%m-%d %H:%M}"
        if pending and thawing.wait:
            job.note(f"waiting until {moment} or so; it is safe to stop, and to run this again")
            _wait(repo, pool, pending, plan)
    if pending:
        raise NotThawedError(
            f"still thawing {len(pending):,} of the {counted(len(needed), 'pack')} needed; run "
            f"this again at {moment} or so. Each is asked for only once, and then stays readable "
            f"for {counted(plan.days, 'day')}",
            plan,
            ready_by,
        )
    return plan


@contextlib.contextmanager
def explaining_frozen(repo: Repo) -> Iterator[None]:
    """For a job that has thawed what it needs."""
    try:
        yield
    except ArchivedError as error:
        if needs_thawing(repo):
            raise ArchivedError(
                "a pack is frozen again: its thawed copy has expired, or the job needs more than "
                "it did at its start; nothing is damaged. Run it again, with more --thaw-days"
            ) from error
        raise ArchivedError(
            "a pack is archived, though the repository was not made with an archive class; "
            "restore the objects under data/ with the store's own tools, and remove the "
            "lifecycle rule that moved them"
        ) from error


def _locate(repo: Repo, pack: PackId) -> list[_Object]:
    """The generations that readers open: the first, and the newest."""
    for _ in range(2):  # a prune may replace a generation just after it is listed
        if not (found := list_generations(repo.store, DATA, pack)):
            break
        with contextlib.suppress(ObjectMissingError):
            return [
                _Object(pack, each.name, each.size, repo.store.is_thawed(each.name))
                for each in found
                if each.number in (0, found[-1].number)
            ]
    repo.job.warn("a pack that is needed is missing, and cannot be thawed; run `blockhaul verify`")
    return []


def _plan(repo: Repo, thawing: Thawing, needed: int, objects: list[_Object]) -> tuple[Thaw, int]:
    """Also the days that it takes to wait for the last pack, and then to read all."""
    from blockhaul.engine.prices import default_prices  # seldom needed

    found, prices = class_named(repo.config.storage_class), default_prices()
    frozen = [each for each in objects if not each.is_thawed]
    size = sum(each.size for each in frozen)
    seconds = found.tiers[thawing.tier].most if frozen else 0
    least_days = math.ceil(seconds / _DAY + sum(each.size for each in objects) / _READ_IN_A_DAY)
    days = thawing.days or min(least_days + _SPARE_DAYS, _MOST_DAYS)
    plan = Thaw(
        storage_class=found.name,
        tier=thawing.tier,
        days=days,
        packs_needed=needed,
        packs_frozen=len({each.pack for each in frozen}),
        bytes_frozen=size,
        seconds=seconds,
        cost=prices.thawing(found.name, thawing.tier, len(frozen), size, days),
        currency=prices.currency,
    )
    return plan, max(1, min(least_days, days))


def _ask(repo: Repo, wanted: _Object, days: int, tier: str, *, poll: bool = False) -> list[_Object]:
    """What there is still to wait for. A poll asks too, or a copy that expired would hang it."""
    store = repo.store
    try:
        is_ready = (poll and store.is_thawed(wanted.name)) or store.thaw(wanted.name, days, tier)
    except ObjectMissingError:  # a repair or a prune has replaced it
        return [each for each in _locate(repo, wanted.pack) if not each.is_thawed]
    return [] if is_ready else [wanted]


def _wait(repo: Repo, pool: Pool, pending: deque[_Object], plan: Thaw) -> None:
    """All must be ready, so a round of polls ends at the first that is not."""

    def poll(one: _Object) -> list[_Object]:
        still = _ask(repo, one, plan.days, plan.tier, poll=True)
        repo.job.advance(0 if still else one.size)
        return still

    repo.job.begin("thawing", sum(each.size for each in pending))
    # Short at first, since an earlier run may have asked hours ago.
    longest = max(_FIRST_PAUSE, min(plan.seconds / _POLLS, _LONGEST_PAUSE))
    pause = pauses(_FIRST_PAUSE, longest, jitter=False)  # each look is billed
    while pending:
        repo.job.sleep(next(pause))
        count, still = 1, list[_Object]()
        while pending and not still:
            batch = [pending.popleft() for _ in range(min(count, len(pending)))]
            still = list(chain.from_iterable(pool.map(poll, batch)))
            count *= 2
        pending.extendleft(still)

"""A simulation: sites that enrol with a hub, jobs that are given to it, and the reckoning."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Concatenate, ParamSpec, TypeVar

from blockhaul.fleet import records
from blockhaul.fleet.client import HubClient, HubUnavailableError
from blockhaul.fleet.policy import Retry
from blockhaul.fleet.routes import JobQuery
from blockhaul.fleet.simulation.ledger import Ledger, Tally
from blockhaul.fleet.simulation.script import Script
from blockhaul.fleet.simulation.site import REPOSITORY, Site, World, invent_site
from blockhaul.fleet.spoke.link import Timing, open_session
from blockhaul.runtime.addresses import allow_connections
from blockhaul.runtime.errors import BlockhaulError, UsageError

MOST_SPOKES = 25_000  # each takes a port
_STAGED_MISHAPS = logging.NullHandler()  # or Python would print each site's warnings
MOST_JOBS = 1_000_000

_JOINING_AT_ONCE = 32
_JOBS_AT_ONCE = 100
_SPARE_FILES = 100
_LOOK_EVERY = 0.2

_Reply = TypeVar("_Reply")
_Rest = ParamSpec("_Rest")


@dataclass(frozen=True)
class Plan:
    spokes: int
    script: Script = field(default_factory=Script)
    sources: int = 4
    slots: int = 2
    attempts: int = 10
    backoff: float = 1.0
    patience: float = 120
    """For how many seconds nothing may happen before the rest is given up."""
    prefix: str = field(default_factory=lambda: f"sim-{secrets.token_hex(2)}-")
    """Of the spokes' names."""
    timing: Timing = field(default_factory=lambda: Timing(stall_after=10))

    def __post_init__(self) -> None:
        mosts = {"spokes": MOST_SPOKES, "sources": 1000, "slots": 64, "attempts": 100}
        if self.patience < 1:
            raise UsageError("--patience must be 1s or more")
        for name, most in mosts.items():
            if not 1 <= getattr(self, name) <= most:
                raise UsageError(f"--{name} must be from 1 to {most:,}")


class Simulation:
    """From `simulation`. `hubs` are replicas of one hub."""

    def __init__(self, plan: Plan, hubs: Sequence[HubClient], world: World) -> None:
        self.ledger = world.ledger
        self.sites = [
            Site(world, invent_site(plan.script, plan.prefix, number, plan.sources, plan.slots))
            for number in range(1, plan.spokes + 1)
        ]
        self.accepted: dict[str, float] = {}
        """When each job was first sent, by `time.monotonic`."""
        self._plan = plan
        self._hub_patience = max(plan.patience, Plan.patience)
        self._hubs = itertools.cycle(hubs)
        self._hub = next(self._hubs)
        self._job_prefix = world.job_prefix
        self._numbers = itertools.count()

    async def ask(
        self,
        question: Callable[Concatenate[HubClient, _Rest], _Reply],
        *args: _Rest.args,
        **kwargs: _Rest.kwargs,
    ) -> _Reply:
        """Of whichever replica answers. It may be asked twice."""
        deadline = time.monotonic() + self._hub_patience
        while True:
            try:
                return await asyncio.to_thread(question, self._hub, *args, **kwargs)
            except HubUnavailableError:
                if time.monotonic() > deadline:
                    raise
                self._hub = next(self._hubs)
                await asyncio.sleep(_LOOK_EVERY)

    async def join(self, tasks: asyncio.TaskGroup) -> list[asyncio.Task[None]]:
        """Enrol and start every site, a few at a time. Returns their tasks."""
        tokens: list[str] = []
        while missing := min(len(self.sites) - len(tokens), records.MOST_AT_ONCE):
            request = records.NewEnrolments(count=missing, valid_for="1h")
            made = await self.ask(HubClient.call, "create-enrolments", request=request)
            tokens += [each.secret for each in made.items]
        waiting, running = zip(self.sites, tokens, strict=True), []

        async def admit() -> None:
            for site, token in waiting:
                try:
                    async with asyncio.timeout(self._hub_patience):
                        await site.enrol(token)
                        running.append(tasks.create_task(site.run()))
                        await site.connected()
                except TimeoutError:
                    problem = f"the hub stopped answering with {len(running):,} spokes; see its log"
                    raise BlockhaulError(problem) from None

        await asyncio.gather(*(tasks.create_task(admit()) for _ in range(_JOINING_AT_ONCE)))
        return running

    async def submit(self, count: int) -> list[str]:
        """Backups, for each site in turn."""
        ids = []
        for start in range(0, count, _JOBS_AT_ONCE):
            jobs = [self._new_job() for _ in range(min(_JOBS_AT_ONCE, count - start))]
            sent = time.monotonic()
            await self.ask(HubClient.start_jobs, jobs)
            ids += (batch := [str(job.id) for job in jobs])
            self.accepted |= dict.fromkeys(batch, sent)
        return ids

    async def settle(self, on_progress: Callable[[int], None] = lambda over: None) -> Tally:
        """Wait until the accepted jobs have ended, or nothing more happens to them."""
        plan, waiting = self._plan, set(self.accepted)
        patience = plan.patience + 20 * plan.script.job_seconds
        seen, last_news = (0, 0), time.monotonic()
        while waiting and time.monotonic() < last_news + patience:
            await asyncio.sleep(_LOOK_EVERY + len(waiting) / 20_000)
            waiting = {job for job in waiting if not self.ledger.is_over(job, plan.attempts)}
            starts = sum(len(self.ledger.stories[job].starts) for job in waiting)
            if (len(waiting), starts) != seen:
                seen, last_news = (len(waiting), starts), time.monotonic()
                on_progress(len(self.accepted) - len(waiting))
        while True:  # a job's state may follow its last report
            listed = await self.ask(self._listed)
            is_busy = any(job.state in ("queued", "running") for job in listed)
            if not is_busy or time.monotonic() > last_news + patience:
                return self.ledger.tally(self.accepted, plan.attempts, listed)
            await asyncio.sleep(_LOOK_EVERY + len(listed) / 2000)

    async def leave(self) -> None:
        for site in (site for site in self.sites if site.id):
            await self.ask(HubClient.call, "revoke-spoke", site.id)

    def _listed(self, hub: HubClient) -> list[records.Job]:
        listed = hub.items("list-jobs", JobQuery(limit=records.MOST_AT_ONCE))
        ours = (job for job in listed if job.id in self.accepted)
        return list(itertools.islice(ours, len(self.accepted)))

    def _new_job(self) -> records.NewJob:
        turn, place = divmod(number := next(self._numbers), len(self.sites))
        site, plan = self.sites[place], self._plan
        return records.NewJob(
            "backup",
            id=f"{self._job_prefix}{number}",
            spoke=site.id,
            source=site.inventory.sources[turn % plan.sources].source,
            repository=REPOSITORY,
            retry=Retry(attempts=plan.attempts, backoff=f"{plan.backoff * 1000:.0f}ms"),
        )


@contextlib.asynccontextmanager
async def simulation(
    plan: Plan, hubs: Sequence[HubClient], ca_file: str | None = None, *, revoking: bool = False
) -> AsyncIterator[Simulation]:
    """Within it, every site is connected, and takes whatever jobs the hub has for it.

    With `revoking` they leave for good at the end, or the hub would miss them for ever.
    """
    _allow_files(plan.spokes)
    logging.getLogger("blockhaul.fleet.spoke").addHandler(_STAGED_MISHAPS)
    async with open_session(ca_file) as session:
        urls, job_prefix = [hub.url for hub in hubs], f"sim-{secrets.token_hex(6)}-"
        world = World(session, urls, plan.script, plan.timing, Ledger(), job_prefix)
        simulated = Simulation(plan, hubs, world)
        try:
            async with asyncio.TaskGroup() as tasks:
                running = await simulated.join(tasks)
                yield simulated
                for task in running:
                    task.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        finally:
            if revoking:
                await simulated.leave()


def _allow_files(spokes: int) -> None:
    if (most := allow_connections()) < spokes * 5 // 4 + _SPARE_FILES:
        raise UsageError(
            f"each spoke holds a connection, and this process may have {most:,} files open; "
            "raise `ulimit -Hn`, or run several simulations against one --hub"
        )

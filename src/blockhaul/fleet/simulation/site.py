"""One simulated machine: a real spoke, with a link that drops and a process that can crash."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp

from blockhaul import __version__
from blockhaul.fleet import protocol
from blockhaul.fleet.protocol import Inventory, Report
from blockhaul.fleet.simulation.engine import Machine, SimulatedEngine
from blockhaul.fleet.simulation.ledger import Ledger
from blockhaul.fleet.simulation.script import Script
from blockhaul.fleet.spoke.core import Spoke
from blockhaul.fleet.spoke.journal import Journal
from blockhaul.fleet.spoke.link import HubLink, Timing, new_credential

REPOSITORY = "main"

_CITIES = {
    "fra": "eu",
    "ams": "eu",
    "lon": "eu",
    "iad": "us",
    "sjc": "us",
    "sin": "ap",
    "syd": "ap",
}
_VOLUMES = ("db", "web", "mail", "files", "build", "metrics", "ldap", "wiki")
_TIERS = ("gold", "silver", "bronze")


@dataclass(frozen=True)
class World:
    """What all the sites of a simulation share."""

    session: aiohttp.ClientSession
    hubs: Sequence[str]
    script: Script
    timing: Timing
    ledger: Ledger
    job_prefix: str


def invent_site(script: Script, prefix: str, number: int, sources: int, slots: int) -> Inventory:
    dice = script.dice("site", number)
    city = dice.choice(list(_CITIES))
    name = f"{prefix}{city}-{number:04}"

    def source(index: int) -> protocol.Source:
        rounds, kind = divmod(index, len(_VOLUMES))
        locator = f"rbd:vms/{_VOLUMES[kind]}-{rounds + 1}"
        labels = {"kind": "rbd", "pool": "vms", "tier": dice.choice(_TIERS)}
        size = 10 << 30 << dice.randrange(7)
        return protocol.Source(locator, f"{name}:{locator}", "rbd", size, labels)

    return Inventory(
        session="",
        version=__version__,
        host=name,
        labels={"region": _CITIES[city], "simulated": "true"},
        slots=slots,
        sources=tuple(map(source, range(sources))),
        repositories=tuple(
            protocol.Repository(each, f"s3://simulated-{each}/{name}")
            for each in (REPOSITORY, "offsite")
        ),
        targets=("rbd:restored/*",),
    )


class _Disk(Journal):
    misses_nothing = True  # it outlives each crash


class _FaultyLink(HubLink):
    def __init__(self, world: World) -> None:
        super().__init__(world.session, world.hubs, new_credential(), world.timing)
        self._ledger = world.ledger
        self.back_at = 0.0

    async def exchange(
        self, url: str, bearer: str, body: bytes, seconds: float
    ) -> tuple[int, bytes]:
        self._refuse_if_offline()
        reply = await super().exchange(url, bearer, body, seconds)
        self._refuse_if_offline()  # the hub has acted, and its reply is lost
        return reply

    async def report(self, report: Report) -> None:
        self._ledger.stories[report.job].has_succeeded |= report.state == "succeeded"
        await super().report(report)
        self._ledger.stories[report.job].received = report

    def _refuse_if_offline(self) -> None:
        if time.monotonic() < self.back_at:
            raise ConnectionResetError("the link is down")


class Site(Machine):
    def __init__(self, world: World, inventory: Inventory) -> None:
        self.inventory = inventory
        self.id = ""
        self._world = world
        self._link = _FaultyLink(world)
        self._engine = SimulatedEngine(self, world.script, world.ledger, world.job_prefix)
        self._journal = _Disk()
        self._spoke = self._new_spoke()
        self._process: asyncio.Timeout | None = None

    async def enrol(self, token: str) -> None:
        self.id = (await self._link.enrol(token, self.inventory.host)).spoke

    async def connected(self) -> None:
        await self._spoke.connected()

    async def run(self) -> None:
        while True:
            try:
                async with asyncio.timeout(None) as self._process:
                    await self._spoke.run()
            except TimeoutError:
                self._spoke = self._new_spoke()

    def disconnect(self, seconds: float) -> None:
        self._link.back_at = max(self._link.back_at, time.monotonic() + seconds)

    def crash(self) -> None:
        if self._process and not self._process.expired():
            self._process.reschedule(0)

    def _new_spoke(self) -> Spoke:
        return Spoke(self._link, self._engine, self._journal, self._world.timing)

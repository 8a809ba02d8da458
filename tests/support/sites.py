"""Simulated spokes whose jobs end as their names say, for tests of what admins see and do."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import Future

from blockhaul.fleet import protocol
from blockhaul.fleet.protocol import Inventory, Progress, Repository, Source
from blockhaul.fleet.records import NewEnrolments, NewJob
from blockhaul.fleet.simulation.engine import Machine, SimulatedEngine
from blockhaul.fleet.simulation.ledger import Ledger
from blockhaul.fleet.simulation.script import Script
from blockhaul.fleet.spoke.core import Spoke
from blockhaul.fleet.spoke.engine import JobError
from blockhaul.fleet.spoke.journal import Journal
from blockhaul.fleet.spoke.link import HubLink, Timing, new_credential, open_session
from blockhaul.runtime.errors import CancelledError

GIB = 1 << 30
MARKUP = "<img src=x onerror=alert(1)><b>&amp;\"'/?#%"
SMOOTH = Script(job_seconds=0.002, failures=0, hangs=0, crashes=0, disconnections=0)
PATIENCE = 60


def site(name, *images, repository="main", location="s3://backups/all", **more):
    sources = [Source(f"rbd:vms/{each}", f"{name}:{each}", "rbd", 40 * GIB) for each in images]
    usual = {"host": name, "version": "1.0", "slots": 4, "targets": ("rbd:vms/*",)}
    repositories = (Repository(repository, location), Repository("offsite", "s3://offsite/all"))
    return Inventory("", sources=tuple(sources), repositories=repositories, **usual | more)


class _SteadyMachine(Machine):
    def __init__(self, inventory):
        self.inventory = inventory

    def disconnect(self, seconds):
        raise AssertionError("the script has no disconnections")

    def crash(self):
        raise AssertionError("the script has no crashes")


class _SteeredEngine(SimulatedEngine):
    """A backup of `slow` stays at 40%, one of `broken` fails, and a verify finds damage."""

    async def run(self, order, running):
        source = getattr(order.task, "source", "")
        if "slow" in source:
            running.alive(Progress("disk", 4 * GIB, 10 * GIB))
            await running.stop.wait()
            raise CancelledError("the job was stopped")
        if "broken" in source:
            raise JobError(f"cannot open {source}")
        if isinstance(order.task, protocol.Verify):
            raise JobError("a pack does not match its hash", damaged=True)
        return await super().run(order, running)


@contextlib.contextmanager
def connected_sites(client, inventories, ca_file=None):
    made = client.call("create-enrolments", request=NewEnrolments(count=len(inventories))).items
    ready = Future()

    async def join(session, tasks, inventory, token):
        link = HubLink(session, [client.url], new_credential(), Timing())
        await link.enrol(token, inventory.host)
        engine = _SteeredEngine(_SteadyMachine(inventory), SMOOTH, Ledger(), "")
        spoke = Spoke(link, engine, Journal(), Timing())
        tasks.append(asyncio.create_task(spoke.run()))
        await spoke.connected()

    async def live():
        tasks, stop = [], asyncio.Event()
        try:
            async with open_session(ca_file) as session:
                for inventory, enrolment in zip(inventories, made, strict=True):
                    await join(session, tasks, inventory, enrolment.secret)
                ready.set_result((asyncio.get_running_loop(), stop))
                await stop.wait()
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        except Exception as error:
            ready.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=(live(),), daemon=True)
    thread.start()
    loop, stop = ready.result(2 * PATIENCE)
    try:
        yield
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join(PATIENCE)


def volume_named(client, name):
    return next(volume for volume in client.items("list-volumes") if volume.name == name)


def start_backup(client, name, **more):
    volume = volume_named(client, name)
    return client.start_job(NewJob("backup", volume=volume.id, repository="main", **more))


def reaches(client, job, *states):
    deadline = time.monotonic() + PATIENCE
    while (found := client.job(job)).state not in states:
        assert time.monotonic() < deadline, found
        time.sleep(0.02)
    return found

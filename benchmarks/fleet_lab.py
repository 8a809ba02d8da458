"""Two replicas of a hub on PostgreSQL, what they use, and the faults that they must outlive."""

import asyncio
import contextlib
import re
import signal
import time
from dataclasses import dataclass

import psutil

from blockhaul.fleet.client import HubClient
from blockhaul.fleet.simulation.fleet import Simulation
from tests.support.hub import Hub, running_hub
from tests.support.postgres import Postgres, running_postgres

_SHARE_BEFORE_A_FAULT = 0.3


@dataclass
class Lab:
    database: Postgres
    replicas: list[Hub]

    def clients(self, timeout: float = 20) -> list[HubClient]:
        return [HubClient(each.url, each.token, timeout=timeout) for each in self.replicas]

    def cpu_seconds(self) -> list[float]:
        """Of each replica, then of the database, then of this process."""
        servers = [each.process.pid for each in (*self.replicas, self.database)]
        return [*map(_cpu_seconds, servers), time.process_time()]

    def memory(self) -> list[int]:
        return [psutil.Process(each.process.pid).memory_info().rss for each in self.replicas]

    def turned_away(self) -> int:
        counted = "".join(each.request("GET", "/metrics")[1] for each in self.replicas)
        counts = re.findall(r'requests_total\{.*status="429"\} (.*)', counted)
        return int(sum(map(float, counts)))

    def kill_a_replica(self, seconds: float) -> None:
        self.replicas[0].kill()
        time.sleep(seconds)
        self.replicas[0].start()

    def pause_a_replica(self, seconds: float) -> None:
        self.replicas[1].process.send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        self.replicas[1].process.send_signal(signal.SIGCONT)

    def restart_the_database(self, seconds: float) -> None:
        self.database.stop()
        time.sleep(seconds / 4)
        self.database.start()


@contextlib.contextmanager
def running_lab(folder, *options, durable=True):
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(running_postgres(folder, durable=durable))
        first = stack.enter_context(running_hub(folder, *options, database=database.url))
        second = running_hub(folder, *options, database=database.url, token=first.token)
        yield Lab(database, [first, stack.enter_context(second)])


async def work_through_faults(lab: Lab, fleet: Simulation, jobs: int, seconds: float) -> dict:
    """Each fault lasts `seconds`, and strikes while a third of the jobs is being worked off.

    Returns, for each, how many jobs were at the spokes then, with their end not yet reported.
    """
    faults = (lab.kill_a_replica, lab.pause_a_replica, lab.restart_the_database)
    stories, struck = fleet.ledger.stories, {}
    for number, fault in enumerate(faults):
        wave, before = len(range(number, jobs, len(faults))), len(fleet.accepted)
        submitting = asyncio.create_task(fleet.submit(wave))
        async with asyncio.timeout(600):
            while True:
                started = [
                    stories[job] for job in [*fleet.accepted][before:] if stories[job].starts
                ]
                if len(started) >= _SHARE_BEFORE_A_FAULT * wave:
                    break
                if submitting.done():
                    submitting.result()
                await asyncio.sleep(0.02 + wave / 10_000)
        struck[fault.__name__.replace("_", " ")] = sum(not each.received for each in started)
        await asyncio.to_thread(fault, seconds)
        await submitting
    return struck


def _cpu_seconds(pid: int) -> float:
    """With its children, alive or not."""
    total = 0.0
    for process in [psutil.Process(pid), *psutil.Process(pid).children()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total

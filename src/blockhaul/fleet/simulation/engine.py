"""An engine that only takes time, fails as its script says, and commits to the ledger."""

import asyncio
import contextlib
import os
import random
import time
from abc import ABC, abstractmethod
from datetime import UTC, datetime

from msgspec.structs import replace

from blockhaul.fleet import protocol
from blockhaul.fleet.protocol import Inventory, Order, Progress, Result
from blockhaul.fleet.simulation.ledger import Ledger
from blockhaul.fleet.simulation.script import Script
from blockhaul.fleet.spoke.engine import Engine, JobError, Running
from blockhaul.runtime.errors import CancelledError

_SIGN_EVERY = 1.0
_STAGES = {"read": 5, "hash": 1, "dedupe": 0.3, "compress": 2, "seal": 0.5, "upload": 4}
_FAILURES = (
    "the store answered 503 SlowDown for 15 minutes (simulated)",
    "the Ceph cluster does not answer (simulated)",
    "the pre-command failed with status 1 (simulated)",
)


class Machine(ABC):
    """What a simulated engine can do to the machine that it runs on."""

    inventory: Inventory

    @abstractmethod
    def disconnect(self, seconds: float) -> None: ...

    @abstractmethod
    def crash(self) -> None: ...


class SimulatedEngine(Engine):
    """`prefix` is the part of a job's id that differs between two runs of one script."""

    def __init__(self, machine: Machine, script: Script, ledger: Ledger, prefix: str) -> None:
        self._machine = machine
        self._script = script
        self._ledger = ledger
        self._prefix = prefix

    async def discover(self, session: str) -> Inventory:
        return replace(self._machine.inventory, session=session)

    async def committed(self, order: Order, running: Running) -> Result | None:
        return next(iter(self._ledger.stories[order.job].commits), None)

    async def run(self, order: Order, running: Running) -> Result:
        story, key = self._ledger.stories[order.job], order.job.removeprefix(self._prefix)
        story.arrived = story.arrived or time.monotonic()
        story.starts[order.attempt] += 1
        fate = self._script.fate(key, order.attempt, story.starts[order.attempt])
        result = self._result(order.task, fate.seconds, dice := self._script.dice(key))
        if fate.offline:
            self._ledger.mishaps["disconnection"] += 1
            self._machine.disconnect(fate.offline)
        await _take_time(fate.seconds, result.bytes_read or result.size or 0, running)
        if isinstance(order.task, protocol.Backup):
            result = replace(result, snapshot=os.urandom(16).hex())
        if fate.commits:
            self._ledger.stories[order.job].commits.append(result)
        if fate.mishap is None:
            return result
        self._ledger.mishaps[fate.mishap] += 1
        if fate.mishap == "failure":
            raise JobError(dice.choice(_FAILURES), retryable=True)
        if fate.mishap == "crash":
            self._machine.crash()
        await running.stop.wait()
        raise CancelledError("the job was stopped")

    def _result(self, task: protocol.Task, seconds: float, dice: random.Random) -> Result:
        sizes = {each.source: each.size for each in self._machine.inventory.sources}
        size = sizes.get(getattr(task, "source", "")) or 20 << 30
        changed, now = int(size * dice.uniform(0.002, 0.04)), datetime.now(UTC)
        result = Result(seconds=seconds)
        match task:
            case protocol.Backup():
                new = int(changed * dice.uniform(0.6, 0.95))
                weights = {name: each * dice.uniform(0.5, 1.5) for name, each in _STAGES.items()}
                return Result(
                    name=task.name,
                    time=now,
                    size=size,
                    bytes_read=changed,
                    bytes_new=new,
                    bytes_uploaded=int(new * dice.uniform(0.4, 0.8)),
                    seconds=seconds,
                    stages={n: seconds * w / sum(weights.values()) for n, w in weights.items()},
                    tracking={"disk": "used"},
                )
            case protocol.Restore():
                return replace(result, snapshot=task.snapshot, size=size, bytes_written=size // 2)
            case protocol.Drill():
                member = protocol.ProvedMember("disk", size, dice.randbytes(32).hex())
                proof = protocol.Proof(task.snapshot, (member,), size // 2, now)
                return replace(result, snapshot=task.snapshot, size=size, proof=proof)
            case protocol.Prune():
                return replace(result, snapshots=1, bytes_freed=changed)
            case protocol.Copy() | protocol.Verify():
                return replace(result, snapshots=1, bytes_downloaded=changed)


async def _take_time(seconds: float, total: int, running: Running) -> None:
    spent = 0.0
    while spent < seconds:
        running.alive(Progress("disk", int(total * spent / seconds), total))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(seconds - spent, _SIGN_EVERY)):
                await running.stop.wait()
            raise CancelledError("the job was stopped")
        spent += _SIGN_EVERY
    running.alive()

"""What a spoke needs of whatever does its work: the real engine, a simulated one, or a cluster."""

import asyncio
import time
from abc import ABC, abstractmethod

from blockhaul.fleet.protocol import Inventory, Order, Progress, Report, Result
from blockhaul.runtime.errors import BlockhaulError


class JobError(BlockhaulError):
    """A failure that says itself how the hub is to take it. Others are judged by their class."""

    def __init__(
        self,
        message: str,
        *,
        retryable: bool = False,
        damaged: bool = False,
        result: Result | None = None,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.damaged = damaged
        self.result = result


class Running:
    """An attempt at work, as its engine and the spoke both see it."""

    def __init__(self, *, is_repeat: bool = False) -> None:
        self.is_repeat = is_repeat
        """Whether the job may have been started before, and have left something."""
        self.stop = asyncio.Event()
        """Once it is set, end soon: raise any error, or return the result if it is too late."""
        self.progress: Progress | None = None
        self.last_sign = time.monotonic()

    def alive(self, progress: Progress | None = None) -> None:
        """From any thread. An attempt that gives no such sign for long is stopped."""
        self.progress = progress or self.progress
        self.last_sign = time.monotonic()


class Engine(ABC):
    """Its methods must not block the event loop. Their tasks are cancelled if the spoke ends."""

    @abstractmethod
    async def discover(self, session: str) -> Inventory:
        """What there is now, and what the hub may ask for. `session` goes into it as it is."""

    @abstractmethod
    async def run(self, order: Order, running: Running) -> Result:
        """Return only once the work is durable. Two attempts of one job never run at once."""

    @abstractmethod
    async def committed(self, order: Order, running: Running) -> Result | None:
        """The result of this job, if an earlier attempt got as far as its commit.

        It is asked before each repeat. None means that running the job again does no harm, so in
        any doubt raise.
        """

    async def reported(self, order: Order, report: Report) -> None:  # noqa: B027
        """The hub has the end of this attempt, so what was kept for a repeat may go."""


def job_tags(order: Order) -> tuple[str, str]:
    """On a snapshot, they say which job made it."""
    return f"job:{order.job}", f"order:{order.key}"

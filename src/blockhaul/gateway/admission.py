"""Who goes next. A request waits for its tenant's rate and then for a buffer, or gets SlowDown.

Buffers come out of one region, so their memory is bounded whatever clients do. A request that
waits is not read, so TCP holds its client back.
"""

import asyncio
import contextlib
import math
import re
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from typing import NamedTuple

from blockhaul.gateway.ledger import Ledger
from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.tenants import Tenant
from blockhaul.runtime.buffers import KIB, allocate, give_back_pages, part_of
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.units import size_text

SMALL = 64 * KIB
"""Leases and snapshots are this small. They must not starve behind packs."""

_GRAIN = 64 * KIB
_LEAST_COST = KIB  # of any request, so that a rate also bounds their number
_BURST_SECONDS = 1.0
_ALL, _SMALL_ONLY, _RATE = range(3)
_LARGEST_SHARE = 0.75


class Loan(NamedTuple):
    buffer: memoryview
    give_back: Callable[[], None]  # once, on the event loop


class _Waiter(NamedTuple):
    tenant: str
    size: int
    loan: asyncio.Future[Loan]


class Admission:
    def __init__(self, ledger: Ledger, memory: int, most_waiting: int, patience: float) -> None:
        self._ledger = ledger
        self._most_waiting = most_waiting
        self._patience = patience
        self.capacity = memory // _GRAIN * _GRAIN
        try:
            self._region = allocate(self.capacity)
        except (OSError, OverflowError):
            raise UsageError(f"cannot have {size_text(memory)} here; lower --memory") from None
        self._taken = bytearray(memory // _GRAIN)
        self._held: Counter[str] = Counter()
        self._waiting: Counter[str] = Counter()
        self._queue: list[_Waiter] = []

    @property
    def bytes_lent(self) -> int:
        return self._held.total() * _GRAIN

    @property
    def waiting(self) -> int:
        return self._waiting.total()

    async def pace(self, tenant: Tenant, size: int) -> None:
        """Wait until the tenant's earlier requests are paid for, and charge it for this one."""
        if math.isinf(tenant.rate):
            return
        cost, now = max(size, _LEAST_COST) / tenant.rate, time.monotonic()
        with self._ledger.row(f"rate {tenant.name}") as paid_until:
            if paid_until[_RATE] != tenant.rate:  # debts from an old rate would outlast it
                paid_until[:3] = 0.0, 0.0, tenant.rate
            accounts = (_ALL, _SMALL_ONLY) if size <= SMALL else (_ALL,)
            wait = paid_until[accounts[-1]] - now
            if wait > self._patience or (wait > 0 and not self._may_wait(tenant)):
                rate = size_text(tenant.rate)
                raise S3Error("SlowDown", f"the tenant {tenant.name} has a rate of {rate}/s")
            for account in accounts:
                paid_until[account] = max(paid_until[account], now - _BURST_SECONDS) + cost
        if wait > 0:
            with self._counted(tenant):
                await asyncio.sleep(wait)

    async def borrow(self, tenant: Tenant, size: int) -> Loan:
        """The buffer may hold another tenant's bytes, so none of it is sent before it is filled."""
        if size > self.capacity:
            most = size_text(self.capacity)
            message = f"the gateway must hold this object whole, and its --memory is {most}"
            raise S3Error("EntityTooLarge", message)
        waiter = _Waiter(tenant.name, size, asyncio.get_running_loop().create_future())
        self._queue.append(waiter)
        self._hand_out()
        try:
            if not waiter.loan.done() and self._may_wait(tenant):
                with self._counted(tenant):
                    await asyncio.wait([waiter.loan], timeout=self._patience)
        finally:
            if not waiter.loan.done():
                self._queue.remove(waiter)
                self._hand_out()
        if not waiter.loan.done():
            raise S3Error("SlowDown", "the gateway's buffers are all in use")
        return waiter.loan.result()

    @contextlib.asynccontextmanager
    async def any_buffer(self, tenant: Tenant, size: int) -> AsyncIterator[memoryview]:
        """A small one needs no turn: there is at most one for each connection."""
        if size <= SMALL:
            yield memoryview(bytearray(size))
            return
        buffer, give_back = await self.borrow(tenant, size)
        try:
            yield buffer
        finally:
            give_back()

    def shrink(self) -> None:
        """Or the process would stay as large as it was in its busiest moment."""
        for free in re.finditer(b"\0+", bytes(self._taken)):
            give_back_pages(self._region, free.start() * _GRAIN, len(free[0]) * _GRAIN)

    def _may_wait(self, tenant: Tenant) -> bool:
        most = self._most_waiting
        return self.waiting < most and self._waiting[tenant.name] < most / 2

    @contextlib.contextmanager
    def _counted(self, tenant: Tenant) -> Iterator[None]:
        self._waiting[tenant.name] += 1
        try:
            yield
        finally:
            self._waiting -= Counter([tenant.name])

    def _hand_out(self) -> None:
        """To the tenant that holds least, and never so much that nothing is left for others."""
        share = _LARGEST_SHARE * len(self._taken)
        while eligible := [
            waiter
            for waiter in self._queue
            if not (held := self._held[waiter.tenant]) or held + _grains(waiter.size) <= share
        ]:
            waiter = min(eligible, key=lambda each: self._held[each.tenant])
            if (first := self._taken.find(bytes(_grains(waiter.size)))) < 0:
                return
            self._queue.remove(waiter)
            waiter.loan.set_result(self._lend(waiter.tenant, first, waiter.size))

    def _lend(self, tenant: str, first: int, size: int) -> Loan:
        count = _grains(size)
        self._taken[first : first + count] = b"\1" * count
        self._held[tenant] += count

        def give_back() -> None:
            self._taken[first : first + count] = bytes(count)
            self._held -= Counter({tenant: count})
            self._hand_out()

        return Loan(part_of(self._region, first * _GRAIN, size), give_back)


def _grains(size: int) -> int:
    return max(1, -(-size // _GRAIN))

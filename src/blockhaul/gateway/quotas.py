"""Quotas, with no state but the store: a prefix is counted by listing it, now and then.

In between, the gateway adds what it stores and takes off what it deletes. What other replicas do
shows at the next count.
"""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator

from blockhaul.gateway.backend import Backend
from blockhaul.gateway.ledger import Ledger
from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.tenants import Tenant, Tenants
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.runtime.errors import BlockhaulError
from blockhaul.runtime.units import size_text
from blockhaul.runtime.watched import Watched

_USED, _COUNTED_AT, _COUNT_TOOK, _COUNTER = range(4)
_LEAST_WEIGHT = 4 * KIB  # an empty object still takes an inode
_COUNT_LASTS = 60.0
_COUNT_LASTS_WHEN_FULL = 2.0
_REST_AFTER_A_COUNT = 20  # times as long as it took
# To free space, a forget and a prune must write first.
_UPKEEP = re.compile(
    r"(?:^|/)(?:(?:marks|prunes|leases|snapshots|index|checks)/[^/]+/[^/]+|probes/[^/]+"
    r"|[0-9a-f]{64}\.[1-9][0-9]*)$"
)
_ROOM_FOR_UPKEEP = 64 * MIB


def weight(size: int) -> int:
    return max(size, _LEAST_WEIGHT)


class Quotas:
    def __init__(
        self,
        ledger: Ledger,
        backend: Backend,
        tenants: Watched[Tenants],
        patience: float,
        warn: Callable[[str], None],
    ) -> None:
        self._ledger = ledger
        self._backend = backend
        self._tenants = tenants
        self._patience = patience
        self._warn = warn
        self._counts: set[asyncio.Task[None]] = set()

    async def admit(self, tenant: Tenant, key: str, size: int) -> None:
        """Refuse, before its body is read, a put that will not fit."""
        if tenant.quota is None:
            return
        began = time.monotonic()
        while True:
            with self._row(tenant.prefix) as row:
                is_known = row[_COUNTED_AT] > 0
                fits = is_known and row[_USED] + weight(size) <= _limit(tenant, key)
                lasts = _COUNT_LASTS if fits else _COUNT_LASTS_WHEN_FULL
                lasts = max(lasts, _REST_AFTER_A_COUNT * row[_COUNT_TOOK])
                is_fresh = is_known and began - row[_COUNTED_AT] < lasts
                if not is_fresh and not os.path.exists(f"/proc/{row[_COUNTER]:.0f}"):
                    row[_COUNTER] = os.getpid()
                    count = asyncio.create_task(self._count(tenant.prefix, row[_USED]))
                    self._counts.add(count)
                    count.add_done_callback(self._counts.discard)
            if fits:
                return
            if is_fresh:
                raise _exceeded(tenant)
            if time.monotonic() > began + self._patience:
                raise S3Error("SlowDown", "the gateway is counting what this tenant has stored")
            await asyncio.sleep(0.05)

    @contextlib.contextmanager
    def charging(self, tenant: Tenant, key: str, growth: int) -> Iterator[None]:
        """Around a commit. Of puts that race for the last room, only those that fit go on."""
        if tenant.quota is not None:
            with self._row(tenant.prefix) as row:
                if growth > 0 and row[_USED] + growth > _limit(tenant, key):
                    raise _exceeded(tenant)
                row[_USED] += growth
        charged = [] if tenant.quota is None else [tenant.prefix]
        others = [prefix for prefix in self.covering(key) if prefix not in charged]
        self.add(others, growth)
        try:
            yield
        except BaseException:
            self.add(charged + others, -growth)
            raise

    def covering(self, key: str) -> list[str]:
        """The prefixes with a quota that the key counts toward."""
        ends = [0, *(slash.end() for slash in re.finditer("/", key))]
        return [key[:end] for end in ends if key[:end] in self._tenants.value.limited_prefixes]

    def add(self, prefixes: list[str], growth: int) -> None:
        for prefix in prefixes:
            with self._row(prefix) as row:
                row[_USED] += growth

    def used(self, tenant: Tenant) -> float | None:
        with self._row(tenant.prefix) as row:
            return row[_USED] if row[_COUNTED_AT] else None

    async def _count(self, prefix: str, used_before: float) -> None:
        def total() -> int:
            return sum(weight(found.size) for found in self._backend.objects(prefix, ""))

        began = time.monotonic()
        try:
            counted = await asyncio.to_thread(total)
            with self._row(prefix) as row:
                row[_USED] += counted - used_before  # what came meanwhile may count twice
                row[_COUNTED_AT] = time.monotonic()
                row[_COUNT_TOOK] = row[_COUNTED_AT] - began
        except BlockhaulError as error:
            self._warn(f"cannot count /{prefix} for its quota: {error}")
            await asyncio.sleep(1)
        finally:
            with self._row(prefix) as row:
                row[_COUNTER] = 0

    def _row(self, prefix: str) -> contextlib.AbstractContextManager[list[float]]:
        return self._ledger.row(f"quota {prefix}")


def _limit(tenant: Tenant, key: str) -> int:
    return (tenant.quota or 0) + _ROOM_FOR_UPKEEP * bool(_UPKEEP.search(key))


def _exceeded(tenant: Tenant) -> S3Error:
    quota = size_text(tenant.quota or 0)
    return S3Error("QuotaExceeded", f"the tenant {tenant.name} has a quota of {quota}")

"""Which replica acts. A Lease is judged by the local clock, so the nodes' need not agree."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from blockhaul.kubernetes.operator.client import ApiError, Cluster
from blockhaul.kubernetes.operator.kinds import LEASE, Body
from blockhaul.runtime.errors import BlockhaulError

NAME = "blockhaul-operator"
_LASTS = 40  # seconds after its last change, when another may take it
_GIVE_UP_AFTER = 25  # without a renewal; the rest is for thawing guests on the way out
_RENEW_EVERY, _LOOK_EVERY = 4, 1

_log = logging.getLogger(__name__)


class Leadership:
    def __init__(
        self, cluster: Cluster, namespace: str, identity: str, on_contact: Callable[[bool], None]
    ) -> None:
        self._cluster = cluster
        self._namespace = namespace
        self._identity = identity
        self._on_contact = on_contact
        self._seen, self._seen_at = "", 0.0
        self._renewed_at = 0.0

    async def win(self) -> None:
        while not await self._try():
            await asyncio.sleep(_LOOK_EVERY)

    async def keep(self) -> None:
        """It ends only by raising, once another replica might take over."""
        with contextlib.suppress(TimeoutError):
            while True:
                async with asyncio.timeout(self._renewed_at + _GIVE_UP_AFTER - time.monotonic()):
                    await asyncio.sleep(_RENEW_EVERY)
                    if await self._try() is False:
                        break
        raise BlockhaulError("this replica has lost the Lease, and stops; start it again")

    async def resign(self) -> None:
        with contextlib.suppress(ApiError, TimeoutError):
            async with asyncio.timeout(5):
                lease = await self._cluster.get(LEASE, self._namespace, NAME)
                if lease and lease["spec"].get("holderIdentity") == self._identity:
                    await self._change(lease, {"holderIdentity": None})

    async def _try(self) -> bool | None:
        """Whether this replica holds it now. None if that is not known."""
        began = time.monotonic()
        try:
            holds = await self._take()
        except ApiError as error:
            if error.status != 409:  # or else another was quicker
                _log.warning("cannot use the Lease: %s", error)
                self._on_contact(False)
            return None
        self._on_contact(True)
        if holds:
            self._renewed_at = began
        return holds

    async def _take(self) -> bool:
        ours = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _LASTS,
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        if (lease := await self._cluster.get(LEASE, self._namespace, NAME)) is None:
            body = {"metadata": {"name": NAME}, "spec": ours}
            return bool(await self._cluster.create(LEASE, self._namespace, body))
        if (version := lease["metadata"]["resourceVersion"]) != self._seen:
            self._seen, self._seen_at = version, time.monotonic()
        is_anothers = lease["spec"].get("holderIdentity") not in (None, "", self._identity)
        if is_anothers and time.monotonic() - self._seen_at < _LASTS:
            return False
        return await self._change(lease, ours)

    async def _change(self, lease: Body, spec: Body) -> bool:
        unchanged = {"resourceVersion": lease["metadata"]["resourceVersion"]}
        changes = {"metadata": unchanged, "spec": spec}
        return bool(await self._cluster.patch(LEASE, self._namespace, NAME, changes))

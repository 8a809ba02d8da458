"""The other processes of one gateway, each of which also listens on a loopback port of its own.

They serve there what only they can: their metrics, and their RDMA sessions. A request that is
passed on is authenticated again.
"""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import aiohttp

from blockhaul.gateway.call import Call

OWN_METRICS = "/-/own-metrics"
_SECONDS_FOR_METRICS = 3


class _Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class Siblings:
    def __init__(self, addresses: Sequence[str]) -> None:
        self._addresses = addresses

    async def metrics(self) -> list[bytes]:
        """Of those that answer."""
        asked = (
            self._ask(each, "GET", OWN_METRICS, {}, _SECONDS_FOR_METRICS)
            for each in self._addresses
        )
        return [reply.body for reply in await asyncio.gather(*asked) if reply]

    async def pass_on(self, call: Call) -> bool:
        """Answer the call as the first sibling does that knows its session, if there is one."""
        if call.is_from_a_sibling or call.has_body:
            return False
        for address in self._addresses:
            reply = await self._ask(address, call.method, call.target, call.headers, None)
            if reply and reply.status != 404:
                await call.reply(*reply)
                return True
        return False

    async def _ask(
        self, address: str, method: str, path: str, headers: Mapping[str, str], most: float | None
    ) -> _Reply | None:
        timeout = aiohttp.ClientTimeout(total=most)
        with contextlib.suppress(aiohttp.ClientError, OSError, ValueError):
            async with (
                aiohttp.ClientSession(timeout=timeout) as session,
                session.request(method, address + path, headers=headers) as reply,
            ):
                named = ((name.lower(), value) for name, value in reply.headers.items())
                kept = {name: value for name, value in named if name.startswith("x-amz-")}
                return _Reply(reply.status, kept, await reply.read())
        return None

"""The spoke's requests to its hub. It only ever connects outward, and follows no redirect."""

import asyncio
import logging
import random
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import aiohttp
import msgspec

from blockhaul import __version__
from blockhaul.fleet import protocol
from blockhaul.fleet.protocol import Enrolled, Inventory, Orders, Poll, Receipt, Refusal, Report
from blockhaul.runtime.backoff import pauses
from blockhaul.runtime.errors import BlockhaulError
from blockhaul.runtime.tls import trusting

_MOST_PATIENCE = 16  # times that of a first try
_ACTIONS = {
    protocol.ENROL: "enrol",
    protocol.INVENTORY: "send the inventory",
    protocol.POLL: "ask for orders",
    protocol.REPORT: "report",
}

_Reply = TypeVar("_Reply")
_log = logging.getLogger(__name__)


class UnavailableError(BlockhaulError):
    """The hub did not take the request, and may later."""


class _LateError(UnavailableError):
    pass


class ShutOutError(BlockhaulError):
    """The hub will take nothing more from this process."""


@dataclass(frozen=True)
class Timing:
    """In seconds."""

    poll: float = 50  # proxies commonly drop a connection that is silent for 60
    reply: float = 15
    first_backoff: float = 0.5
    last_backoff: float = 30
    discover_every: float = 300
    stall_after: float = 2 * 3600
    stop_within: float = 60


class HubLink:
    """Each request is repeated until a replica answers it. `urls` are replicas of one hub."""

    def __init__(
        self,
        session: aiohttp.ClientSession,
        urls: Sequence[str],
        credential: str,
        timing: Timing,
    ) -> None:
        self._session = session
        self._urls = [url.rstrip("/") for url in urls]
        self._replica = random.randrange(len(urls))
        self._credential = credential
        self._timing = timing
        self._troubles: dict[str, str] = {}

    async def enrol(self, token: str, name: str) -> Enrolled:
        """Save the credential first: with it, the token works again after a lost reply."""
        message = protocol.Enrol(self._credential, name)
        return await self._until_answered(protocol.ENROL, lambda: message, Enrolled, token)

    async def send_inventory(self, inventory: Inventory) -> None:
        await self._until_answered(protocol.INVENTORY, lambda: inventory, type(None))

    async def poll(self, state: Callable[[], Poll]) -> Orders:
        """`state` is asked anew for each try."""
        return await self._until_answered(protocol.POLL, state, Orders)

    async def report(self, report: Report) -> None:
        await self._until_answered(protocol.REPORT, lambda: report, Receipt)

    async def exchange(
        self, url: str, bearer: str, body: bytes, seconds: float
    ) -> tuple[int, bytes]:
        """One POST. Raises OSError or aiohttp's ClientError."""
        async with self._session.post(
            url,
            data=body,
            headers={"Authorization": f"Bearer {bearer}", "Content-Type": "application/json"},
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(seconds, connect=self._timing.reply),
        ) as response:
            content = bytearray()
            while chunk := await response.content.readany():
                content += chunk
                if len(content) > protocol.MOST_BODY_BYTES:
                    raise aiohttp.ClientPayloadError("its reply is too large")
            return response.status, bytes(content)

    async def _until_answered(
        self, route: str, message: Callable[[], object], shape: type[_Reply], bearer: str = ""
    ) -> _Reply:
        action, patience = _ACTIONS[route], self._timing.reply
        backoff = pauses(self._timing.first_backoff, self._timing.last_backoff)
        while True:
            replica = self._replica
            try:
                reply = await self._ask(route, message(), shape, patience, bearer)
            except UnavailableError as error:
                if isinstance(error, _LateError):  # or a hub with a long queue would answer no one
                    patience = min(2 * patience, _MOST_PATIENCE * self._timing.reply)
                self._replica = (replica + 1) % len(self._urls)
                if self._troubles.get(key := f"{action} {replica}") != str(error):
                    self._troubles[key] = str(error)
                    _log.warning("cannot %s at %s: %s", action, self._urls[replica], error)
                await asyncio.sleep(next(backoff))
            else:
                if mended := [key for key in self._troubles if key.startswith(action)]:
                    _log.info("can %s again", action)
                    for key in mended:
                        del self._troubles[key]
                return reply

    async def _ask(
        self, route: str, message: object, shape: type[_Reply], patience: float, bearer: str
    ) -> _Reply:
        url, body = self._urls[self._replica] + route, msgspec.json.encode(message)
        seconds = patience + (message.wait if isinstance(message, Poll) else 0)
        try:
            status, content = await self.exchange(url, bearer or self._credential, body, seconds)
        except aiohttp.ClientConnectorCertificateError as error:
            reason = getattr(error.certificate_error, "verify_message", error.certificate_error)
            problem = f"its certificate is not trusted ({reason}); check ca-file and the hub's name"
            # Whoever enrols is watching. Later, the hub may be between two certificates.
            kind = ShutOutError if route == protocol.ENROL else UnavailableError
            raise kind(f"the hub was reached, but {problem}") from None
        except TimeoutError:
            raise _LateError("no reply came in time; trying again") from None
        except (OSError, aiohttp.ClientError) as error:
            raise UnavailableError(f"{_cause(error)}; trying again") from None
        try:
            if 200 <= status < 300:
                return msgspec.json.decode(content or b"null", type=shape)
            refusal = msgspec.json.decode(content, type=Refusal)
        except (ValueError, RecursionError):
            raise UnavailableError(
                f"the reply (HTTP {status}) is not a hub's; check the address and any proxy"
            ) from None
        if route == protocol.REPORT and refusal.code == "not-found":
            return msgspec.convert({"counted": False}, shape)
        raise _error_of(route, status, refusal)


def _cause(error: Exception) -> str:
    """Some errors quote an address, which may hold a proxy's password."""
    if isinstance(error, aiohttp.ClientResponseError):
        return f"the reply was refused or garbled (HTTP {error.status})"
    if isinstance(error, aiohttp.InvalidURL):
        return "its address, or the proxy's, is not valid"
    return str(error) or type(error).__name__


def _error_of(route: str, status: int, refusal: Refusal) -> BlockhaulError:
    said = f"{refusal.message:.500}"
    if route == protocol.ENROL and status < 500 and status != 429:
        return ShutOutError(f"the hub refused to enrol this spoke: {said}")
    if refusal.code == "superseded":
        return ShutOutError(
            "another process has connected with this spoke's credential; stop one of the two, and "
            "enrol a cloned machine with a token of its own"
        )
    if refusal.code == "unauthorized":
        return ShutOutError(
            "the hub has revoked this spoke, or does not know it; start it with a new token from "
            "`blockhaul fleet enrol`"
        )
    return UnavailableError(f"the hub answered {status}: {said}")


def new_credential() -> str:
    return secrets.token_urlsafe(32)


def open_session(ca_file: str | None = None, proxy: str | None = None) -> aiohttp.ClientSession:
    """With a `ca_file`, no other authority is trusted. Many links may share one session."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(ssl=trusting(ca_file), limit=0),
        proxy=proxy,
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": f"blockhaul/{__version__}"},
    )

"""One signed request to a bucket, of any kind. A reply that is not a success is raised."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping
from urllib.parse import quote, urlencode

from blockhaul.runtime.buffers import KIB, Bytes
from blockhaul.runtime.errors import BlockhaulError, ObjectMissingError, TransientStoreError
from blockhaul.stores.base import ClockSkewError
from blockhaul.stores.s3.refusals import EXPIRED, Refusal
from blockhaul.stores.s3.settings import Route, Settings, new_session
from blockhaul.stores.s3.signing import Signer
from blockhaul.stores.s3.transport import Origin, Response, Transport

SMALL_REPLY = 64 * KIB
_VERBS = {"GET": "read", "PUT": "write", "DELETE": "delete"}


class Client:
    """Safe to call from many threads."""

    def __init__(self, bucket: str, timeout: float) -> None:
        session = new_session()
        self.settings = Settings(session, bucket)
        self._timeout = timeout
        self._signer = Signer(session, "s3express" if self.settings.zone else "s3")
        self._transports: dict[Origin, Transport] = {}
        self._route = self._open_route(self.settings.region)

    @contextlib.contextmanager
    def request(
        self,
        method: str,
        key: str = "",
        *,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: Bytes = b"",
    ) -> Iterator[Response]:
        """With no key, the request is for the bucket. Header names are in lower case."""
        for may_move in (True, False):
            route = self._route
            target = f"{route.path}/{quote(key)}" if key else route.path or "/"
            if query:
                target += "?" + urlencode(query, quote_via=quote)
            unsigned = {"host": route.origin.authority, **(headers or {})}
            url = f"{route.origin}{target}"
            sign = functools.partial(self._signer.sign, method, url, unsigned, route.region)
            with self._transports[route.origin].exchange(method, target, sign, body) as response:
                if 200 <= response.status < 300:
                    yield response
                    return
                text = response.read(SMALL_REPLY).decode(errors="replace")
            refusal = Refusal.parse(response.status, response.headers, text, self._signer.redact)
            misdirected = refusal.status in (301, 307, 400) and refusal.region != route.region
            if not (may_move and misdirected and refusal.region):
                raise self._error(refusal, method, key, route)
            self._route = self._open_route(refusal.region)

    def close(self) -> None:
        for transport in tuple(self._transports.values()):
            transport.close()

    def _open_route(self, region: str) -> Route:
        route = self.settings.route(region)
        if route.origin not in self._transports:
            transport = Transport(route.origin, self._timeout, self.settings.ca_bundle)
            self._transports.setdefault(route.origin, transport)
        return route

    def _error(self, refusal: Refusal, method: str, key: str, route: Route) -> BlockhaulError:
        subject = f"s3://{self.settings.bucket}/{key}"
        if key and method != "PUT" and (refusal.status, refusal.code) == (404, "NoSuchKey"):
            return ObjectMissingError(f"{subject} does not exist")
        verb = _VERBS.get(method, method) if key else "list"
        cause = f"cannot {verb} {subject}: {route.origin} answered {refusal}"
        if refusal.code == "RequestTimeTooSkewed":
            if refusal.server_time is None:
                return TransientStoreError(cause)
            offset = self._signer.clock_offset = refusal.server_time - time.time()
            side = "ahead of" if offset > 0 else "behind"
            return ClockSkewError(
                f"{cause}; its clock is {abs(offset):.0f} s {side} this machine's", offset
            )
        if refusal.code in EXPIRED and self._signer.renew():
            return TransientStoreError(cause)
        return refusal.error(cause)

"""One signed request to a bucket, of any kind. A reply that is not a success is raised."""

import base64
import contextlib
import functools
import hashlib
import time
from collections.abc import Iterator, Mapping
from email.message import Message
from email.utils import parsedate_to_datetime
from urllib.parse import quote, urlencode
from xml.etree.ElementTree import Element

from blockhaul.runtime.buffers import KIB, Bytes
from blockhaul.runtime.errors import BlockhaulError, ObjectMissingError, TransientStoreError
from blockhaul.stores.base import ClockSkewError
from blockhaul.stores.s3.refusals import (
    ELSEWHERE,
    EXPIRED,
    Refusal,
    RefusedError,
    parse_xml,
    unix_time,
)
from blockhaul.stores.s3.settings import Route, Settings, new_session
from blockhaul.stores.s3.signing import Signer
from blockhaul.stores.s3.transport import Origin, Response, Transport
from blockhaul.stores.s3_access import S3Access

SMALL_REPLY = 64 * KIB
_VERBS = {"GET": "read", "HEAD": "read", "PUT": "write", "DELETE": "delete"}
_MISSING = ("NoSuchKey", "NoSuchVersion")
_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"


class Client:
    """Safe to call from many threads."""

    def __init__(self, bucket: str, timeout: float, access: S3Access | None = None) -> None:
        session = new_session(access)
        self.settings = Settings(session, bucket, access)
        self._timeout = timeout
        self._signer = Signer(session, "s3express" if self.settings.zone else "s3", access)
        self._transports: dict[Origin, Transport] = {}
        self._route = self._open_route(self.settings.region)
        self._last_date = ("", 0.0)  # a reply's header, and when it came
        self.saw_versions = False

    @contextlib.contextmanager
    def request(
        self,
        method: str,
        key: str = "",
        *,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: Bytes = b"",
        doing: str = "",
        path: str | None = None,
    ) -> Iterator[Response]:
        """With no key, the request is for the bucket. Header names are in lower case.

        `doing` is the verb for an error's message, where the method would mislead. `path` sends
        a request about the key somewhere else on the server. Only a GET has its body left to read.
        """
        for may_move in (True, False):
            route = self._route
            target = path or (f"{route.path}/{quote(key)}" if key else route.path or "/")
            if query:
                target += "?" + urlencode(query, quote_via=quote)
            with self._exchange(route, method, target, headers or {}, body) as response:
                is_success = 200 <= response.status < 300
                said = b"" if is_success and method == "GET" else response.read(SMALL_REPLY)
                if is_success and b"<Error" not in said:  # S3 may fail after it has sent its 200
                    self._learn(response.headers)
                    yield response
                    return
            refusal = self._refusal(response, said)
            region = self._region_in(refusal, route) if may_move else None
            if region is None or region == route.region:
                raise self._error(refusal, method, key, route, doing)
            self._route = self._open_route(region)

    def head(self, key: str, query: Mapping[str, str]) -> Message:
        try:
            with self.request("HEAD", key, query=query) as response:
                return response.headers
        except RefusedError:  # it has no body to say why, which the same GET will
            with self.request("GET", key, query=query, headers={"range": "bytes=0-0"}) as response:
                return response.headers

    def get_xml(self, key: str, query: Mapping[str, str], *, doing: str) -> Element:
        with self.request("GET", key, query=query, doing=doing) as response:
            body = response.read(SMALL_REPLY)
        if b"<Error" in body:
            raise self._error(self._refusal(response, body), "GET", key, self._route, doing)
        try:
            # A store that ignores the question lists the bucket, which answers nothing.
            ignored = not body.strip() or b"<ListBucketResult" in body
            return Element("") if ignored else parse_xml(body.decode())
        except ValueError:
            raise TransientStoreError(
                f"cannot {doing} s3://{self.settings.bucket}/{key}: the reply came garbled"
            ) from None

    def send_xml(
        self, method: str, key: str, query: Mapping[str, str], tag: str, content: str, *, doing: str
    ) -> int:
        """Returns the status."""
        body = f'<{tag} xmlns="{_NAMESPACE}">{content}</{tag}>'.encode()
        md5 = base64.b64encode(hashlib.md5(body, usedforsecurity=False).digest()).decode()
        headers = {"content-md5": md5, "content-type": "application/xml"}
        with self.request(
            method, key, query=query, headers=headers, body=body, doing=doing
        ) as response:
            return response.status

    def one_connection(self) -> contextlib.AbstractContextManager[None]:
        return self._transports[self._route.origin].one_connection()

    def own_address(self) -> str:
        return self._transports[self._route.origin].own_address()

    def now(self) -> float:
        """By the store's clock, which it may trail by a second. Ours, until the store has told."""
        date, heard = self._last_date
        try:
            return unix_time(parsedate_to_datetime(date)) + _uptime() - heard
        except (ValueError, OverflowError):
            return time.time() + self._signer.clock_offset

    def close(self) -> None:
        for transport in tuple(self._transports.values()):
            transport.close()

    def _exchange(
        self, route: Route, method: str, target: str, headers: Mapping[str, str], body: Bytes
    ) -> contextlib.AbstractContextManager[Response]:
        unsigned, url = {"host": route.origin.authority, **headers}, f"{route.origin}{target}"
        sign = functools.partial(self._signer.sign, method, url, unsigned, route.region)
        return self._transports[route.origin].exchange(method, target, sign, body)

    def _refusal(self, response: Response, body: bytes) -> Refusal:
        text = body.decode(errors="replace")
        return Refusal.parse(response.status, response.headers, text, self._signer.redact)

    def _region_in(self, refusal: Refusal, route: Route) -> str | None:
        """Where the bucket is. Not every redirect says so, but any reply to its HEAD does."""
        if refusal.region is None and refusal.code in ELSEWHERE:
            with self._exchange(route, "HEAD", route.path or "/", {}, b"") as response:
                return self._refusal(response, b"").region
        return refusal.region if refusal.status in (301, 307, 400) else None

    def _learn(self, headers: Message) -> None:
        if date := headers["date"]:
            self._last_date = (date, _uptime())
        if headers.get("x-amz-version-id", "null") not in ("null", ""):
            self.saw_versions = True

    def _open_route(self, region: str) -> Route:
        route = self.settings.route(region)
        if route.origin not in self._transports:
            transport = Transport(route.origin, self._timeout, self.settings.ca_bundle)
            self._transports.setdefault(route.origin, transport)
        return route

    def _error(
        self, refusal: Refusal, method: str, key: str, route: Route, doing: str
    ) -> BlockhaulError:
        subject = f"s3://{self.settings.bucket}/{key}"
        is_upload = method == "PUT" and not doing
        if key and not is_upload and refusal.status == 404 and refusal.code in _MISSING:
            return ObjectMissingError(f"{subject} does not exist")
        verb = doing or (_VERBS.get(method, method) if key else "list")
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


def _uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # it goes on while the machine sleeps

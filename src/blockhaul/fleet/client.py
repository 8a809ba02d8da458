"""A client of the hub's admin API. It needs no extra, and threads may share one.

A token is sent to the hub that was named and nowhere else: no redirect is followed, and only TLS
goes through a proxy.
"""

import http.client
import itertools
import os
import re
import ssl
import time
import urllib.error
import urllib.request
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, cast
from urllib.parse import quote, urlencode

import msgspec

from blockhaul.fleet import records as r
from blockhaul.fleet.address import checked_url
from blockhaul.fleet.protocol import Refusal
from blockhaul.fleet.routes import PREFIX, ROUTES, Listing, Route
from blockhaul.runtime.backoff import pauses
from blockhaul.runtime.errors import BlockhaulError, UsageError
from blockhaul.runtime.settings_file import shaped
from blockhaul.runtime.text import path_text
from blockhaul.runtime.tls import trusting

_ROUTES = {route.name: route for route in ROUTES}
_MOST_REPLY_BYTES = 256 << 20
_REPEATS, _FIRST_PAUSE, _LONGEST_PAUSE = 3, 0.75, 3
_PASSING_STATUSES = (429, 502, 503, 504)
# Beside every GET. A job carries its own id, so sending it twice starts it once.
_SAFE_TO_REPEAT = ("start-job", "start-jobs", "cancel-job", "change-spoke", "change-repository")


class HubRefusedError(BlockhaulError):
    """The hub understood the request, and said no."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.code = refusal.code


class HubUnavailableError(BlockhaulError):
    """There was no answer, or the answer was to try later."""

    def __init__(self, message: str, *, may_have_acted: bool = False) -> None:
        super().__init__(message)
        self.may_have_acted = may_have_acted


class HubClient:
    def __init__(
        self,
        url: str,
        token: str,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float = 60,
    ) -> None:
        self.url = checked_url(url)
        if not re.fullmatch(r"[!-~]{1,1024}", token):
            raise UsageError("the token is not one word of plain letters; copy it again")
        self._token, self._timeout = token, timeout
        self._opener = urllib.request.OpenerDirector()
        if self.url.startswith("https:"):
            self._opener.add_handler(urllib.request.ProxyHandler())
            self._opener.add_handler(urllib.request.HTTPSHandler(context=trusting(ca_file)))
            self._opener.add_handler(urllib.request.UnknownHandler())
        elif ca_file is None:
            self._opener.add_handler(urllib.request.HTTPHandler())
        else:
            raise UsageError(f"a CA file is given, but {self.url} has no TLS; write https://")

    def call(self, name: str, id: str | None = None, request: r.Request | None = None) -> Any:
        """The reply of a route of `routes.ROUTES`, as that route's record."""
        route = _ROUTES[name]
        url = self.url + PREFIX + route.path.replace("{id}", quote(path_text(id or ""), safe=""))
        body = None
        if request is not None and route.method == "GET":
            given = {key: value for key, value in _checked(request).items() if value is not None}
            url += f"?{urlencode(given)}"
        elif request is not None:
            body = msgspec.json.encode(_checked(request))
        repeats = _REPEATS if route.method == "GET" or name in _SAFE_TO_REPEAT else 0
        waits, doubt = itertools.islice(pauses(_FIRST_PAUSE, _LONGEST_PAUSE), repeats), None
        while True:
            try:
                return self._decode(route, *self._send(route.method, url, body))
            except HubUnavailableError as error:
                # That a later try did not get through says nothing of one that did.
                doubt = error if error.may_have_acted else doubt
                if (pause := next(waits, None)) is None:
                    raise (doubt or error) from None
            time.sleep(pause)

    def pages(self, name: str, query: Listing | None = None) -> Iterator[r.Page[Any]]:
        """Each page of a list is asked for when the one before it has been used."""
        query = query or Listing(limit=r.MOST_AT_ONCE)
        while True:
            yield (page := self.call(name, request=query))
            if page.next is None:
                return
            query = msgspec.structs.replace(query, cursor=page.next)

    def items(self, name: str, query: Listing | None = None) -> Iterator[Any]:
        return (item for page in self.pages(name, query) for item in page.items)

    def job(self, id: str) -> r.Job:
        return cast(r.Job, self.call("get-job", id))

    def start_job(self, job: r.NewJob) -> r.Job:
        return cast(r.Job, self.call("start-job", request=_with_id(job)))

    def start_jobs(self, jobs: Sequence[r.NewJob]) -> list[str]:
        request = r.NewJobs(tuple(map(_with_id, jobs)))
        return cast(r.Submitted, self.call("start-jobs", request=request)).ids

    def _send(self, method: str, url: str, body: bytes | None) -> tuple[int, bytes]:
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        request = urllib.request.Request(url, body, headers, method=method)
        try:
            with self._opener.open(request, timeout=self._timeout) as reply:
                content = reply.read(_MOST_REPLY_BYTES)
                if reply.length and len(content) < _MOST_REPLY_BYTES:
                    raise ConnectionError("its answer was cut short")
                return reply.status, content
        except urllib.error.URLError as error:
            raise self._explain(error.reason, may_have_acted=False) from None
        except (OSError, http.client.HTTPException) as error:
            raise self._explain(error, may_have_acted=method != "GET") from None

    def _explain(self, cause: object, may_have_acted: bool) -> BlockhaulError:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return BlockhaulError(
                f"the certificate of {self.url} is not trusted: {cause.verify_message}; "
                "check the address, and give the hub's CA with --ca-file"
            )
        if isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError):
            return BlockhaulError(
                f"TLS with {self.url} failed ({cause.reason}); if the hub has none, write http://"
            )
        reason = f"{getattr(cause, 'strerror', None) or cause!s:.200}"
        step = "check that it runs there, and whether it needs https://"
        return _unavailable(f"no answer from the hub at {self.url}: {reason}", step, may_have_acted)

    def _decode(self, route: Route, status: int, content: bytes) -> Any:
        if status == 204 and route.reply is None:
            return None
        # A proxy may have given up on a hub that went on, or the answer to a commit been lost.
        may_have_acted = route.method != "GET" and status != 429
        try:
            if status == 200 and route.reply is not None:
                return msgspec.json.decode(content, type=route.reply)
            refusal = msgspec.json.decode(content, type=Refusal)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            if status in _PASSING_STATUSES:
                cause = f"{self.url} answered {status}"
                raise _unavailable(cause, "try again", may_have_acted) from None
            raise BlockhaulError(
                f"{self.url} does not answer as a hub does (status {status}, {error}); "
                "check the address, and that this blockhaul is as new as the hub"
            ) from None
        if status in _PASSING_STATUSES:
            cause = refusal.message.removesuffix("; try again")
            raise _unavailable(cause, "try again", may_have_acted)
        raise UsageError(refusal.message) if status in (413, 422) else HubRefusedError(refusal)


def _unavailable(cause: str, step: str, may_have_acted: bool) -> HubUnavailableError:
    if may_have_acted:
        step = "it may have acted on the request, so look before you repeat it"
    return HubUnavailableError(f"{cause}; {step}", may_have_acted=may_have_acted)


def _with_id(job: r.NewJob) -> r.NewJob:
    return job if job.id else msgspec.structs.replace(job, id=uuid.uuid4().hex)


def _checked(request: r.Request) -> dict[str, Any]:
    """A struct is not checked when it is made, and the hub could only say the same."""
    try:
        fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(request))
    except UnicodeEncodeError:
        raise UsageError("an argument is not UTF-8 text; type it again") from None
    shaped(fields, type(request))
    return fields

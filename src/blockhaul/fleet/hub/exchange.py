"""Reading requests and writing replies. Every refusal has the same shape."""

import asyncio
import codecs
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from blockhaul.fleet.hub.metrics import Metrics
from blockhaul.fleet.hub.refusals import (
    InvalidError,
    RefusedError,
    TooLargeError,
    UnauthorizedError,
)
from blockhaul.fleet.protocol import MOST_BODY_BYTES, Refusal, Text

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

_SECONDS_FOR_A_BODY = 120
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_EXTRA_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "2"},
    503: {"Retry-After": "2"},
}
_log = logging.getLogger(__name__)
_Shape = TypeVar("_Shape")


def bearer(request: web.Request) -> str:
    scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secret.strip():
        raise UnauthorizedError("no token was given; send `Authorization: Bearer TOKEN`")
    return secret.strip()


async def body(request: web.Request, shape: type[_Shape]) -> _Shape:
    too_large = TooLargeError(f"a request may have {MOST_BODY_BYTES >> 20} MiB; send less at once")
    if (request.content_length or 0) > MOST_BODY_BYTES:
        raise too_large
    try:
        async with asyncio.timeout(_SECONDS_FOR_A_BODY):
            content = await request.read()
        return msgspec.json.decode(content.removeprefix(codecs.BOM_UTF8), type=shape)
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (TimeoutError, ConnectionError, HttpProcessingError, web.RequestPayloadError):
        raise InvalidError("the request's body did not arrive whole; send it again") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidError(f"the request's body is wrong: {_brief(error)}") from None


def query(request: web.Request, shape: type[_Shape]) -> _Shape:
    given = dict(request.query)
    if len(given) < len(request.query):
        raise InvalidError("a parameter is given twice; give it once")
    converted: _Shape = _converted(given, shape, "the query")
    return converted


def path_id(request: web.Request) -> str:
    wanted: str = _converted(request.match_info["id"], Text, "the path")
    return wanted


def reply(value: object, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    if value is None:
        return web.Response(status=204, headers=_HEADERS)
    return web.Response(
        body=msgspec.json.encode(value),
        status=status,
        content_type="application/json",
        headers=_HEADERS | (headers or {}),
    )


def refusing(metrics: Metrics) -> Any:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        route = request.match_info.route.name or "other"
        try:
            response = await handler(request)
        except RefusedError as error:
            refusal = Refusal(error.code, str(error))
            response = reply(refusal, error.status, _EXTRA_HEADERS.get(error.status))
        except web.HTTPMethodNotAllowed as error:
            allowed = error.headers["Allow"]
            response = reply(Refusal("invalid", f"this takes {allowed}"), 405, {"Allow": allowed})
        except web.HTTPNotFound:
            text = "this hub has no such route; see /openapi.json, or upgrade the hub"
            response = reply(Refusal("not-found", text), 404)
        except Exception:
            _log.exception("the route %s failed", route)
            response = reply(Refusal("internal", "the hub has a fault; its log says where"), 500)
        metrics.requests.labels(route, response.status).inc()
        return response

    return middleware


def _converted(value: object, shape: Any, what: str) -> Any:
    try:
        msgspec.json.encode(value)  # refuses bytes that were not UTF-8
        return msgspec.convert(value, shape, strict=False)
    except (msgspec.ValidationError, ValueError) as error:
        raise InvalidError(f"{what} is wrong: {_brief(error)}") from None


def _brief(error: Exception) -> str:
    return str(error)[:300].encode(errors="backslashreplace").decode()

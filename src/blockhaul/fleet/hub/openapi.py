"""The OpenAPI document, made from the same tables and records that the hub serves."""

import json
from typing import Any

import msgspec

from blockhaul import __version__
from blockhaul.fleet import protocol
from blockhaul.fleet.routes import PREFIX, ROUTES, Route

_REFUSALS = {
    401: "The token is missing, unknown or revoked",
    403: "The token is a viewer's",
    404: "There is no such thing",
    409: "That cannot be done as things stand",
    413: "The body is too large",
    422: "The request is wrong",
    429: "Too many requests wait; try again",
    503: "The database cannot be reached; try again",
}
# The HTTP server's own answer, which is plain text.
_UNREAD = {"400": {"description": "The URL or a header is malformed, or over 8,190 bytes"}}


class Orders(protocol.Message, frozen=True):
    """Poll again at once."""

    orders: tuple[protocol.Order, ...]
    cancel: tuple[protocol.Attempt, ...]
    send_inventory: bool


_SPOKES = (
    Route("enrol", "POST", protocol.ENROL, "Enrol", protocol.Enrolled, protocol.Enrol),
    Route("inventory", "POST", protocol.INVENTORY, "Say what there is", None, protocol.Inventory),
    Route("poll", "POST", protocol.POLL, "Wait for orders", Orders, protocol.Poll),
    Route("report", "POST", protocol.REPORT, "End an attempt", protocol.Receipt, protocol.Report),
)


def document() -> dict[str, Any]:
    routes = (*ROUTES, *_SPOKES)
    shapes = [protocol.Refusal, *(s for each in routes for s in (each.reply, each.takes) if s)]
    references, components = msgspec.json.schema_components(
        shapes, ref_template="#/components/schemas/{name}"
    )
    # Only Python's `$` lets a last newline pass, and tools make data faster without that guard.
    components = json.loads(json.dumps(components).replace(r"$(?!\\n)", "$"))
    schemas = dict(zip(shapes, references, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        path = route.path if route in _SPOKES else PREFIX + route.path
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, schemas, components)
    return {
        "openapi": "3.1.0",
        "info": {"title": "blockhaul hub", "version": __version__},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schemas: dict[Any, Any], components: dict[str, Any]) -> dict[str, Any]:
    def content(shape: object) -> dict[str, Any]:
        return {"content": {"application/json": {"schema": schemas[shape]}}} if shape else {}

    done = {"200" if route.reply else "204": {"description": "Done", **content(route.reply)}}
    refusals = {
        str(status): {"description": meaning, **content(protocol.Refusal)}
        for status, meaning in _REFUSALS.items()
    }
    operation: dict[str, Any] = {
        "operationId": route.name,
        "summary": route.summary,
        "tags": ["spoke" if route in _SPOKES else "admin"],
        "parameters": [],
        "responses": done | _UNREAD | refusals,
    }
    if "{id}" in route.path:
        text = {"type": "string", "minLength": 1}
        operation["parameters"] += [{"name": "id", "in": "path", "required": True, "schema": text}]
    if route.takes and route.method == "GET":
        operation["parameters"] += [
            {"name": name, "in": "query", "schema": _without_null(schema)}
            for name, schema in components[route.takes.__name__]["properties"].items()
        ]
    elif route.takes:
        operation["requestBody"] = {"required": True, **content(route.takes)}
    return operation


def _without_null(schema: dict[str, Any]) -> dict[str, Any]:
    """A query has no null: the parameter is left out."""
    choices = [each for each in schema.get("anyOf", [schema]) if each != {"type": "null"}]
    return choices[0] if len(choices) == 1 else {"anyOf": choices}

"""The hub's routes and records, what its webhook is sent, and its client for Python."""

import inspect

import msgspec

from blockhaul.fleet import client, policy, records, routes
from blockhaul.fleet.hub import openapi
from blockhaul.runtime import probes
from tests.compatibility.of_api import parameters
from tests.compatibility.record import entry
from tests.compatibility.schemas import Walk, of_struct


def surface():
    return _over_http() | _in_python()


def _over_http():
    document, found, shapes = openapi.document(), {}, {}
    definitions = document["components"]["schemas"]
    asked, answered = (Walk(shapes, v, definitions, by_name=True) for v in ("takes", "gives"))
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            takes = {
                each["name"]: entry(*asked.types(each["schema"], ""), optional=each["in"] != "path")
                for each in operation["parameters"]
            }
            if body := operation.get("requestBody"):
                takes["body"] = entry(*_content(asked, body))
            # Every refusal has one body, so one stands for all.
            replies = {s: r for s, r in operation["responses"].items() if s < "300" or s == "401"}
            gives = {status: entry(*_content(answered, reply)) for status, reply in replies.items()}
            route = f"{method.upper()} {path}"
            found[f"{route} takes"] = takes
            found[f"{route} gives"] = gives | {"id": entry(default=operation["operationId"])}
    found["every service gives"] = {f"GET {path}": entry() for path in probes.PATHS}
    schema, definitions = of_struct(records.Event)
    Walk(shapes, "gives", definitions, by_name=True).types(schema, "")
    return found | dict(sorted(shapes.items()))


def _in_python():
    """Where each class is imported from. The records' fields are those above."""
    found = {}
    for module in client, policy, records, routes:
        found[f"{module.__name__} gives"] = {
            name: entry()
            for name, each in inspect.getmembers(module, inspect.isclass)
            if each.__module__ == module.__name__
            and issubclass(each, msgspec.Struct | Exception | client.HubClient)
        }
    for name, method in inspect.getmembers(client.HubClient, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            found[f"HubClient.{name} takes"] = parameters(method, typed=False)
    return found


def _content(walk, part):
    return (
        walk.types(part["content"]["application/json"]["schema"], "") if "content" in part else []
    )

"""Printing the hub's records: as JSON just as they came, or as tables and lists of facts."""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

import msgspec

from blockhaul.cli.output import print_json, print_lines, print_table, say
from blockhaul.cli.reports import local_time, without_empty_columns
from blockhaul.cli.statuses import DONE
from blockhaul.fleet.client import HubClient
from blockhaul.fleet.records import MOST_AT_ONCE, MOST_COUNTED
from blockhaul.fleet.routes import Listing
from blockhaul.runtime.units import size_text

_Item = TypeVar("_Item")
Columns = Mapping[str, Callable[[_Item], object]]


def show_list(
    hub: HubClient, arguments: Namespace, route: str, query: type[Listing], columns: Columns[Any]
) -> int:
    """The options are named as the fields of the query are."""
    most = None if arguments.all else arguments.most
    filters = {
        name: value for name, value in vars(arguments).items() if name in query.__struct_fields__
    }
    items: list[object] = []
    for page in hub.pages(route, query(limit=min(most or MOST_AT_ONCE, MOST_AT_ONCE), **filters)):
        items += page.items
        if most and len(items) >= most:
            break
    if arguments.json:
        print_records(items[:most])
    elif items:
        print_rows(items[:most], columns)
    else:
        say("nothing matches" if any(filters.values()) else f"the hub has no {_noun(route)}")
    if most and (page.next or len(items) > most):
        total = f"{page.total:,}{' or more' * (page.total == MOST_COUNTED)}"
        say(f"these are the first {most:,} of {total}; --all lists the rest too")
    return DONE


def _noun(route: str) -> str:
    return route.removeprefix("list-").replace("audit", "audit entries")


def show_facts(arguments: Namespace, record: object, facts: Mapping[str, object]) -> int:
    if arguments.json:
        print_records(record)
    else:
        print_facts(facts)
    return DONE


def show_outcome(arguments: Namespace, record: object, *lines: str) -> int:
    if arguments.json:
        print_records(record)
    else:
        print_lines(*lines)
    return DONE


def print_records(records: object) -> None:
    print_json(msgspec.to_builtins(records))


def print_rows(items: Sequence[_Item], columns: Columns[_Item]) -> None:
    rows = [[cell_text(cell(item)) for cell in columns.values()] for item in items]
    print_table(without_empty_columns(list(columns), rows))


def print_facts(facts: Mapping[str, object]) -> None:
    print_table([[name, text] for name, value in facts.items() if (text := cell_text(value))])


def cell_text(value: object) -> str:
    match value:
        case None:
            return ""
        case datetime():
            return local_time(value)
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case dict():
            return ", ".join(f"{key}={text}" for key, text in value.items())
        case list() | tuple():
            return ", ".join(map(cell_text, value))
    return str(value)


def size_or_none(size: int | None) -> str | None:
    return None if size is None else "-" * (size < 0) + size_text(abs(size))

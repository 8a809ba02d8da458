"""Two walks side by side."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from blockhaul.repository.listings import Entry
from blockhaul.trees.base import Item, sort_key

Other = TypeVar("Other", Entry, Item)


def paired(
    entries: Iterable[Entry], others: Iterable[Other]
) -> Iterator[tuple[Entry | None, Other | None]]:
    """Each path once, in order."""
    rest = iter(entries)
    entry = next(rest, None)
    for other in others:
        while entry and entry.path != other.path and sort_key(entry.path) < sort_key(other.path):
            yield entry, None
            entry = next(rest, None)
        if entry and entry.path == other.path:
            yield entry, other
            entry = next(rest, None)
        else:
            yield None, other
    while entry:
        yield entry, None
        entry = next(rest, None)

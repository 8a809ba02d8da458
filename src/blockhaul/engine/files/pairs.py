"""Two walks side by side."""

from collections.abc import Iterable, Iterator
from typing import TypeVar

from blockhaul.repository.listings import Entry
from blockhaul.trees.base import Item, sort_key

Other = TypeVar("Other", Entry, Item)


def paired(
    entries: Iterable[Entry], others: Iterable[Other], *, to_the_end: bool = True
) -> Iterator[tuple[Entry | None, Other | None]]:
    """Each path once, in order. Unless `to_the_end`, entries past the last other stay unread."""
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
    while entry and to_the_end:
        yield entry, None
        entry = next(rest, None)

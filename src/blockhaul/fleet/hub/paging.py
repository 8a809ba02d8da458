"""Pages of a listing. A cursor holds the last row's sort key, so a deep page costs as the first."""

import base64
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self, TypeVar

import msgspec

from blockhaul.fleet.hub.columns import label_line
from blockhaul.fleet.hub.refusals import InvalidError
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.protocol import Count, Text
from blockhaul.fleet.records import MOST_COUNTED, Page
from blockhaul.fleet.routes import Listing

_KEY_TYPES: dict[type, Any] = {
    str: Text,
    int: Count,
    float: Annotated[float, msgspec.Meta(ge=0, le=1e12)],
}
_Item = TypeVar("_Item")


class Query:
    def __init__(self, tables: str, listing: Listing) -> None:
        self._tables, self._listing = tables, listing
        self._conditions: list[str] = ["1 = 1"]
        self._values: list[object] = []
        self.where("strpos(search, ?) > 0", listing.q.casefold() if listing.q else None)

    def where(self, condition: str, *values: object) -> Self:
        """A filter whose value is None is left out."""
        if None not in values:
            self._conditions.append(condition)
            self._values += values
        return self

    def labelled(self, label: str | None) -> Self:
        if label and "=" not in label:
            raise InvalidError(f"the label '{label}' has no value; write it as KEY=VALUE")
        return self.where("strpos(label_lines, ?) > 0", label_line(label) if label else None)

    def page(
        self,
        tx: Transaction,
        columns: str,
        key: Mapping[str, type],
        records: Callable[[list[Row]], list[_Item]],
        *,
        descending: bool = False,
        count_all: bool = True,
    ) -> Page[_Item]:
        """The columns of `key` must be selected, and together unique."""
        if tx.is_postgres:  # the best index depends on how rare a filter's value is
            tx.run("SET LOCAL plan_cache_mode = force_custom_plan")
        most = "" if count_all else f"LIMIT {MOST_COUNTED}"
        total = tx.value(f"SELECT count(*) FROM (SELECT 1 {self._rest()} {most}) c", *self._values)
        if cursor := self._listing.cursor:
            after = f"({', '.join(key)}) {'<' if descending else '>'} ({', '.join('?' * len(key))})"
            self.where(after, *_decoded(cursor, key))
        order = ", ".join(name + " DESC" * descending for name in key)
        limit = self._listing.limit
        statement = f"SELECT {columns} {self._rest()} ORDER BY {order} LIMIT ?"
        rows = tx.all(statement, *self._values, limit + 1)
        following = _encoded(rows[limit - 1], key) if len(rows) > limit else None
        return Page(records(rows[:limit]), following, total)

    def _rest(self) -> str:
        return f"FROM {self._tables} WHERE {' AND '.join(self._conditions)}"


def _encoded(row: Row, key: Mapping[str, type]) -> str:
    values = [getattr(row, name) for name in key]
    return base64.urlsafe_b64encode(msgspec.msgpack.encode(values)).decode().rstrip("=")


def _decoded(cursor: str, key: Mapping[str, type]) -> list[object]:
    try:
        values = msgspec.msgpack.decode(base64.urlsafe_b64decode(cursor + "=="), type=list[Any])
        kinds = zip(values, key.values(), strict=True)
        return [msgspec.convert(value, _KEY_TYPES[kind]) for value, kind in kinds]
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise InvalidError("the cursor is not the `next` of this listing; start again") from None

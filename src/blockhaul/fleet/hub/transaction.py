"""One transaction, with the workflows that it starts and the spokes that it wakes.

Statements go straight to the driver, which costs a fraction of building them with SQLAlchemy. They
are written for PostgreSQL, with `?` for a value, and a few spellings are replaced for SQLite.
"""

import collections
import functools
import json
import re
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa
from dbos import DBOSClient, EnqueueOptions
from psycopg.rows import namedtuple_row

from blockhaul.fleet.hub.metrics import Metrics
from blockhaul.fleet.hub.settings import Settings

Row = Any
"""A named tuple of the selected columns."""

WORKFLOW_VERSION = "1"
"""Replicas run only their own version's workflows. So a changed workflow gets a new name."""

_FOR_SQLITE = {
    r" FOR UPDATE( SKIP LOCKED)?": "",  # a writer has the whole database
    r"= ANY\(\?\)": "IN (SELECT value FROM json_each(?))",
    r"\bstrpos\(": "instr(",
    r"\bLEAST\(": "MIN(",
    r"BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY": "INTEGER PRIMARY KEY AUTOINCREMENT",
}


class Services(NamedTuple):
    settings: Settings
    metrics: Metrics
    workflows: DBOSClient


class Transaction:
    def __init__(self, connection: sa.Connection, services: Services) -> None:
        self.settings, self.metrics, self._workflows = services
        self.is_postgres = self.settings.database is not None
        self.now = time.time()
        self.woken: set[str] = set()
        self.after_commit: list[Callable[[], object]] = []
        self._connection = connection
        driver: Any = connection.connection.driver_connection
        self._cursor = driver.cursor()
        self._cursor.row_factory = namedtuple_row if self.is_postgres else _sqlite_row

    def run(self, statement: str, *values: object) -> int:
        """Returns the number of rows changed."""
        self._cursor.execute(_spelled(statement, self.is_postgres), self._bound(values))
        return int(self._cursor.rowcount)

    def run_many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        if bound := [self._bound(values) for values in rows]:
            self._cursor.executemany(_spelled(statement, self.is_postgres), bound)

    def all(self, statement: str, *values: object) -> list[Row]:
        self.run(statement, *values)
        rows: list[Row] = self._cursor.fetchall()
        return rows

    def one(self, statement: str, *values: object) -> Row:
        """The first row, or None."""
        return next(iter(self.all(statement, *values)), None)

    def column(self, statement: str, *values: object) -> list[Any]:
        return [row[0] for row in self.all(statement, *values)]

    def value(self, statement: str, *values: object) -> Any:
        return next(iter(self.column(statement, *values)), None)

    def insert(self, table: str, **columns: object) -> bool:
        """False if a unique column has that value already."""
        names, marks = ", ".join(columns), ", ".join("?" * len(columns))
        statement = f"INSERT INTO {table} ({names}) VALUES ({marks}) ON CONFLICT DO NOTHING"
        return self.run(statement, *columns.values()) > 0

    def update(self, table: str, key: object, **columns: object) -> None:
        changes = ", ".join(f"{name} = ?" for name in columns)
        self.run(f"UPDATE {table} SET {changes} WHERE id = ?", *columns.values(), key)

    def lock(self, name: str, *, shared: bool = False) -> None:
        """Until the transaction ends, on all replicas."""
        if self.is_postgres:
            function = "pg_advisory_xact_lock" + "_shared" * shared
            self.run(f"SELECT {function}(hashtext(?))", f"blockhaul {name}")

    def wake(self, spoke: str) -> None:
        """Have its waiting poll look again, on whichever replica it waits."""
        self.woken.add(spoke)

    def start_workflow(self, options: EnqueueOptions, *arguments: object) -> None:
        options["app_version"] = WORKFLOW_VERSION
        self._workflows.enqueue_in_transaction(self._connection, options, *arguments)

    def tell_workflow(self, workflow: str, news: str) -> None:
        self._workflows.send_in_transaction(self._connection, workflow, news)

    def _bound(self, values: Sequence[object]) -> list[object]:
        return [self._adapted(value) for value in values]

    def _adapted(self, value: object) -> object:
        if isinstance(value, bool):
            return int(value)
        return json.dumps(value) if isinstance(value, list) and not self.is_postgres else value


@functools.lru_cache(maxsize=1000)
def _spelled(statement: str, is_postgres: bool) -> str:
    if is_postgres:
        return statement.replace("?", "%s")
    for theirs, ours in _FOR_SQLITE.items():
        statement = re.sub(theirs, ours, statement)
    return statement


def _sqlite_row(cursor: sqlite3.Cursor, values: tuple[object, ...]) -> Row:
    return _row_type(cursor.description)(*values)


@functools.lru_cache(maxsize=1000)
def _row_type(description: tuple[tuple[Any, ...], ...]) -> Any:
    return collections.namedtuple("Row", [column[0] for column in description], rename=True)

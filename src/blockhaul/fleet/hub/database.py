"""Running a function as one transaction, again if it lost a race or its connection."""

import logging
import sqlite3
import time
from collections.abc import Callable
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from dbos import DBOSClient, DBOSPortableJSONSerializer

from blockhaul.fleet.hub.engines import HUB_SESSION, make_engine
from blockhaul.fleet.hub.metrics import Metrics
from blockhaul.fleet.hub.refusals import UnavailableError
from blockhaul.fleet.hub.settings import Settings
from blockhaul.fleet.hub.transaction import Services, Transaction
from blockhaul.fleet.hub.wakeups import Wakeups

APPLICATION = "blockhaul-hub"
_TRIES = 4
FAULTS = (psycopg.Error, sqlite3.Error, sa.exc.DBAPIError, sa.exc.TimeoutError)
_TRANSIENT = (
    psycopg.OperationalError,
    psycopg.errors.IdleInTransactionSessionTimeout,
    psycopg.errors.ReadOnlySqlTransaction,  # a primary that has become a standby
    sa.exc.TimeoutError,
)
_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")


class Database:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.settings, self.metrics = settings, metrics
        self.engine = make_engine(settings, 10, HUB_SESSION)
        self.wakeups = Wakeups()
        self.last_fault = self.last_overload = time.monotonic()
        client = DBOSClient(
            system_database_engine=self.engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            lazy=True,
        )
        self._services = Services(settings, metrics, client)

    def write(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Calls `work(transaction, *arguments)`. Raises `UnavailableError` in an outage."""
        return self._run(work, arguments, "BEGIN IMMEDIATE")

    def read(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """On SQLite, this waits for no writer."""
        return self._run(work, arguments, "BEGIN")

    def _run(self, work: Callable[..., _Result], arguments: tuple[Any, ...], begin: str) -> _Result:
        for tries_left in reversed(range(_TRIES)):
            may_repeat = False
            try:
                with self.engine.connect() as connection:
                    try:
                        may_repeat = True
                        connection.begin()
                        tx = Transaction(connection, self._services)
                        if not tx.is_postgres:
                            tx.run(begin)
                        result = work(tx, *arguments)
                        self.wakeups.announce(tx)
                        may_repeat = False  # a commit whose answer is lost may have happened
                        connection.commit()
                    except FAULTS:
                        connection.invalidate()
                        raise
                break
            except FAULTS as fault:
                cause = getattr(fault, "orig", fault)
                if not _is_transient(cause):
                    raise
                if not isinstance(cause, psycopg.errors.DeadlockDetected):
                    self._note_outage(cause)
                if not (may_repeat and tries_left):
                    raise UnavailableError("the hub cannot use its database; try again") from cause
        if not tx.is_postgres:
            self.wakeups.wake(tx.woken)
        for action in tx.after_commit:
            action()
        return result

    def _note_outage(self, cause: BaseException) -> None:
        if time.monotonic() - self.last_fault > 5:
            _log.warning("cannot use the database: %s", " ".join(str(cause).split()))
        self.last_fault = time.monotonic()
        self.metrics.database_faults.inc()
        self.engine.dispose()  # the other connections are likely lost too


def _is_transient(fault: BaseException) -> bool:
    """The drivers also call a wrong or overlarge statement operational."""
    if isinstance(fault, sqlite3.OperationalError):
        return fault.sqlite_errorcode != sqlite3.SQLITE_ERROR
    return isinstance(fault, _TRANSIENT) and not isinstance(
        fault, psycopg.errors.ProgramLimitExceeded
    )

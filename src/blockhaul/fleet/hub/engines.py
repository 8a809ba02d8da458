"""Connections to SQLite or PostgreSQL. A password is never part of a URL, so no log shows it."""

import contextlib
import os
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from blockhaul.fleet.hub.settings import Settings
from blockhaul.runtime.errors import UsageError

SCHEMA = "blockhaul"
# Each statement is planned once, since that costs more than running it. But the tables fill within
# seconds of being empty, and a plan that was made before would go on scanning them.
HUB_SESSION = (
    f"search_path = {SCHEMA}",
    "plan_cache_mode = force_generic_plan",
    "enable_seqscan = off",
    "jit = off",
)
# Without these, a database host that vanishes leaves its connections hanging for hours.
_PATIENCE = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}


def make_engine(settings: Settings, size: int, session: tuple[str, ...] = ()) -> sa.Engine:
    if settings.database is None:
        return _sqlite(sqlite_path(settings), size)
    url = postgres_url(settings.database)
    given = {"application_name": settings.replica, "client_encoding": "utf8", **_PATIENCE}
    arguments = {key: value for key, value in given.items() if key not in url.query}
    if settings.database_password:
        arguments["password"] = settings.database_password
    engine = sa.create_engine(
        url, pool_size=size, pool_use_lifo=True, hide_parameters=True, connect_args=arguments
    )
    # A paused replica must not keep its locks.
    frozen = f"idle_in_transaction_session_timeout = {int(settings.dead_after * 1000)}"

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: Any, record: object) -> None:
        connection.execute(";".join(f"SET {each}" for each in (frozen, *session)))
        connection.commit()

    return engine


def postgres_url(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    if url is None or url.drivername not in ("postgresql", "postgres"):
        raise UsageError("--database takes a URL such as postgresql://USER@HOST:5432/DATABASE")
    if url.password is not None or {"password", "sslpassword"} & set(url.query):
        raise UsageError(
            "a password is never an argument, where other users could see it; take it out of "
            "--database, and use --database-password-file, PGPASSWORD or ~/.pgpass"
        )
    return url.set(drivername="postgresql+psycopg")


def sqlite_path(settings: Settings) -> Path:
    """It is made if need be, for its owner only."""
    path = settings.data / "hub.sqlite"
    try:
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Closing a descriptor of a database that is open would drop SQLite's locks on it.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    except OSError as error:
        raise UsageError(f"cannot make {path}: {error.strerror}; give another --data") from None
    return path


def _sqlite(path: Path, size: int) -> sa.Engine:
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        pool_size=size,
        hide_parameters=True,
        connect_args={"timeout": 30, "isolation_level": "IMMEDIATE"},
    )

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: Any, record: object) -> None:
        for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
            connection.execute(f"PRAGMA {pragma}")

    return engine

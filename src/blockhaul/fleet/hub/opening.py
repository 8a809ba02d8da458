"""Opening the database at a start. A fault here ends the command, with its cause."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

import sqlalchemy as sa

from blockhaul.fleet.hub import migrations, tokens
from blockhaul.fleet.hub.database import FAULTS, Database
from blockhaul.fleet.hub.metrics import Metrics
from blockhaul.fleet.hub.settings import Settings
from blockhaul.runtime.errors import BlockhaulError, UsageError


def new_admin_token(settings: Settings) -> str | None:
    if not settings.database and not (settings.data / "hub.sqlite").exists():
        raise UsageError(f"there is no hub in {settings.data}; give its --data or --database")
    with explained(settings):
        return migrated(settings).write(tokens.spare_token)


def migrated(settings: Settings) -> Database:
    database = Database(settings, Metrics())
    database.engine.connect().close()  # to fail with the cause, and not as an outage
    database.write(migrations.migrate, migrations.scripts())
    return database


@contextlib.contextmanager
def explained(settings: Settings) -> Iterator[None]:
    try:
        yield
    except FAULTS as fault:
        cause = fault.orig if isinstance(fault, sa.exc.DBAPIError) else fault
        check = "--database, its password and its rights" if settings.database else "--data"
        raise BlockhaulError(
            f"cannot use the database: {' '.join(str(cause).split())}; check {check}"
        ) from None


def keep_others_out(settings: Settings) -> None:
    try:
        settings.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Never closed: workflows run until the process ends.
        fcntl.flock(os.open(settings.data, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(
            f"another hub is using {settings.data}; replicas need --database postgresql://…"
        ) from None
    except OSError as error:
        raise UsageError(
            f"cannot use {settings.data}: {error.strerror}; give another --data"
        ) from None

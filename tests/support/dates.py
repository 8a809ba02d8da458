"""Backups that are dated at a chosen time, and a chosen local zone."""

import contextlib
import os
import time
from datetime import UTC, datetime
from unittest import mock


def dated(moment):
    """A context. `moment` is in UTC."""
    seconds = datetime.fromisoformat(moment).replace(tzinfo=UTC).timestamp()
    return mock.patch.object(time, "time_ns", return_value=int(seconds) * 10**9)


@contextlib.contextmanager
def local_zone(name):
    try:
        with mock.patch.dict(os.environ, TZ=name):
            time.tzset()
            yield
    finally:
        time.tzset()

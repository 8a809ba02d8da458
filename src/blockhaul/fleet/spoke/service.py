"""A real spoke's life: its state directory, its enrolment, and then its jobs."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from blockhaul.fleet.spoke.core import Spoke
from blockhaul.fleet.spoke.identity import enrolled
from blockhaul.fleet.spoke.journal import DirectoryJournal, remove_unfinished
from blockhaul.fleet.spoke.link import HubLink, open_session
from blockhaul.fleet.spoke.real import RealEngine
from blockhaul.fleet.spoke.settings import Settings
from blockhaul.runtime.addresses import address_text
from blockhaul.runtime.diskio import sync_directory
from blockhaul.runtime.errors import BlockhaulError, UsageError
from blockhaul.runtime.text import path_text

if TYPE_CHECKING:
    from blockhaul.fleet.spoke.metrics import SpokeMetrics


_log = logging.getLogger(__name__)


async def serve(settings: Settings, token_file: str | None) -> None:
    """Until it is cancelled, or the hub shuts it out."""
    async with open_session(settings.ca_file, settings.file.proxy) as session:
        with _state_directory(Path(settings.state)) as state, _metrics(settings) as metrics:
            identity = await enrolled(settings, session, token_file)
            link = HubLink(session, settings.hubs, identity.credential, settings.timing)
            engine = RealEngine(settings, identity.name, metrics.meters if metrics else ())
            remove_unfinished(state / "jobs")
            journal = DirectoryJournal(state / "jobs")
            _log.info("spoke %s is connecting to %s", identity.name, ", ".join(settings.hubs))
            spoke = Spoke(link, engine, journal, settings.timing)
            if metrics:
                metrics.spoke = spoke
            await spoke.run()


@contextlib.contextmanager
def _metrics(settings: Settings) -> Iterator["SpokeMetrics | None"]:
    if settings.metrics_listen is None:
        yield None
        return
    from blockhaul.fleet.spoke.metrics import SpokeMetrics  # slow to import

    metrics, (host, port) = SpokeMetrics(), settings.metrics_listen
    with metrics.serve(port, host) as port:
        _log.info("serving metrics at http://%s/metrics", address_text((host, port)))
        yield metrics


@contextlib.contextmanager
def _state_directory(state: Path) -> Iterator[Path]:
    try:
        state.mkdir(0o700, parents=True, exist_ok=True)
        (state / "jobs").mkdir(0o700, exist_ok=True)
        sync_directory(state.parent)
        sync_directory(state)
        lock = os.open(state / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise UsageError(
            f"cannot use the state directory {path_text(state)}: {error.strerror}; "
            "set `state` in the spoke's file to one that this user can write"
        ) from None
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockhaulError(
                f"another spoke is running on {path_text(state)}; stop it, or give each its own "
                "`state`"
            ) from None
        yield state
    finally:
        os.close(lock)

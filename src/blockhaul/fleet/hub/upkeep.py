"""What every replica does in the background. There is no leader: each chore is safe to do twice.

Each has its own thread, so one that waits for a lock does not stop the heartbeat.
"""

import logging
import threading
import time
from collections.abc import Callable

import sqlalchemy as sa

from blockhaul.fleet.hub import coverage, history, replicas, repositories, spokes
from blockhaul.fleet.hub.database import Database
from blockhaul.fleet.hub.refusals import UnavailableError
from blockhaul.fleet.hub.workflows import Workflows

_log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, database: Database, workflows: Workflows) -> None:
        self._database, self._workflows = database, workflows
        self._stopped = threading.Event()
        self._pulse = min(2, database.settings.dead_after / 5)
        self._last_beat = self._awake_since = time.monotonic()

    @property
    def is_ready(self) -> bool:
        return time.monotonic() - self._last_beat < self._database.settings.dead_after

    def start(self) -> None:
        database, settings = self._database, self._database.settings
        self.every(self._pulse, self._beat)
        self.every(min(2, settings.lost_after / 4), self._sweep)
        self.every(30, self._workflows.sync_schedules)
        self.every(min(60, settings.keep_history), self._tidy)
        if settings.database:
            self.every(self._pulse, replicas.Peers(database, self._workflows).watch)
            self.every(1, lambda: database.wakeups.listen(database.engine, self._stopped))

    def stop(self) -> None:
        """The others may then take over at once."""
        self._stopped.set()
        self._database.write(replicas.beat, True)

    def _beat(self) -> None:
        self._database.write(replicas.beat)
        if not self.is_ready:
            self._awake_since = time.monotonic()
        self._last_beat = time.monotonic()

    def _sweep(self) -> None:
        database = self._database
        # While the hub was down, paused or overloaded, spokes could not be heard.
        deaf_until = max(self._awake_since, database.last_fault, database.last_overload)
        if self.is_ready and time.monotonic() - deaf_until > database.settings.lost_after:
            while database.write(spokes.note_silence):
                pass
        while database.write(coverage.note_missed_objectives):
            pass
        database.write(repositories.wake_all_waiting)

    def _tidy(self) -> None:
        self._workflows.stand_in_for_failed()
        while self._database.write(history.drop_old) | self._workflows.forget_finished():
            pass

    def every(self, seconds: float, chore: Callable[[], None]) -> None:
        def repeat() -> None:
            while not self._stopped.is_set():
                try:
                    chore()
                except (UnavailableError, sa.exc.OperationalError):
                    pass  # the database has logged it
                except Exception:
                    _log.exception("a chore failed, and will be tried again")
                self._stopped.wait(seconds)

        threading.Thread(target=repeat, name=chore.__name__, daemon=True).start()

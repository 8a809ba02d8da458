"""Heartbeats, and taking over the workflows of a replica that has died or is paused."""

import time

from blockhaul.fleet.hub.database import Database
from blockhaul.fleet.hub.transaction import Transaction
from blockhaul.fleet.hub.workflows import Workflows

_RAREST_LOOK = 3600


def beat(tx: Transaction, stopped: bool = False) -> None:
    tx.run(
        """INSERT INTO replicas (id, seen, stopped) VALUES (?, ?, ?)
        ON CONFLICT (id) DO UPDATE SET seen = excluded.seen, stopped = excluded.stopped""",
        *(tx.settings.replica, tx.now, stopped),
    )


def _end_transactions(tx: Transaction, replica: str) -> None:
    """PostgreSQL times idle ones out, but not one that was paused in the middle of a statement."""
    tx.run(
        """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE application_name = ? AND xact_start < now() - make_interval(secs => ?)""",
        *(replica, tx.settings.dead_after),
    )


class Peers:
    """Silence is timed by this replica's own clock, and only while it can reach the database.

    A dead replica is looked at again, ever more rarely: it may have been paused, woken to take new
    work, and died before its next heartbeat. To take over from a live one is safe: DBOS fences it.
    """

    def __init__(self, database: Database, workflows: Workflows) -> None:
        self._database, self._workflows = database, workflows
        self._heard: dict[str, tuple[float, float]] = {}

    def watch(self) -> None:
        database, heard = self._database, {}
        for peer in database.read(lambda tx: tx.all("SELECT * FROM replicas")):
            now = time.monotonic()
            seen, since = self._heard.get(peer.id, (None, now))
            is_news = peer.seen != seen
            silence = now - max(since, database.last_fault)
            is_dead = peer.stopped if is_news else silence > database.settings.dead_after
            if is_dead and peer.id != database.settings.replica:
                database.write(_end_transactions, peer.id)
                self._workflows.take_over(peer.id)
                since = now + min((time.time() - peer.seen) / 10, _RAREST_LOOK)
            heard[peer.id] = (peer.seen, now if is_news else since)
        self._heard = heard

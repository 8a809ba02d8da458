"""Keeping in touch with Cinder: looking for an abort, and telling of progress and readiness."""

import logging
import threading
import time
from typing import Any

from cinder.backup import rpcapi
from cinder.volume import volume_utils
from oslo_config import cfg

from blockhaul.cinder import rows
from blockhaul.cinder.messages import Advanced
from blockhaul.cinder.rows import Row

LOG = logging.getLogger(__name__)

_STEP = 10  # percent


class BackupWatch:
    def __init__(self, context: Any, backup: Row) -> None:
        self._context = context
        self._backup = backup
        self._percent = 0
        self._notified = time.monotonic()

    def __call__(self, progress: Advanced | None) -> bool:
        done = 100 * progress.done // progress.total if progress and progress.total else 0
        percent = max(self._percent, min(done, 99))
        is_due = time.monotonic() >= self._notified + cfg.CONF.backup_timer_interval
        if is_due or percent >= self._percent + _STEP:
            self.notify(percent)
        if is_aborted := self.is_aborted():
            LOG.info("stopping backup %s, since it is being deleted", self._backup.id)
        return not is_aborted

    def is_aborted(self) -> bool:
        return _status(self._backup) in ("deleting", "deleted")

    def notify(self, percent: int) -> None:
        self._percent, self._notified = percent, time.monotonic()
        try:
            volume_utils.notify_about_backup_usage(
                self._context,
                self._backup,
                "createprogress",
                extra_usage_info={"backup_percent": percent},
            )
        except Exception as error:
            LOG.warning("cannot tell of the progress of backup %s: %s", self._backup.id, error)


def announce_readiness(context: Any) -> None:
    """Cinder goes on without waiting for the check. So it tells the scheduler that the service is
    down, which would last a minute, and gives up the deletes that it resumes.
    """

    def catch_up() -> None:
        for pause in (0.3, 2, 10):  # it may not be listening yet
            time.sleep(pause)
            try:
                rpcapi.BackupAPI().publish_service_capabilities(context)
                _resume_deletes(context)
            except Exception as error:
                LOG.warning("cannot tell Cinder yet that this service is ready: %s", error)

    threading.Thread(target=catch_up, name="blockhaul-ready", daemon=True).start()


def _resume_deletes(context: Any) -> None:
    """Only a delete that never reached a driver has this status. A key needs a user's token."""
    for row in rows.find(host=cfg.CONF.host, status="error_deleting"):
        again = {"status": "deleting", "fail_reason": None}
        if not row.encryption_key_id and row.conditional_update(again, {"status": row.status}):
            LOG.info("resuming the delete of backup %s", row.id)
            rpcapi.BackupAPI().delete_backup(context, row)


def is_restoring(backup: Row) -> bool:
    if (status := _status(backup)) not in ("restoring", None):
        LOG.info("stopping the restore of %s, since that is now %s", backup.id, status)
        return False
    return True


def _status(backup: Row) -> str | None:
    """None while the database is away, which is no reason to give up hours of work."""
    try:
        return rows.status_of(backup.id)
    except Exception as error:
        LOG.warning("cannot read the status of backup %s: %s", backup.id, error)
        return None

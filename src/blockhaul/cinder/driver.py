"""Cinder's backup driver interface. Cinder makes an instance for each operation."""

import contextlib
import json
import logging
import threading
import time
from collections.abc import Iterator
from typing import Any

from cinder import exception, objects
from cinder.backup import driver
from msgspec.structs import replace

from blockhaul.cinder import DRIVER_NAME, bases, legacy, rows
from blockhaul.cinder.engine import Engine
from blockhaul.cinder.messages import BackUp, Check, Describe, Discard, Place, RbdImage, Restore
from blockhaul.cinder.options import read_settings
from blockhaul.cinder.rows import Kept, Row
from blockhaul.cinder.watching import BackupWatch, announce_readiness, is_restoring
from blockhaul.runtime.backoff import pauses
from blockhaul.runtime.errors import BlockhaulError, CancelledError, UsageError

LOG = logging.getLogger(__name__)

ENGINE = Engine(read_settings)

_LONGEST_PAUSE = 15
_ABORTED = {"status": "error", "fail_reason": "it was aborted, and its delete failed; delete it"}

legacy.succeed_old_drivers()


@contextlib.contextmanager
def _as_cinder_error() -> Iterator[None]:
    """Its text becomes the backup's `fail_reason`."""
    try:
        yield
    except BlockhaulError as error:
        raise exception.BackupOperationError(str(error)) from None


class BlockhaulBackupDriver(driver.BackupDriver):  # type: ignore[misc]
    def __init__(self, context: Any) -> None:
        super().__init__(context)
        self.support_force_delete = True

    @_as_cinder_error()
    def check_for_setup_error(self) -> None:
        _wait_for_the_store()
        settings = read_settings()
        announce_readiness(self.context)
        LOG.info("blockhaul keeps backups at %s", settings.location)
        if settings.may_generate_key:
            LOG.warning(
                "no backup can be read without %s. Keep a copy elsewhere, give it to every backup "
                "host, and name it as [blockhaul] key_file to end this warning",
                settings.key_file,
            )

    @_as_cinder_error()
    def backup(self, backup: Row, volume_file: Any, backup_metadata: bool = True) -> dict[str, Any]:
        volume = objects.Volume.get_by_id(self.context, backup.volume_id)
        image, watch = bases.image_of(volume_file), BackupWatch(self.context, backup)
        kept = Kept(rows.repository_for(backup), rbd=bases.backend_of(volume) if image else None)
        backup.service_metadata = kept.text()  # first, so that a delete finds whatever is left
        backup.container = backup.container or kept.repository
        backup.save()
        earlier = rows.possible_parents(backup, kept)
        order = BackUp(
            place=kept.place(backup),
            volume_id=backup.volume_id,
            image=image,
            parent=rows.name_of(earlier[0]) if earlier else None,
            tags=rows.tags_of(backup),
            metadata=self.get_metadata(backup.volume_id) if backup_metadata else None,
        )
        try:
            with bases.tracked(order, volume_file, volume, backup, earlier) as order:
                done = ENGINE.run(order, _descriptor(volume_file, image), watch)
                if watch.is_aborted():
                    raise CancelledError("the backup was aborted")
        except BlockhaulError:
            if not watch.is_aborted():  # or else it was cancelled, or the delete has fenced it
                raise
            _discard_quietly(order.place)  # the delete may have come too early for some of it
            return _ABORTED  # or, should that delete fail, Cinder would call it available
        LOG.info("backup %s: %s", backup.id, done.summary)
        _clear_failures(backup)
        watch.notify(100)
        return {"service_metadata": replace(kept, snapshot=done.snapshot).text(), "object_count": 1}

    @_as_cinder_error()
    def restore(self, backup: Row, volume_id: str, volume_file: Any, volume_is_new: bool) -> None:
        backup = self._refreshed(backup)
        kept = rows.kept_by(backup)
        if kept is None:
            old = legacy.load(legacy.driver_name(backup) or legacy.imported_driver(), self.context)
            old.restore(backup, volume_id, volume_file, volume_is_new)
            return
        volume = objects.Volume.get_by_id(self.context, volume_id)
        place, image = _finished(kept, backup), bases.image_of(volume_file)
        order = Restore(
            place=place,
            image=image,
            is_blank=volume_is_new and not volume.encryption_key_id,  # that has a header
            extra_size=max(0, volume.size - backup.size) << 30,
            least_size=volume.size << 30,
        )
        try:
            metadata = ENGINE.run(Describe(place), watch=lambda _: is_restoring(backup)).metadata
            _check_encryption(metadata, volume)
            done = ENGINE.run(
                order, _descriptor(volume_file, image), lambda _: is_restoring(backup)
            )
        except CancelledError:
            raise exception.BackupRestoreCancel(back_id=backup.id, vol_id=volume_id) from None
        LOG.info("restore of backup %s to volume %s: %s", backup.id, volume_id, done.summary)
        if metadata:
            self.put_metadata(volume_id, metadata)

    @_as_cinder_error()
    def delete_backup(self, backup: Row) -> None:
        backup = self._refreshed(backup)
        if old := legacy.driver_name(backup):
            legacy.delete(backup, old, self.context)
            _discard_quietly(Kept(rows.repository_for(backup)).place(backup))  # half migrated
        elif kept := rows.kept_by(backup):
            LOG.info("delete of %s: %s", backup.id, ENGINE.run(Discard(kept.place(backup))).summary)
            others = rows.other_backups(backup)
            is_latest = not any(
                theirs.snapshot and row.created_at > backup.created_at for row, theirs in others
            )
            if kept.rbd and is_latest:  # or else its base has gone already
                bases.tidy_detached(backup.volume_id, kept.rbd, lambda owner: owner == backup.id)

    def export_record(self, backup: Row) -> dict[str, Any]:
        if (kept := rows.kept_by(backup)) is None:
            return {}
        return {"blockhaul": kept.text(), "name": rows.name_of(backup)}

    @_as_cinder_error()
    def import_record(self, backup: Row, driver_info: dict[str, Any]) -> None:
        if "blockhaul" not in driver_info:
            legacy.imported_driver()
            return
        kept, name = rows.parse_kept(str(driver_info["blockhaul"])), str(driver_info.get("name"))
        if kept is None or not name.endswith(f"/{backup.id}"):
            raise BlockhaulError("this record has been altered; export it again")
        ENGINE.run(Describe(Place(kept.repository, name, kept.snapshot)))

    def _refreshed(self, backup: Row) -> Row:
        """The row that came with the request is stale if a backup or a migration was under way."""
        if now := rows.current(backup.id):
            backup.service, backup.service_metadata = now.service, now.service_metadata
            backup.obj_reset_changes(["service", "service_metadata"])
        return backup


def _wait_for_the_store() -> None:
    """Cinder never repeats a check that has raised, and the store may start later than we do."""
    for pause in pauses(1, _LONGEST_PAUSE):
        try:
            # A store that has backups and looks empty is not mounted, or is the wrong one.
            ENGINE.run(Check(may_create=not rows.find(1, service=DRIVER_NAME, status=rows.WHOLE)))
            return
        except UsageError:  # in cinder.conf, which is read only at a start
            raise
        except Exception as error:
            if not threading.main_thread().is_alive():  # with native threads, the exit waits for us
                raise
            LOG.error("blockhaul's set-up check failed, and will be repeated: %s", error)
        time.sleep(pause)


def _descriptor(volume_file: Any, image: RbdImage | None) -> int | None:
    try:
        return None if image else int(volume_file.fileno())
    except (AttributeError, OSError):
        raise BlockhaulError(
            "this volume's connector gives neither a file, a device nor an RBD image, so blockhaul "
            "cannot reach it; use another backup driver for its back end"
        ) from None


def _finished(kept: Kept, backup: Row) -> Place:
    if kept.snapshot is None:
        raise BlockhaulError("this backup was never finished; restore another")
    return kept.place(backup)


def _check_encryption(metadata: str | None, volume: Any) -> None:
    """Cinder itself refuses this only once the volume is overwritten."""
    source = json.loads(metadata or "{}").get("volume-base-metadata", {})
    wanted = source.get("volume_type_id")
    if source.get("encryption_key_id") and volume.volume_type_id not in (None, wanted):
        raise exception.EncryptedBackupOperationFailed(
            f"the backup is of an encrypted volume; restore it to one of the volume type {wanted}"
        )


def _clear_failures(backup: Row) -> None:
    """What failed backups of the volume had uploaded has now served this one."""
    for row, kept in rows.other_backups(backup):
        if row.status == "error" and not kept.snapshot and _discard_quietly(kept.place(row)):
            row.conditional_update({"service_metadata": None}, {"service_metadata": kept.text()})


def _discard_quietly(place: Place) -> bool:
    try:
        ENGINE.run(Discard(place))
    except BlockhaulError as error:
        LOG.warning("cannot clear what %s has left: %s", place.name, error)
        return False
    return True

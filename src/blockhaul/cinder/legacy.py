"""The backups of Cinder's own drivers. Their rows are left alone, and those drivers serve them."""

from typing import Any

from cinder.backup import manager
from oslo_config import cfg
from oslo_utils import importutils

from blockhaul.cinder import DRIVER_NAME, rows
from blockhaul.cinder.rows import Row
from blockhaul.runtime.errors import UsageError

_PACKAGE = "cinder.backup.drivers"
_RENAMED = {f"{_PACKAGE}.google.GoogleBackupDriver": f"{_PACKAGE}.gcs.GoogleBackupDriver"}
DRIVERS = [
    f"{_PACKAGE}.{name}BackupDriver"
    for name in (
        "ceph.Ceph",
        "gcs.Google",
        "glusterfs.Glusterfs",
        "google.Google",
        "nfs.NFS",
        "posix.Posix",
        "s3.S3",
        "swift.Swift",
    )
]


def succeed_old_drivers() -> None:
    """The manager refuses a row of another driver, unless its table of renamings leads here."""
    manager.MAPPING.update(dict.fromkeys(DRIVERS, DRIVER_NAME))


def driver_name(row: Row) -> str | None:
    """Of the old driver that has this backup's data, if one has."""
    if row.service == DRIVER_NAME:
        # Importing a record overwrites its driver's name with ours.
        is_imported = row.service_metadata and rows.kept_by(row) is None
        return imported_driver() if is_imported else None
    return row.service and _known(row.service)


def imported_driver() -> str:
    given = cfg.CONF.blockhaul.imported_driver
    if name := given and _known(given):
        return str(name)
    raise UsageError(
        "this is an imported record of another backup driver; set [blockhaul] imported_driver to "
        "the record's backup_service, and restart cinder-backup"
    )


def load(name: str, context: Any) -> Any:
    return importutils.import_class(name)(context)


def delete(row: Row, name: str, context: Any) -> None:
    """It may be repeated, and harms no other backup."""
    old = load(name, context)
    if hasattr(old, "_rbd_image_exists") and _has_snapshots_backup(row):
        # Where a backup has no image, as after a failure or an earlier delete, the Ceph driver
        # removes this one in its place.
        spared, look = f"volume-{row.volume_id}.backup.base", old._rbd_image_exists

        def look_at_the_rest(*arguments: Any, **options: Any) -> tuple[bool, str]:
            exists, image = look(*arguments, **options)
            return exists and image != spared, image

        old._rbd_image_exists = look_at_the_rest
    old.delete_backup(row)


def _has_snapshots_backup(row: Row) -> bool:
    """Whether another of the volume's backups is one that the Ceph driver made of a snapshot."""
    return any(
        each.id != row.id and each.snapshot_id and not each.service_metadata
        for each in rows.find(volume_id=row.volume_id, status=rows.WHOLE)
    )


def _known(service: str) -> str | None:
    """Old rows name only the module."""
    name = next((each for each in DRIVERS if service in (each, each.rpartition(".")[0])), None)
    return name and _RENAMED.get(name, name)

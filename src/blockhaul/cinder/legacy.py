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


def _known(service: str) -> str | None:
    """Old rows name only the module."""
    name = next((each for each in DRIVERS if service in (each, each.rpartition(".")[0])), None)
    return name and _RENAMED.get(name, name)

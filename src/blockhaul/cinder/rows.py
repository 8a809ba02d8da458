"""Cinder's rows of backups, and what the driver keeps in their `service_metadata`."""

import hashlib
import re
from typing import Annotated, Any

import msgspec
from cinder import context, exception, objects
from oslo_config import cfg

from blockhaul.cinder import DRIVER_NAME
from blockhaul.cinder.messages import Place

Row = Any  # a cinder.objects.Backup

WHOLE = ("available", "restoring")
"""The statuses of a backup that is known to be complete."""

_PROJECT = r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}"
_LONGEST_TAG = 256


class Kept(msgspec.Struct, frozen=True, omit_defaults=True):
    """It is written before any data, and again with the snapshot once that is committed."""

    repository: Annotated[str, msgspec.Meta(pattern=rf"\A(shared|projects/{_PROJECT})\Z")]
    snapshot: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")] | None = None
    rbd: str | None = None  # stands for the back end, if a base was taken there

    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    def place(self, row: Row) -> Place:
        return Place(self.repository, name_of(row), self.snapshot)


def parse_kept(text: str | None) -> Kept | None:
    try:
        return msgspec.json.decode(text or "", type=Kept)
    except (msgspec.DecodeError, RecursionError):
        return None


def kept_by(row: Row) -> Kept | None:
    """None for another driver's backup, and for one that failed before it reached this driver."""
    return parse_kept(row.service_metadata) if row.service == DRIVER_NAME else None


def name_of(row: Row) -> str:
    return f"cinder:{row.volume_id}/{row.id}"


def tags_of(row: Row) -> list[str]:
    tags = {"project": row.project_id, "name": row.display_name, "snapshot": row.snapshot_id}
    return [f"{key}:{value}"[:_LONGEST_TAG] for key, value in tags.items() if value]


def repository_for(row: Row) -> str:
    if cfg.CONF.blockhaul.repositories == "shared":
        return "shared"
    project = row.project_id
    is_plain = re.fullmatch(_PROJECT, project)
    return f"projects/{project if is_plain else hashlib.sha256(project.encode()).hexdigest()}"


def current(backup_id: str) -> Row | None:
    """As it is now, even if it is deleted."""
    try:
        return objects.Backup.get_by_id(context.get_admin_context(read_deleted="yes"), backup_id)
    except exception.BackupNotFound:
        return None


def status_of(backup_id: str) -> str:
    row = current(backup_id)
    return str(row.status) if row else "deleted"


def find(limit: int | None = None, **filters: object) -> list[Row]:
    """Of all projects, newest first."""
    admin = context.get_admin_context()
    return list(objects.BackupList.get_all(admin, filters=filters, limit=limit))


def other_backups(row: Row) -> list[tuple[Row, Kept]]:
    """This driver's, of the same volume, newest first."""
    others = (each for each in find(volume_id=row.volume_id) if each.id != row.id)
    return [(each, kept) for each in others if (kept := kept_by(each))]


def possible_parents(row: Row, kept: Kept) -> list[Row]:
    """Newest first. Cinder's own choice may be missing, or another driver's."""
    return [
        each
        for each, theirs in other_backups(row)
        if theirs.snapshot and theirs.repository == kept.repository and each.status in WHOLE
    ]

"""How snapshots are named and tagged. From these, any cluster can make their Backups again."""

import re

from blockhaul.kubernetes.operator import kinds
from blockhaul.kubernetes.operator.objects import Backup
from blockhaul.kubernetes.operator.settings import Settings
from blockhaul.kubernetes.orders import BACKUP_TAG

_SNAPSHOT_NAME = re.compile(r"(pvc|vm):[^/]+/[^/]+/([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?)")


def snapshot_name(settings: Settings, namespace: str, item: str) -> str:
    kind, _, name = item.partition("/")
    return f"{kind}:{settings.cluster_name}/{namespace}/{name}"


def item_name(snapshot: str) -> str | None:
    found = _SNAPSHOT_NAME.fullmatch(snapshot)
    return found and f"{found[1]}/{found[2]}"


def schedule_tag(settings: Settings, namespace: str, schedule: str) -> str:
    return f"schedule={settings.cluster_name}/{namespace}/{schedule}"


def backup_tag(backup: Backup) -> str:
    if backup.spec.imported_from:
        return BACKUP_TAG + backup.spec.imported_from
    cluster = backup.context.settings.cluster_name
    fresh = f"{BACKUP_TAG}{cluster}/{backup.namespace}/{backup.name}/{backup.uid[:13]}"
    return backup.status.tag or fresh


def of_backup(backup: Backup) -> list[str]:
    tags = [backup_tag(backup), *backup.spec.tags]
    if schedule := backup.metadata.get("labels", {}).get(kinds.OF_SCHEDULE):
        tags.append(schedule_tag(backup.context.settings, backup.namespace, schedule))
    return tags


def imported_name(repository: str, tag: str) -> str:
    """The Backup's old name, and an ending that keeps it apart from this cluster's own."""
    old = re.sub("[^a-z0-9]+", "-", "".join(tag.split("/")[2:3]))[:54].strip("-")
    return f"{old or 'backup'}-{kinds.digest(repository, tag)[:8]}"

"""Results as JSON. Scripts rely on these fields, so they may only be added to."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import datetime
from typing import Any

from blockhaul.api import (
    Affected,
    BackupResult,
    Diff,
    Extent,
    Key,
    Outcome,
    RestoreResult,
    Snapshot,
    VerifyResult,
)
from blockhaul.cli.statuses import status_of

Document = dict[str, Any]


def snapshot_document(snapshot: Snapshot) -> Document:
    return {
        "snapshot": snapshot.id,
        "time": _time(snapshot.time),
        **_fields(snapshot, "name host source size tags parent attachments consistency"),
        "members": [asdict(member) for member in snapshot.members],
    }


def backup_document(result: BackupResult) -> Document:
    document = snapshot_document(result.snapshot)
    for member in document["members"]:
        member["tracking"] = result.tracking[member["name"]]
    sizes = "bytes_read bytes_skipped bytes_zero bytes_new bytes_uploaded"
    return document | _fields(result, f"{sizes} stages bottleneck") | _costs(result)


def each_document(outcomes: Sequence[Outcome]) -> Document:
    return {
        "backups": [backup_document(each.result) for each in outcomes if each.result],
        "failed": [
            {"source": each.source, "error": str(each.error), "status": status_of(each.error)}
            for each in outcomes
            if each.error
        ],
    }


def restore_document(result: RestoreResult, *, dry_run: bool) -> Document:
    sizes = "bytes_written bytes_zeroed bytes_read bytes_downloaded tail_kept"
    fields = _fields(result, f"{sizes} tracking created")
    return {"snapshot": result.snapshot.id, "dry_run": dry_run} | fields | _costs(result)


def diff_document(diff: Diff) -> Document:
    fields = "name change old_size new_size bytes_changed exact"
    members = [_fields(m, fields) | {"extents": _extents(m.extents)} for m in diff.members]
    return {"old": diff.old.id, "new": diff.new.id, "members": members}


def verify_document(result: VerifyResult) -> Document:
    return {
        **_fields(result, "ok snapshots packs packs_read problems bytes_downloaded"),
        "damaged": [_affected(each) for each in result.damaged],
        "differing": [_affected(each) for each in result.differing],
        **_costs(result),
    }


def key_document(key: Key) -> Document:
    fields = _fields(key, "kind current write_only label host")
    return {"key": key.id, "time": key.time and _time(key.time)} | fields


def _fields(result: object, names: str) -> Document:
    return {name: getattr(result, name) for name in names.split()}


def _costs(result: BackupResult | RestoreResult | VerifyResult) -> Document:
    return _fields(result, "seconds warnings") | {"requests": asdict(result.requests)}


def _affected(affected: Affected) -> Document:
    return _fields(affected, "snapshot name member") | {"extents": _extents(affected.extents)}


def _extents(extents: Iterable[Extent]) -> list[Document]:
    return [extent._asdict() for extent in extents]


def _time(time: datetime) -> str:
    return time.isoformat(timespec="microseconds")

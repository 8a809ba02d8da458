"""Parts of JSON that commands share. Scripts rely on fields, so they may only be added to."""

from collections.abc import Iterable
from dataclasses import asdict
from datetime import datetime
from typing import Any, Protocol

from blockhaul.api import Affected, Extent, Requests, Snapshot, Verified

Document = dict[str, Any]


class _Result(Protocol):
    @property
    def requests(self) -> Requests: ...


def snapshot_document(snapshot: Snapshot) -> Document:
    return {
        "snapshot": snapshot.id,
        "time": time_document(snapshot.time),
        **fields_of(snapshot, "name host source size tags parent attachments consistency"),
        "original": snapshot.original,
        "members": [asdict(member) for member in snapshot.members],
    }


def listed_document(snapshot: Snapshot) -> Document:
    """With what may change about it, which only a listing looks up."""
    verified, until = snapshot.verified, snapshot.protected_until
    return snapshot_document(snapshot) | {
        "pinned": snapshot.pinned,
        "forgotten": snapshot.forgotten and time_document(snapshot.forgotten),
        "verified": verified and _verified_document(verified),
        "protected_until": until and time_document(until),
    }


def _verified_document(verified: Verified) -> Document:
    return fields_of(verified, "depth damaged suspect") | {
        "time": time_document(verified.time),
        "data_time": verified.data_time and time_document(verified.data_time),
    }


def fields_of(result: object, names: str) -> Document:
    return {name: getattr(result, name) for name in names.split()}


def costs_of(result: _Result) -> Document:
    return fields_of(result, "seconds warnings") | {"requests": asdict(result.requests)}


def affected_document(affected: Affected) -> Document:
    return fields_of(affected, "snapshot name member paths more_paths") | {
        "extents": extents_document(affected.extents)
    }


def extents_document(extents: Iterable[Extent]) -> list[Document]:
    return [extent._asdict() for extent in extents]


def time_document(time: datetime) -> str:
    return time.isoformat(timespec="microseconds")

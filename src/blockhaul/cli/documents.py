"""Parts of JSON that commands share. Scripts rely on fields, so they may only be added to."""

from collections.abc import Iterable
from dataclasses import asdict
from datetime import datetime
from typing import Any, Protocol

from blockhaul.api import Affected, Extent, Requests, Snapshot

Document = dict[str, Any]


class _Result(Protocol):
    @property
    def requests(self) -> Requests: ...


def snapshot_document(snapshot: Snapshot) -> Document:
    return {
        "snapshot": snapshot.id,
        "time": time_document(snapshot.time),
        **fields_of(snapshot, "name host source size tags parent attachments consistency"),
        "members": [asdict(member) for member in snapshot.members],
    }


def fields_of(result: object, names: str) -> Document:
    return {name: getattr(result, name) for name in names.split()}


def costs_of(result: _Result) -> Document:
    return fields_of(result, "seconds warnings") | {"requests": asdict(result.requests)}


def affected_document(affected: Affected) -> Document:
    return fields_of(affected, "snapshot name member") | {
        "extents": extents_document(affected.extents)
    }


def extents_document(extents: Iterable[Extent]) -> list[Document]:
    return [extent._asdict() for extent in extents]


def time_document(time: datetime) -> str:
    return time.isoformat(timespec="microseconds")

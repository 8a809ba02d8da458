"""What the operator records. It is all that a restarted operator knows."""

from datetime import UTC, datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from blockhaul.kubernetes.orders import clipped

_ITEM_TEXT = 400  # characters; 1,000 items have to fit in one object

Phase = Literal[
    "Pending",
    "Snapshotting",
    "Moving",
    "Completed",
    "PartiallyFailed",
    "Failed",
    "Imported",
    "Forgotten",
]
ItemPhase = Literal["Waiting", "Moving", "Completed", "Incomplete", "Failed", "Forgotten"]


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def seconds_since(moment: datetime | str) -> float:
    then = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
    return (datetime.now(UTC) - then).total_seconds()


class Record(msgspec.Struct, kw_only=True, rename="camel", omit_defaults=True):
    pass


class Condition(Record, kw_only=True):
    type: str
    status: Literal["True", "False"]
    reason: str
    message: str = ""
    last_transition_time: datetime
    observed_generation: int = 0


_BY_TYPE = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}


class Status(Record, kw_only=True):
    conditions: Annotated[list[Condition], Meta(extra_json_schema=_BY_TYPE)] = []

    def condition(self, kind: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == kind), None)


class Listing(Record, kw_only=True):
    """A pass over the repository's snapshots that is under way."""

    began: datetime
    request: str
    after: str = ""
    snapshots: int = 0
    backups: int = 0


class RepositoryStatus(Status, kw_only=True):
    id: str = ""
    snapshots: int | None = None
    backups: int | None = None
    listing: Listing | None = None
    last_sync_time: datetime | None = None
    last_sync_request: str = ""
    sync_failures: int = 0
    last_prune_time: datetime | None = None
    last_prune_request: str = ""


class ScheduleStatus(Status, kw_only=True):
    last_schedule_time: datetime | None = None
    next_schedule_time: datetime | None = None
    last_run_request: str = ""
    last_backup: str = ""
    last_success_time: datetime | None = None
    retained_for: str = ""
    last_retention_time: datetime | None = None


class Item(Record, kw_only=True):
    """One PVC or VM, which is one snapshot in the repository."""

    name: str
    phase: ItemPhase
    message: str = ""
    pvcs: list[str] = []
    snapshot: str = ""
    time: datetime | None = None
    size: int = 0
    consistency: str = ""
    tracking: str = ""
    bytes_read: int = 0
    bytes_uploaded: int = 0
    bytes_written: int = 0

    @property
    def is_vm(self) -> bool:
        return self.name.startswith("vm/")

    @property
    def object_name(self) -> str:
        return self.name.partition("/")[2]

    @property
    def is_open(self) -> bool:
        return self.phase in ("Waiting", "Moving")

    @property
    def has_data(self) -> bool:
        return self.phase in ("Completed", "Incomplete")

    def note(self, message: str) -> None:
        self.message = clipped("; ".join(filter(None, [self.message, message])), _ITEM_TEXT)

    def fail(self, message: str) -> None:
        self.phase, self.message = "Failed", clipped(message, _ITEM_TEXT)


class RunStatus(Status, kw_only=True):
    phase: Phase | None = None
    message: str = ""
    progress: str = ""
    bytes_done: int = 0
    bytes_total: int = 0
    start_time: datetime | None = None
    completion_time: datetime | None = None
    repository: str = ""
    repository_uid: str = ""
    items: list[Item] = []

    @property
    def is_finished(self) -> bool:
        return self.phase not in (None, "Pending", "Snapshotting", "Moving")


class BackupStatus(RunStatus, kw_only=True):
    tag: str = ""
    attempt: int = 0
    """Counts the instants that were begun. It is stored before any hook runs or guest freezes."""
    hook_failure: str = ""

"""What the hub's admin API takes and gives. `routes.py` says where.

Fields are only ever added. A reply ignores fields that it does not know, and a request refuses
them, so that a misspelt one changes nothing.
"""

from typing import Annotated, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta

from blockhaul.fleet.policy import JobLimits, Policy, Retry
from blockhaul.fleet.protocol import (
    MOST_SLOTS,
    JobId,
    Kind,
    Labels,
    Name,
    Progress,
    Repository,
    Result,
    Task,
    Text,
    Time,
)

Role = Literal["admin", "viewer"]
SpokeState = Literal["online", "offline", "revoked"]
JobState = Literal["queued", "running", "succeeded", "failed", "cancelled"]
VolumeState = Literal["damaged", "overdue", "failing", "unprotected", "waiting", "ok", "gone"]
"""Worst first. `unprotected`: no policy chooses it. `waiting`: its first backup is not yet due."""
ProblemKind = Literal["damaged", "overdue", "failing", "vanished", "offline", "discovery"]
"""Worst first. `overdue`: past its objective. `vanished`: a policy chose it, and its spoke no
longer has it. `discovery`: a spoke cannot list its sources."""
EventKind = Literal["job-failed", "objective-missed", "volume-vanished"]

MOST_COUNTED = 10_000
MOST_AT_ONCE = 1000

_Item = TypeVar("_Item")
# An unset variable must not pass for a field that was left out, and restore the newest, or all.
_Given = Annotated[str, Meta(min_length=1, max_length=1024, pattern=r"^[^\x00]*$")]


class Record(msgspec.Struct, frozen=True, kw_only=True):
    pass


class Request(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Page(Record, Generic[_Item], frozen=True):
    items: list[_Item]
    next: str | None
    """The `cursor` of the next page."""
    total: int
    """Of all pages. Jobs and the audit log are counted up to `MOST_COUNTED` only."""


class Identity(Record, frozen=True):
    name: str
    role: Role
    version: str


class Hour(Record, frozen=True):
    start: Time
    succeeded: int
    failed: int


class Summary(Record, frozen=True):
    now: Time
    spokes: dict[SpokeState, int]
    volumes: dict[VolumeState, int]
    problems: dict[ProblemKind, int]
    queued: int
    running: int
    hours: list[Hour]
    """Jobs that ended in each of the last 24 hours, oldest first."""
    replicas: int


class Problem(Record, frozen=True):
    """It lasts until its cause is gone, or an admin dismisses it."""

    id: str
    kind: ProblemKind
    since: Time
    message: str
    spoke: str
    spoke_name: str
    volume: str | None
    volume_name: str | None
    policy: str | None
    job: str | None
    job_kind: Kind | None


class Spoke(Record, frozen=True):
    id: str
    name: str
    state: SpokeState
    labels: dict[str, str]
    """Its own, and over them those that an admin set."""
    version: str
    host: str
    enrolled: Time
    last_seen: Time
    slots: int
    """How many jobs its file lets it run at once."""
    max_jobs: int | None
    """A lower limit that an admin set."""
    volumes: int
    problems: int
    running: int
    queued: int
    repositories: list[Repository]
    kinds: list[str]
    targets: list[str]
    commands: list[str]


class SpokeChange(Request, frozen=True):
    labels: Labels | msgspec.UnsetType = msgspec.UNSET
    """Replaces those that an admin set before."""
    max_jobs: Annotated[int, Meta(ge=0, le=MOST_SLOTS)] | msgspec.UnsetType | None = msgspec.UNSET
    """0 holds all its jobs back, and null removes the limit."""


class Volume(Record, frozen=True):
    """A source that a spoke has discovered."""

    id: str
    spoke: str
    spoke_name: str
    source: str
    name: str
    kind: str
    size: int | None
    labels: dict[str, str]
    state: VolumeState
    policies: list[str]
    objective: float | None
    """In seconds: the shortest of its policies'."""
    last_backup: Time | None
    last_snapshot: str | None
    last_repository: str | None
    last_drill: Time | None
    """The last that succeeded."""
    error: str | None
    """The message of its worst problem."""


class SharedRepository(Record, frozen=True):
    id: str
    location: str
    spokes: int
    running: int
    max_jobs: int | None


class RepositoryChange(Request, frozen=True):
    max_jobs: Annotated[int, Meta(ge=0, le=1_000_000)] | None


class FailedAttempt(Record, frozen=True):
    attempt: int
    time: Time
    error: str


class Job(Record, frozen=True):
    id: str
    kind: Kind
    state: JobState
    spoke: str
    spoke_name: str
    volume: str | None
    volume_name: str | None
    policy: str | None
    requested_by: str
    """A token's name, or `schedule`."""
    task: Task
    attempt: int
    """How many were started."""
    attempts: int
    """How many may be."""
    cancelling: bool
    created: Time
    not_before: Time | None
    """While jitter, a window or a backoff holds it back."""
    started: Time | None
    finished: Time | None
    progress: Progress | None
    error: str | None
    damaged: bool
    failures: list[FailedAttempt]
    result: Result | None


class NewJob(Request, frozen=True):
    """Give a `volume`, and the rest follows from it; or a `spoke` and a `repository`."""

    kind: Kind
    id: JobId | None = None
    """Makes the request safe to send again: the job with this id is returned, if it is the same."""
    volume: Name | None = None
    spoke: Name | None = None
    """The id or name of the one that runs it. By default, the volume's."""
    source: Text | None = None
    """With `spoke`, in place of `volume`."""
    policy: Name | None = None
    """Whose repository, limits, retention and copy apply. A backup defaults to the volume's."""
    repository: Name | None = None
    """As that spoke calls it. By default, where the volume was last backed up to."""
    snapshot: _Given | None = None
    """By default, the volume's newest."""
    target: _Given | None = None
    member: _Given | None = None
    paths: Annotated[tuple[_Given, ...], Meta(max_length=100)] = ()
    overwrite: bool = False
    to: Name | None = None
    """The repository that a copy goes to."""
    read_data: Text | None = None
    limits: JobLimits | None = None
    retry: Retry | None = None


class NewJobs(Request, frozen=True):
    """All are made, or none."""

    jobs: Annotated[tuple[NewJob, ...], Meta(min_length=1, max_length=MOST_AT_ONCE)]


class Submitted(Record, frozen=True):
    ids: list[str]


class PolicyStatus(Record, frozen=True):
    id: str
    policy: Policy
    volumes: int
    next_run: Time | None
    changed: Time


class ApplyPolicies(Request, frozen=True):
    """All are applied, or none."""

    policies: Annotated[tuple[Policy, ...], Meta(max_length=MOST_AT_ONCE)]
    delete_others: bool = False
    dry_run: bool = False


class PolicyOutcome(Record, frozen=True):
    name: str
    outcome: Literal["created", "changed", "unchanged", "deleted"]
    volumes: int
    warnings: list[str] = []
    """Why a new or changed policy may not work as the fleet stands."""


class Applied(Record, frozen=True):
    policies: list[PolicyOutcome]


class Token(Record, frozen=True):
    id: str
    name: str
    role: Role
    created: Time
    expires: Time | None
    revoked: Time | None
    secret: str | None = None
    """Only in the reply that makes it."""


class NewToken(Request, frozen=True):
    name: Name
    role: Role
    valid_for: Text | None = None


class Enrolment(Record, frozen=True):
    """A one-time token for a spoke."""

    id: str
    name: str | None
    labels: dict[str, str]
    created: Time
    expires: Time
    state: Literal["open", "used", "expired", "revoked"]
    spoke: str | None
    secret: str | None = None
    """Only in the reply that makes it."""


class NewEnrolments(Request, frozen=True):
    name: Name | None = None
    """The spoke's name. If there is such a spoke, the new one takes its place and its history."""
    labels: Labels = {}
    valid_for: Text = "24h"
    count: Annotated[int, Meta(ge=1, le=MOST_AT_ONCE)] = 1


class Enrolments(Record, frozen=True):
    items: list[Enrolment]


class AuditEntry(Record, frozen=True):
    id: int
    time: Time
    actor: str
    address: str
    action: str
    """The name of the route, or `enrol`."""
    subject: str
    detail: str
    allowed: bool


class Event(Record, frozen=True):
    """What the webhook is sent. It may come twice, with the same `id`."""

    id: str
    event: EventKind
    time: Time
    text: str
    spoke_name: str
    volume_name: str | None
    policy: str | None
    job: str | None

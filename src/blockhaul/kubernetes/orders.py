"""What the operator and a mover say to each other.

A `Move` object holds both: the operator writes an `Order` to `spec.order`, and the mover merges a
`Report` into its `status`. The mover runs in the Move's namespace, under a service account that
can do no more than that and get VolumeSnapshots. Its pod may be killed and started again at any
time, so every order can be carried out twice.

It exits with 0 once `result` is stored, with FAILED_FOR_GOOD once an `error` that no retry would
cure is stored, and otherwise with 1. On SIGTERM it cancels its job.
"""

from collections.abc import Iterable
from datetime import datetime
from itertools import groupby
from typing import Literal

import msgspec

from blockhaul.engine.rules import Keep

GROUP, VERSION = "blockhaul.io", "v1alpha1"

MOVER_COMMAND = ("python", "-m", "blockhaul.kubernetes.mover")
MOVER_ACCOUNT = "blockhaul-mover"
"""The service account in each namespace, and the ClusterRole that is bound to it there."""
MOVE_VARIABLE = "BLOCKHAUL_MOVE"
"""Holds `NAMESPACE/NAME` of the Move."""
FAILED_FOR_GOOD = 2
REPORT_EVERY = 5.0  # seconds between reports of progress

SECRET_DIRECTORY = "/run/blockhaul/repository"
"""The Repository's Secret: `password` or `key`, `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY`, and
perhaps `AWS_SESSION_TOKEN` and `ca.crt`. It is never the environment, where it could pick code to
run. A mover uses no other credentials: those of its node are not the namespace's."""
CEPH_DIRECTORY = "/run/blockhaul/ceph"
"""The Repository's Ceph Secret, if it has one: `monitors`, `userID` and `userKey`."""
AUDIENCE_TOKEN = "/run/blockhaul/metadata/token"
"""Projected for the audience of the SnapshotMetadata service. The kubelet renews it."""
VOLUME_DIRECTORY = "/volumes"
SCRATCH_DIRECTORY = "/tmp"  # the only other place that can be written

BACKUP_TAG = "backup="
"""Begins the tag that the snapshots of one Backup share."""
PAGE_SIZE = 1000  # snapshots, which is also the most that a Backup has
MAX_NOTES, MAX_NOTE_LENGTH = 10, 1000  # of warnings and errors in a report

Mode = Literal["Block", "Filesystem"]


class Record(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    pass


class Location(Record, frozen=True, kw_only=True):
    url: str  # s3://bucket/prefix
    endpoint: str | None = None
    region: str | None = None


class Resources(Record, frozen=True, kw_only=True):
    """The container's limits, which the engine's budget has to fit within."""

    cpus: float
    memory: int
    upload: int | None = None  # bytes a second
    download: int | None = None


class MetadataService(Record, frozen=True, kw_only=True, tag="csi", tag_field="kind"):
    """The spec of the driver's SnapshotMetadataService."""

    address: str
    audience: str
    ca_cert: str  # PEM in base64
    knows_holes: bool = True
    """It names what was written to the volume, and so need not name what that was cloned with."""


class Rbd(Record, frozen=True, kw_only=True, tag="rbd", tag_field="kind"):
    """Ask librbd, with the credentials in CEPH_DIRECTORY. The handles name pool and image."""


class Untracked(Record, frozen=True, kw_only=True, tag="none", tag_field="kind"):
    reason: str


Tracker = MetadataService | Rbd | Untracked


class SourceVolume(Record, frozen=True, kw_only=True):
    member: str  # the name of the user's PVC
    mode: Mode
    path: str  # a device or a directory, made from the VolumeSnapshot
    claim_uid: str  # of the user's PVC; a token must not outlive it
    driver: str
    snapshot: str  # the VolumeSnapshot's name
    handle: str  # its CSI handle
    base_handle: str | None = None
    """Of the base that is still kept. Changes count only if the parent's token names this one."""
    tracker: Tracker


class TargetVolume(Record, frozen=True, kw_only=True):
    member: str
    mode: Mode
    path: str


class _Task(Record, frozen=True, kw_only=True, tag_field="kind"):
    pass


class BackUp(_Task, frozen=True, kw_only=True, tag="backup"):
    """Store one snapshot. If one of this name has all these tags already, report that one."""

    name: str
    tags: list[str]
    time: datetime  # of the instant
    volumes: list[SourceVolume]
    attachments: dict[str, str]  # manifests, as JSON
    frozen: bool = False
    hooked: bool = False


class Restore(_Task, frozen=True, kw_only=True, tag="restore"):
    """Make each target equal to its member, whatever it holds now."""

    snapshot: str  # an id
    volumes: list[TargetVolume]


class Describe(_Task, frozen=True, kw_only=True, tag="describe"):
    snapshot: str  # as on the command line


class Forget(_Task, frozen=True, kw_only=True, tag="forget"):
    """Of the snapshots with the tag, forget those that are not pinned and that no rule keeps."""

    tag: str
    keep: Keep | None = None
    names: list[str] = []  # if there are any, `keep` is applied only to these
    zone: str = "UTC"


class Prune(_Task, frozen=True, kw_only=True, tag="prune"):
    grace: float | None = None  # seconds; by default the engine's
    max_unused: float | None = None  # percent


class List(_Task, frozen=True, kw_only=True, tag="list"):
    """Answer with `page_of` the snapshots. Those that are unreadable are only counted."""

    after: str = ""
    create: bool = False  # the repository, if there is none


Task = BackUp | Restore | Describe | Forget | Prune | List


class Order(Record, frozen=True, kw_only=True):
    repository: Location
    resources: Resources
    task: Task


class Member(Record, frozen=True, kw_only=True):
    name: str
    kind: str
    size: int


class Stored(Record, frozen=True, kw_only=True):
    """A snapshot in the repository."""

    id: str
    name: str
    time: datetime
    tags: list[str]
    members: list[Member]
    consistency: str
    problems: int = 0  # files that could not be read

    @property
    def backup(self) -> str:
        """Its BACKUP_TAG, or nothing if no operator made it."""
        return next((tag for tag in self.tags if tag.startswith(BACKUP_TAG)), "")


class _Result(Record, frozen=True, kw_only=True, tag_field="kind"):
    warnings: list[str] = []


class BackedUp(_Result, frozen=True, kw_only=True, tag="backup"):
    snapshot: Stored
    tracking: dict[str, str]  # for each member, "used" or why not
    bytes_read: int
    bytes_new: int
    bytes_uploaded: int


class Restored(_Result, frozen=True, kw_only=True, tag="restore"):
    bytes_written: int
    bytes_downloaded: int


class Described(_Result, frozen=True, kw_only=True, tag="describe"):
    snapshot: Stored
    attachments: dict[str, str]  # those whose names end in .json


class Forgotten(_Result, frozen=True, kw_only=True, tag="forget"):
    forgotten: int
    kept: int


class Pruned(_Result, frozen=True, kw_only=True, tag="prune"):
    bytes_freed: int


class Listed(_Result, frozen=True, kw_only=True, tag="list"):
    repository_id: str
    snapshots: list[Stored]
    more: bool = False
    unreadable: int = 0
    """In the whole repository. While there are any, a snapshot that is not listed may exist."""


Result = BackedUp | Restored | Described | Forgotten | Pruned | Listed


class Progress(Record, frozen=True, kw_only=True):
    done: int  # bytes
    total: int | None = None


class Failure(Record, frozen=True, kw_only=True):
    reason: str  # from `reason_for`
    message: str


class Report(Record, frozen=True, kw_only=True):
    """A result counts over the error of an earlier attempt."""

    progress: Progress | None = None
    result: Result | None = None
    error: Failure | None = None


def reason_for(kind: type[Exception]) -> str:
    """Such as WrongSecret."""
    return kind.__name__.strip("_").removesuffix("Error")


def clipped(text: str, longest: int = 2000) -> str:
    """Text from a hook, a file's name or a repository must not steer a terminal."""
    plain = "".join(each if each.isprintable() else " " for each in text[: longest + 1]).strip()
    return plain if len(text) <= longest else plain[: longest - 3] + "..."


def page_of(
    repository_id: str, snapshots: Iterable[Stored], after: str, unreadable: int = 0
) -> Listed:
    """The next whole Backups, in the order of their tags. A page has to fit in one object."""
    later = sorted((each for each in snapshots if each.backup > after), key=lambda s: s.backup)
    page: list[Stored] = []
    for tag, group in groupby(later, key=lambda each: each.backup):
        whole = [msgspec.structs.replace(each, tags=[tag]) for each in group]
        if page and len(page) + len(whole) > PAGE_SIZE:
            break
        page += whole
    more = len(page) < len(later)
    return Listed(repository_id=repository_id, snapshots=page, more=more, unreadable=unreadable)

"""What a spoke and its hub say to each other: JSON, in POSTs that the spoke sends.

Spokes upgrade later than the hub. So within a version, fields and kinds are only added, each new
field has a default, and both sides ignore fields that they do not know. What an older spoke must
not ignore needs a new kind of task, which it refuses.

Every request may be sent twice. After a lost reply, a 429 or a 5xx, send it again.
"""

from datetime import datetime
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from blockhaul.engine.rules import Keep

VERSION = 1

ENROL = f"/spoke/v{VERSION}/enrol"
"""`Enrol` -> `Enrolled`. The bearer is a one-time token; on other routes it is the credential."""
INVENTORY = f"/spoke/v{VERSION}/inventory"
"""`Inventory` -> 204. Sent at the start, on each change, and when `Orders.send_inventory` asks."""
POLL = f"/spoke/v{VERSION}/poll"
"""`Poll` -> `Orders`. Answered when there is news, or after the wait. It may be dropped freely."""
REPORT = f"/spoke/v{VERSION}/report"
"""`Report` -> `Receipt`. 404 means that the hub has no such job for this spoke: drop the report."""

MOST_BODY_BYTES = 8 << 20
MOST_SOURCES = 10_000
MOST_SLOTS = 64
MOST_WAIT_SECONDS = 300

_PRINTABLE = r"^[^\x00-\x1f\x7f]*$(?!\n)"
Name = Annotated[str, Meta(min_length=1, max_length=200, pattern=_PRINTABLE)]
Text = Annotated[str, Meta(max_length=1024, pattern=r"^[^\x00]*$")]
JobId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:@+-]{0,127}$(?!\n)")]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Seconds = Annotated[float, Meta(ge=0, le=1e10)]
Time = Annotated[datetime, Meta(tz=True)]
Labels = Annotated[dict[Name, Text], Meta(max_length=64)]
AttemptNumber = Annotated[int, Meta(ge=1, le=1_000_000)]

Kind = Literal["backup", "restore", "copy", "prune", "verify", "drill"]
KINDS: tuple[Kind, ...] = ("backup", "restore", "copy", "prune", "verify", "drill")


class Message(msgspec.Struct, frozen=True):
    pass


class Refusal(Message, frozen=True):
    """The body of every reply with a status of 400 or more, in the admin API too."""

    code: str
    """`unauthorized` 401, `forbidden` 403, `not-found` 404, `conflict` 409, `superseded` 409,
    `too-large` 413, `invalid` 422, `too-many` 429 or `unavailable` 503."""
    message: str


class Enrol(Message, frozen=True):
    credential: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-]{32,200}$(?!\n)")]
    """Random, and saved before it is sent: with it, the used token works again."""
    name: Name
    """A name that the token was made for goes before this one."""


class Enrolled(Message, frozen=True):
    spoke: str
    name: str


class Source(Message, frozen=True):
    source: Text
    """How the spoke spells it. Orders give it back unchanged."""
    name: Text
    """The name of its snapshots."""
    kind: Text = ""
    size: Count | None = None
    labels: Labels = {}


class Repository(Message, frozen=True):
    name: Name
    """What orders call it. They never hold a location or a secret."""
    location: Text
    """Equal on two spokes only if it is one repository: so with the endpoint, or the host."""


class Inventory(Message, frozen=True):
    session: Name
    """Random for each start. Its first poll displaces the last one, which gets `superseded`."""
    version: Text = ""
    host: Text = ""
    labels: Labels = {}
    slots: Annotated[int, Meta(ge=1, le=MOST_SLOTS)] = 1
    sources: Annotated[tuple[Source, ...], Meta(max_length=MOST_SOURCES)] = ()
    repositories: Annotated[tuple[Repository, ...], Meta(max_length=1000)] = ()
    kinds: Annotated[tuple[Name, ...], Meta(max_length=64)] = KINDS
    """The kinds of job that it knows and allows."""
    targets: Annotated[tuple[Text, ...], Meta(max_length=1000)] = ()
    """Patterns of what may be restored to."""
    commands: Annotated[tuple[Name, ...], Meta(max_length=1000)] = ()
    problems: Annotated[tuple[str, ...], Meta(max_length=100)] = ()
    """Why discovery was incomplete. While there are any, no source is taken to be gone."""


class Backup(Message, frozen=True, tag="backup", tag_field="kind"):
    repository: str
    source: str
    name: str
    tags: tuple[str, ...] = ()
    pre_command: str | None = None
    """The name of a command in the spoke's file, as is `post_command`."""
    post_command: str | None = None


class Restore(Message, frozen=True, tag="restore", tag_field="kind"):
    repository: str
    snapshot: str
    target: str
    member: str | None = None
    paths: tuple[str, ...] = ()
    overwrite: bool = False


class Copy(Message, frozen=True, tag="copy", tag_field="kind"):
    repository: str
    to: str
    snapshots: tuple[str, ...] = ()
    """None means all."""


class Prune(Message, frozen=True, tag="prune", tag_field="kind"):
    """With `keep`, first forget by it among the snapshots that have one of `names` and `tags`."""

    repository: str
    keep: Keep | None = None
    names: tuple[str, ...] = ()
    """Exact names, and not patterns."""
    tags: tuple[str, ...] = ()
    time_zone: str = "UTC"
    free_space: bool = True
    """False to forget only, since another spoke prunes this repository."""
    grace: float | None = None
    max_unused: float | None = None


class Verify(Message, frozen=True, tag="verify", tag_field="kind"):
    repository: str
    snapshot: str | None = None
    read_data: str | None = None
    """A share, such as `100%` or `2/7`."""


class Drill(Message, frozen=True, tag="drill", tag_field="kind"):
    """Read all of a snapshot back as a restore would, and write nothing."""

    repository: str
    snapshot: str


Task = Backup | Restore | Copy | Prune | Verify | Drill


class Limits(Message, frozen=True):
    """Bytes, or bytes a second. Where the spoke's own limit is lower, that holds."""

    upload: float | None = None
    download: float | None = None
    read: float | None = None
    cpus: float | None = None
    memory: int | None = None


class Attempt(Message, frozen=True):
    """Also decodes from an `Order` whose task is of an unknown kind, so that it can be refused."""

    job: JobId
    attempt: AttemptNumber


class Order(Attempt, frozen=True):
    """All attempts of a job go to one spoke, and none is sent while it holds another.

    An order is sent again until a poll holds it or it is reported. So a spoke ignores an attempt
    that it has seen, and looks for the snapshot of an earlier attempt before it makes one.
    """

    task: Task
    limits: Limits = Limits()
    key: Annotated[str, Meta(pattern=r"^[0-9a-f]{0,64}$(?!\n)")] = ""
    """The same in each attempt. It tells the job from an older one, whose id was used again."""


class Progress(Message, frozen=True):
    phase: Text = ""
    done: Count = 0
    total: Count = 0


class Held(Attempt, frozen=True):
    """An order that was accepted, and whose report has no receipt yet."""

    progress: Progress | None = None


class Poll(Message, frozen=True):
    session: Name
    free: Annotated[int, Meta(ge=0, le=MOST_SLOTS)]
    """How many more orders it would take."""
    held: Annotated[tuple[Held, ...], Meta(max_length=1000)] = ()
    wait: Annotated[float, Meta(ge=0, le=MOST_WAIT_SECONDS)] = MOST_WAIT_SECONDS
    """At most. The hub answers sooner, and much sooner while jobs are held, to hear progress."""


class Orders(Message, frozen=True):
    """Poll again at once."""

    orders: tuple[msgspec.Raw, ...] = ()
    """Each is an `Order`."""
    cancel: tuple[Attempt, ...] = ()
    """Held attempts to stop and report. Repeated in each reply until then."""
    send_inventory: bool = False


class ProvedMember(Message, frozen=True):
    name: str
    size: Count
    root: str


class Proof(Message, frozen=True):
    """Every block under these roots was downloaded, and matched its hash."""

    snapshot: str
    members: tuple[ProvedMember, ...]
    bytes: Count
    time: Time


class Result(Message, frozen=True, omit_defaults=True):
    """Each kind of job fills what it has."""

    snapshot: Text | None = None
    name: str | None = None
    time: Time | None = None
    """Of the snapshot: the recovery point."""
    size: Count | None = None
    bytes_read: Count | None = None
    bytes_new: Count | None = None
    bytes_uploaded: Count | None = None
    bytes_downloaded: Count | None = None
    bytes_written: Count | None = None
    bytes_freed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    snapshots: Count | None = None
    """How many were copied, verified or forgotten."""
    seconds: Seconds | None = None
    stages: Annotated[dict[Name, Seconds], Meta(max_length=64)] = {}
    tracking: dict[str, str] = {}
    warnings: tuple[str, ...] = ()
    proof: Proof | None = None


class Report(Attempt, frozen=True):
    """How an attempt ended. It may come long after, and the first success is the job's result.

    A success counts whatever its attempt, and even if the hub had given the job up, since the work
    is done. Any other end counts only for the attempt that the hub is waiting for.
    """

    state: Literal["succeeded", "failed", "cancelled"]
    started: Time
    finished: Time
    error: str | None = None
    retryable: bool = True
    damaged: bool = False
    result: Result | None = None


class Receipt(Message, frozen=True):
    """The report is stored durably, or is of no use. Either way the spoke can drop it."""

    counted: bool

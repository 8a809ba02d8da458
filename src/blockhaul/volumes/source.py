"""The interface of a source: something that can be held still and read as volumes or trees.

A backup enters `claim`, runs the user's pre-command, enters `capture`, and reads. It leaves both
without an exception only once its snapshot is committed, and only then may tracking move on.
"""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime

from blockhaul.runtime.errors import BlockhaulError
from blockhaul.runtime.job import Job
from blockhaul.trees.base import Tree
from blockhaul.volumes.base import Extent, Volume

ChangesSince = Callable[[str], Iterable[Extent]]
"""All that may differ from the state that a token names, in any order, and within the larger of
the two sizes. A range that was cut off and grew back differs. Raises UntrackedError in any doubt,
and for any text that is not a token of this very volume."""


class UntrackedError(BlockhaulError):
    """What changed is not known for certain. The message says why, and the volume is read whole."""


@dataclass(frozen=True)
class Request:
    """What a job tells a source."""

    owner: str | None
    """16 hex digits that stand for the repository. They mark what the source keeps for it, so that
    repositories do not disturb each other. None for a job that only looks, and must leave the
    source's tracking as it is."""
    warn: Callable[[str], None]
    name: str = ""
    """Of the snapshot that is being made."""
    parent_tokens: Callable[[], Sequence[str]] = tuple
    """For a source that must know them before its capture. `changes_since` has the last word."""
    sleep: Callable[[float], None] = time.sleep
    """Raises CancelledError once the job is stopped."""
    repository: str = ""
    """Its location. A tree that holds it leaves it out."""


@dataclass(frozen=True)
class CapturedVolume:
    name: str
    volume: Volume
    _: KW_ONLY
    token: str | None = None
    """Names this state of the volume, for `changes_since` in the next backup."""
    changes_since: ChangesSince | None = None
    kind = "volume"


@dataclass(frozen=True)
class CapturedTree:
    name: str
    tree: Tree
    token: str | None = None
    """Names this state of the tree, for `build_on` in the next backup."""
    root: bytes | None = None
    """If the backup comes out with another, it fails before it commits."""

    @property
    def kind(self) -> str:
        return "stream" if self.tree.is_stream else "tree"


@dataclass(frozen=True)
class Capture:
    """A source at one instant."""

    volumes: Sequence[CapturedVolume]
    _: KW_ONLY
    attachments: Mapping[str, bytes] = field(default_factory=dict)
    held: bool = False
    """Whether later writes cannot change what is read. If not, the post-command waits for that."""
    frozen: bool = False
    """Whether the filesystems on the volumes were frozen at the instant."""
    confirm: Callable[[], None] | None = None
    """Called between the last read and the commit. It raises if the instant was not held."""
    trees: Sequence[CapturedTree] = ()
    # The rest is for an instant that something else has taken, earlier or elsewhere.
    time: datetime | None = None
    hooked: bool = False
    """Whether a command prepared the source for it."""
    host: str | None = None
    """Where the source lives, if the machine that reads it is of no account."""


class Source(ABC):
    identity: str
    """What the source is, from any host. It is the default name of its snapshots."""
    is_file: bool = False
    """Whether it is a regular file or a directory on this machine."""

    def claim(self, request: Request) -> AbstractContextManager[object]:
        """Connect, and keep other runs of the same owner out for as long as this process lives.

        If there is one, raise BusyError before anything is touched.
        """
        return contextlib.nullcontext()

    @abstractmethod
    def capture(self, request: Request) -> AbstractContextManager[Capture]:
        """Entering it is the instant, so that should be quick."""

    def untrack(self, owner: str | None, *, dry_run: bool = False) -> Sequence[str]:
        """Remove what backups keep on the source, for one owner or for all. Returns its names.

        Raises BusyError while one of them runs.
        """
        return ()


@contextlib.contextmanager
def look_at(source: Source, job: Job, repository: str = "") -> Iterator[Capture]:
    """For a job that makes no snapshot of it, and so leaves its tracking as it is."""
    request = Request(None, job.warn, sleep=job.sleep, repository=repository)
    with source.claim(request), source.capture(request) as capture:
        yield capture

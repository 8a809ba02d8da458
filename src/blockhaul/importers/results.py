"""What the operations on another tool's repository return. It imports no reader."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from blockhaul.engine.files.problems import FileProblem
from blockhaul.runtime.job import Requests

State = Literal["imported", "present", "forgotten", "damaged", "unsupported"]


@dataclass(frozen=True)
class OldSnapshot:
    """A snapshot in another tool's repository."""

    id: str
    name: str
    """What it is imported as."""
    time: datetime
    host: str
    paths: tuple[str, ...]
    tags: tuple[str, ...]
    size: int | None
    """If the other tool recorded it."""
    is_volume: bool


@dataclass(frozen=True)
class OldListing:
    snapshots: tuple[OldSnapshot, ...]
    """Oldest first."""
    damage: tuple[str, ...]
    """A message for each record of snapshots that is unreadable."""


@dataclass(frozen=True)
class Imported:
    """What became of one snapshot."""

    old: OldSnapshot
    state: State
    """`forgotten` if it was imported once, and given up since."""
    snapshot: str | None = None
    """Its id in this repository."""
    bytes_read: int = 0
    error: str | None = None
    problems: tuple[FileProblem, ...] = ()
    """Paths that were left out, or had to be renamed."""


@dataclass(frozen=True)
class ImportResult:
    snapshots: tuple[Imported, ...]
    """Oldest first."""
    damage: tuple[str, ...]
    """As in a listing."""
    bytes_new: int
    bytes_downloaded: int
    bytes_uploaded: int
    seconds: float
    requests: Requests
    """To both repositories."""
    warnings: tuple[str, ...]

    @property
    def bytes_read(self) -> int:
        return sum(each.bytes_read for each in self.snapshots)

    @property
    def ok(self) -> bool:
        return not (self.damage or any(each.error for each in self.snapshots))


@dataclass(frozen=True)
class OldRestoreResult:
    old: OldSnapshot
    bytes_written: int
    bytes_downloaded: int
    tail_kept: int
    """The bytes of a larger device past the volume's end, which were left as they were."""
    created: str | None
    """The locator of a new volume whose name the storage chose."""
    problems: tuple[FileProblem, ...]
    seconds: float
    requests: Requests
    warnings: tuple[str, ...]

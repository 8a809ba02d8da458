"""The interface of a source: something that can be held still and read as volumes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from blockhaul.runtime.errors import BlockhaulError
from blockhaul.volumes.base import Extent, Volume


class UntrackedError(BlockhaulError):
    """What changed is not known for certain. The message says why, and the volume is read whole."""


@dataclass(frozen=True)
class CapturedVolume:
    name: str
    volume: Volume
    token: str | None = None
    """Names this state of the volume, for `changes_since` in the next backup."""
    changes_since: Callable[[str], Iterable[Extent]] | None = None
    """All that differs from the state that a token names. Raises UntrackedError in any doubt."""


@dataclass(frozen=True)
class Capture:
    """A source at one instant."""

    volumes: Sequence[CapturedVolume]
    attachments: Mapping[str, bytes] = field(default_factory=dict)


class Source(ABC):
    identity: str
    """What the source is, from any host. It is the default name of its snapshots."""

    @abstractmethod
    def capture(self, warn: Callable[[str], None]) -> AbstractContextManager[Capture]:
        """The context ends without an exception only once the snapshot is committed."""

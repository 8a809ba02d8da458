"""What the gateway needs of the store behind it. Unlike a `Store`'s, its objects come in pieces.

Every call may block, and is safe from many threads. Keys have passed `targets.fault_of`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from blockhaul.gateway.targets import Range


class Found(NamedTuple):
    key: str
    size: int
    time: float
    etag: str  # with its quotes; empty where it is not known


class Download(NamedTuple):
    """It stays the same object, even if its key is overwritten meanwhile."""

    found: Found
    span: range
    fill: Callable[[memoryview], None]  # with the next bytes of the span, wholly or it raises
    close: Callable[[], None]


class Upload(ABC):
    """Nothing of it is visible until `commit`."""

    is_open = False
    """Whether it holds something that `close` must let go."""

    def write(self, piece: memoryview) -> None:
        """Only where the back end `takes_pieces`."""
        raise NotImplementedError

    @abstractmethod
    def commit(self, last_piece: memoryview, *, if_absent: bool) -> str:
        """Returns the ETag once the object is durable. It closes the upload, whatever happens."""

    def close(self) -> None:  # noqa: B027
        pass


class Backend(ABC):
    takes_pieces: bool
    default_memory: int

    @abstractmethod
    def upload(self, key: str) -> Upload:
        """It does not block."""

    @abstractmethod
    def download(self, key: str, wanted: Range | None) -> Download: ...

    @abstractmethod
    def describe(self, key: str) -> Found: ...

    @abstractmethod
    def remove(self, key: str) -> None: ...

    @abstractmethod
    def objects(self, prefix: str, after: str) -> Iterator[Found]:
        """In order, and lazily."""

    @abstractmethod
    def check(self) -> None:
        """Raise unless the store is there."""

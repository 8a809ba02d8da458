"""The interface of a store. Each call is one attempt; retries and metering are wrappers.

"There is no such object" (ObjectMissingError) is never confused with "could not ask" (any other
StoreError). A store whose bucket does not exist raises NoRepositoryError.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from blockhaul.runtime.buffers import MIB, Bytes
from blockhaul.runtime.errors import DamageError, StoreError, TransientStoreError, UsageError

MAX_GET_SIZE = 256 * MIB


class ClockSkewError(TransientStoreError):
    """The store refused the time of a request. Its clock is `offset` seconds ahead of ours."""

    def __init__(self, message: str, offset: float = 0.0) -> None:
        super().__init__(message)
        self.offset = offset


class ArchivedError(StoreError):
    """The object is frozen in an archive class, and must be thawed before it is read."""


class ObjectInfo(NamedTuple):
    name: str
    size: int
    time: float  # when it was written, in Unix seconds by the store's clock


class Page(NamedTuple):
    objects: Iterable[ObjectInfo]
    token: str | None  # for the next page; None on the last


class Version(NamedTuple):
    id: str
    time: float
    size: int
    etag: str
    is_marker: bool  # it hides the versions before it, and has no content


class History(NamedTuple):
    name: str
    versions: Sequence[Version]  # all of them, newest first


class HistoryPage(NamedTuple):
    histories: Sequence[History]
    token: str | None


LockMode = Literal["GOVERNANCE", "COMPLIANCE"]


class Retention(NamedTuple):
    mode: LockMode
    until: float  # by the store's clock


class Placement(NamedTuple):
    """How an object is put."""

    storage_class: str | None = None
    lock_mode: LockMode | None = None
    lock_seconds: float = 0.0
    is_unique: bool = False
    """No other bytes are ever put under its name, so a put-if-absent may drop its condition."""


class Store(ABC):
    """Named objects, each written whole or not at all. Safe to call from many threads.

    A name is ASCII, with `/` between its parts.
    """

    location: str
    """The store as a user would name it."""

    lists_in_order: bool = False
    """Whether a listing is sure to come sorted by name."""

    may_have_versions: bool = False
    """Whether `is_versioned` has anyone to ask."""

    read_only: bool = False
    """Whether it refuses every write, as a view of the past does."""

    @abstractmethod
    def put(self, name: str, data: Bytes, *, if_absent: bool = False) -> None:
        """Return once the object is durable.

        With `if_absent`, raise ObjectExistsError if there is one. A store that cannot tell
        overwrites it; `probe` finds such stores out.
        """

    @abstractmethod
    def get(self, name: str) -> bytes:
        """A whole object. One of more than MAX_GET_SIZE is refused, unread, by `check_size`."""

    @abstractmethod
    def get_into(self, name: str, offset: int, buffer: memoryview) -> int:
        """Fill `buffer` from `offset`. Returns the count, short only where the object ends."""

    @abstractmethod
    def list_page(self, prefix: str, token: str | None) -> Page:
        """Objects whose names start with `prefix`, which need not end at a `/`."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """Remove every version. Deleting what is not there succeeds.

        Raises DeniedError, and leaves the object as it was seen, if it is locked.
        """

    def close(self) -> None:  # noqa: B027
        """Release connections."""

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        """Every object that exists from the start of the listing to its end."""
        token = None
        while True:
            objects, token = self.list_page(prefix, token)
            yield from objects
            if token is None:
                return

    def list_sorted(self, prefix: str) -> Iterator[ObjectInfo]:
        """By name. Where the store sorts, later pages are fetched only if they are reached."""
        return self.list(prefix) if self.lists_in_order else iter(sorted(self.list(prefix)))

    # The rest is optional. The defaults are those of a store with no classes, versions or locks.

    def token_after(self, name: str) -> str | None:
        """For a page that starts after `name`, if a listing can leap ahead. Sends nothing."""
        return None

    def now(self) -> float:
        """The clock that locks go by, as the last reply showed it. Sends nothing."""
        return time.time()

    def check_placement(self, placement: Placement) -> str | None:
        """Raise unless objects can be put so. Leaves nothing behind. May return a warning."""
        if placement.lock_mode:
            raise self._lacks("Object Lock")
        return None

    def place(self, rule: Callable[[str], Placement]) -> None:  # noqa: B027
        """From now on, put each object as `rule` says for its name. Sends nothing."""

    def thaw(self, name: str, days: int, tier: str) -> bool:
        """Ask, once, that an object be readable for `days`. Returns whether it is now."""
        return True

    def is_thawed(self, name: str) -> bool:
        """Whether an object can be read now."""
        return True

    def is_versioned(self) -> bool:
        return False

    def history_page(self, prefix: str, token: str | None) -> HistoryPage:
        """Only for a store that is versioned."""
        raise self._lacks("versions")

    def histories(self, prefix: str) -> Iterator[History]:
        """By name, deleted objects included."""
        token = None
        while True:
            histories, token = self.history_page(prefix, token)
            yield from histories
            if token is None:
                return

    def as_of(self, moment: float) -> "Store":
        """A read-only view of a versioned store as it was. Closing either closes both."""
        raise self._lacks("versions")

    def retention(self, name: str, version: str | None = None) -> Retention | None:
        """The lock on a version, or on the current one. It may have lapsed."""
        return None

    def retain(self, name: str, version: str | None, retention: Retention) -> None:
        raise self._lacks("Object Lock")

    def _lacks(self, feature: str) -> UsageError:
        return UsageError(f"{self.location} has no {feature}; that takes an s3://bucket/prefix")


def check_size(name: str, size: int) -> None:
    if size > MAX_GET_SIZE:
        raise DamageError(
            f"{name} holds {size} bytes, more than any such object that blockhaul writes"
        )

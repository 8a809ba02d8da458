"""The interface of a store. Each call is one request; retries and metering are wrappers.

"There is no such object" (ObjectMissingError) is never confused with "could not ask" (any other
StoreError). A store whose bucket does not exist raises NoRepositoryError.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from blockhaul.runtime.buffers import MIB, Bytes
from blockhaul.runtime.errors import DamageError, TransientStoreError

MAX_GET_SIZE = 256 * MIB


class ClockSkewError(TransientStoreError):
    """The store refused the time of a request. Its clock is `offset` seconds ahead of ours."""

    def __init__(self, message: str, offset: float = 0.0) -> None:
        super().__init__(message)
        self.offset = offset


class ObjectInfo(NamedTuple):
    name: str
    size: int
    time: float  # when it was written, in Unix seconds by the store's clock


class Page(NamedTuple):
    objects: Iterable[ObjectInfo]
    token: str | None  # for the next page; None on the last


class Store(ABC):
    """Named objects, each written whole or not at all. Safe to call from many threads.

    A name is ASCII, with `/` between its parts.
    """

    location: str
    """The store as a user would name it."""

    lists_in_order: bool = False
    """Whether a listing is sure to come sorted by name."""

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
        """Deleting what is not there succeeds."""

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


def check_size(name: str, size: int) -> None:
    if size > MAX_GET_SIZE:
        raise DamageError(
            f"{name} holds {size} bytes, more than any such object that blockhaul writes"
        )

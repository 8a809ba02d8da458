"""`Repository`: opening one, and its keys. Every operation is a method that runs one job."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Self

from blockhaul.api.backing_up import BackingUp
from blockhaul.api.checking import Checking
from blockhaul.api.restoring import Restoring
from blockhaul.api.retention import Retention
from blockhaul.engine.keys import Key, add_key, list_keys, remove_key, replace_key
from blockhaul.repository.config import DEFAULT_BLOCK_SIZE
from blockhaul.repository.repo import create_repo, open_repo
from blockhaul.repository.secrets import Secret
from blockhaul.runtime.job import Job, Observer
from blockhaul.stores.base import Store
from blockhaul.stores.location import DEFAULT_TIMEOUT, open_store
from blockhaul.stores.retrying import RetryPolicy

Location = str | os.PathLike[str] | Store


class Repository(BackingUp, Restoring, Checking, Retention):
    """An unlocked repository, from `create` or `open`. Several threads may run jobs on it.

    Where a method takes a snapshot, that is a `Snapshot`, an id or its prefix, a name (for its
    newest snapshot), `NAME@TIME`, or `latest`. Failures raise a `BlockhaulError`.
    """

    @classmethod
    def create(
        cls,
        location: Location,
        secret: Secret | Callable[[], Secret],
        *,
        block_size: int = DEFAULT_BLOCK_SIZE,
        timeout: float = DEFAULT_TIMEOUT,
        retry: RetryPolicy | None = None,
        observer: Observer | None = None,
    ) -> Self:
        """Make a repository in an empty directory or S3 prefix. The arguments are as for `open`."""
        with _connect(location, timeout) as store:
            job = Job(observer=observer)
            repo = create_repo(store, retry or RetryPolicy(), job, _asker(secret), block_size)
            return cls(repo, observer)

    @classmethod
    def open(
        cls,
        location: Location,
        secret: Secret | Callable[[], Secret],
        *,
        timeout: float = DEFAULT_TIMEOUT,
        retry: RetryPolicy | None = None,
        observer: Observer | None = None,
    ) -> Self:
        """`location` is a directory or `s3://bucket/prefix`.

        A function given as `secret` is called only once the repository is found. `timeout` is
        how many seconds a connection may be silent. `observer` hears from every job.
        """
        with _connect(location, timeout) as store:
            job = Job(observer=observer)
            return cls(open_repo(store, retry or RetryPolicy(), job, _asker(secret)), observer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._repo.backend.close()

    @property
    def id(self) -> str:
        return self._repo.config.repository.hex()

    @property
    def location(self) -> str:
        return self._repo.backend.location

    @property
    def block_size(self) -> int:
        return self._repo.config.block_size

    def keys(self) -> list[Key]:
        with self._job() as repo:
            return list_keys(repo)

    def add_key(self, secret: Secret, *, write_only: bool = False, label: str = "") -> Key:
        """A write-only key can back up, and cannot read one block."""
        with self._job() as repo:
            return add_key(repo, secret, write_only=write_only, label=label)

    def change_secret(self, secret: Secret) -> Key:
        """Replace the key that opened the repository."""
        with self._job() as repo:
            key = replace_key(repo, secret)
        self._repo.key_id = key.id
        return key

    def remove_key(self, key_id: str, *, dry_run: bool = False) -> Key:
        """This revokes nothing that the key's holder has copied already."""
        with self._job() as repo:
            return remove_key(repo, key_id, dry_run=dry_run)


@contextlib.contextmanager
def _connect(location: Location, timeout: float) -> Iterator[Store]:
    store = location if isinstance(location, Store) else open_store(location, timeout)
    try:
        yield store
    except BaseException:
        store.close()
        raise


def _asker(secret: Secret | Callable[[], Secret]) -> Callable[[], Secret]:
    return secret if callable(secret) else lambda: secret

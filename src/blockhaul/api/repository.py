"""`Repository`: opening one, and its keys. Every operation is a method that runs one job."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Self

from blockhaul.api.backing_up import BackingUp
from blockhaul.api.checking import Checking
from blockhaul.api.diagnosing import Diagnosing
from blockhaul.api.importing import Importing
from blockhaul.api.pruning import Pruning
from blockhaul.api.restoring import Restoring
from blockhaul.api.retention import Retention
from blockhaul.api.serving import Serving
from blockhaul.engine.catalog import end_of
from blockhaul.engine.keys import Key, add_key, list_keys, remove_key, replace_key
from blockhaul.repository.config import DEFAULT_BLOCK_SIZE
from blockhaul.repository.locks import parse_lock
from blockhaul.repository.repo import create_repo, open_repo
from blockhaul.repository.reserve import keep_reserve
from blockhaul.repository.secrets import Secret
from blockhaul.runtime.job import Job, Observer
from blockhaul.stores.base import Store
from blockhaul.stores.classes import class_named, parse_class
from blockhaul.stores.location import DEFAULT_TIMEOUT, open_store
from blockhaul.stores.rdma import Rdma
from blockhaul.stores.retrying import RetryPolicy
from blockhaul.stores.s3_access import S3Access

Location = str | os.PathLike[str]


class Repository(
    BackingUp, Restoring, Checking, Retention, Pruning, Diagnosing, Importing, Serving
):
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
        storage_class: str | None = None,
        object_lock: float | None = None,
        object_lock_mode: str | None = None,
        s3: S3Access | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        rdma: Rdma | str = "auto",
        retry: RetryPolicy | None = None,
        observer: Observer | None = None,
    ) -> Self:
        """Make a repository in an empty directory or S3 prefix.

        On S3, data goes to `storage_class`, and all that a restore needs is locked for
        `object_lock` seconds, in "governance" or "compliance" mode. The rest is as for `open`.
        """
        layout = block_size, parse_class(storage_class), parse_lock(object_lock, object_lock_mode)
        with _connect(location, timeout, rdma, s3) as store:
            job = Job(observer=observer)
            repo = create_repo(store, retry or RetryPolicy(), job, _asker(secret), *layout)
            keep_reserve(repo)
            return cls(repo, observer)

    @classmethod
    def open(
        cls,
        location: Location,
        secret: Secret | Callable[[], Secret],
        *,
        as_of: datetime | str | None = None,
        s3: S3Access | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        rdma: Rdma | str = "auto",
        retry: RetryPolicy | None = None,
        observer: Observer | None = None,
    ) -> Self:
        """`location` is a directory or `s3://bucket/prefix`.

        A function given as `secret` is called only once the repository is found. `timeout` is
        how many seconds a connection may be silent. `rdma` is auto, require, off or an `Rdma`.
        `s3` goes before the process's AWS settings. `observer` hears from every job.

        With `as_of`, a versioned bucket is opened as it was then, for reading only. Text is a
        local time, where a bare date means that day's end.
        """
        moment = None if as_of is None else _unix_time(as_of)
        with _connect(location, timeout, rdma, s3) as store:
            job = Job(observer=observer)
            repo = open_repo(store, retry or RetryPolicy(), job, _asker(secret), moment)
            return cls(repo, observer)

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

    @property
    def storage_class(self) -> str:
        """Of the data. All else is in the bucket's default class."""
        return class_named(self._repo.config.storage_class).name

    @property
    def object_lock(self) -> int | None:
        """For how many seconds objects are locked."""
        lock = self._repo.config.object_lock
        return lock.seconds if lock else None

    @property
    def object_lock_mode(self) -> str | None:
        lock = self._repo.config.object_lock
        return lock.mode.lower() if lock else None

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


def find_repositories(
    location: Location,
    *,
    as_of: datetime | str | None = None,
    s3: S3Access | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    retry: RetryPolicy | None = None,
    observer: Observer | None = None,
) -> list[str]:
    """The locations of the repositories at or below `location`. It needs no secret."""
    from blockhaul.repository.finding import find_repos  # a backup does without

    moment = None if as_of is None else _unix_time(as_of)
    with _connect(location, timeout, "off", s3) as store, contextlib.closing(store):
        return find_repos(store, retry or RetryPolicy(), Job(observer=observer), moment)


@contextlib.contextmanager
def _connect(
    location: Location | Store, timeout: float, rdma: Rdma | str, s3: S3Access | None
) -> Iterator[Store]:
    """Tests give a `Store`, which is internal."""
    store = location if isinstance(location, Store) else open_store(location, timeout, rdma, s3)
    try:
        yield store
    except BaseException:
        store.close()
        raise


def _unix_time(moment: datetime | str) -> float:
    return end_of(moment) / 1e9 if isinstance(moment, str) else moment.timestamp()


def _asker(secret: Secret | Callable[[], Secret]) -> Callable[[], Secret]:
    return secret if callable(secret) else lambda: secret

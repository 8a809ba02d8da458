"""An unlocked repository as one job sees it, and how one is made and opened."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Self

from blake3 import blake3

from blockhaul.repository.config import (
    CONFIG,
    FORMAT_VERSION,
    OBJECT_LOCK,
    STORAGE_CLASS,
    Config,
    ObjectLock,
    check_block_size,
    decode_config,
    encode_config,
    open_config,
)
from blockhaul.repository.keyring import Keyring
from blockhaul.repository.keys import KEYS, key_ids, unlock, write_key
from blockhaul.repository.locks import lock_new_repository, placement_rule
from blockhaul.repository.sealing import Record, Sealer
from blockhaul.repository.secrets import Secret
from blockhaul.runtime.buffers import Bytes
from blockhaul.runtime.errors import (
    DamageError,
    NoRepositoryError,
    ObjectExistsError,
    ObjectMissingError,
    RepositoryExistsError,
    StoreError,
    UsageError,
)
from blockhaul.runtime.job import Job
from blockhaul.stores.base import Placement, Store
from blockhaul.stores.congestion import CongestionStore, Link
from blockhaul.stores.metered import MeteredStore
from blockhaul.stores.probe import PROBE_PREFIX, probe
from blockhaul.stores.retrying import RetryingStore, RetryPolicy
from blockhaul.stores.throttled import ThrottledStore


class Repo:
    def __init__(
        self,
        backend: Store,
        retry: RetryPolicy,
        job: Job,
        config: Config,
        key_id: str,
        keyring: Keyring,
        link: Link | None = None,
    ) -> None:
        self.backend = backend
        self.link = link or Link()
        self.store = _wrap(backend, job, retry, reached=True, link=self.link)
        self.job = job
        self.config = config
        self.key_id = key_id
        self.keyring = keyring
        self.sealer = Sealer(keyring.metadata_key, config.repository)
        self._retry = retry

    def for_job(self, job: Job, retry: RetryPolicy | None = None) -> Self:
        unlocked = self.config, self.key_id, self.keyring
        return type(self)(self.backend, retry or self._retry, job, *unlocked, self.link)

    @property
    def owner(self) -> str:
        """Marks what a source keeps for this repository."""
        return self.config.repository[:8].hex()

    @property
    def is_cold(self) -> bool:
        """Whether reading a data pack is billed or slow, so that only a read of data may do it."""
        return self.config.storage_class is not None

    def name_tag(self, name: str) -> str:
        return blake3(name.encode(), key=self.keyring.hash_key("name")).hexdigest(16)

    def read_record(self, name: str, kind: type[Record]) -> Record:
        return self.sealer.open_record(name, self.store.get(name), kind)

    def write_record(self, name: str, record: object) -> None:
        self.write_new(name, self.sealer.seal_record(name, record))

    def write_new(self, name: str, data: Bytes) -> None:
        """Put an object whose name is random, as credentials that may not overwrite must."""
        with contextlib.suppress(ObjectExistsError):  # an earlier attempt, whose reply was lost
            self.store.put(name, data, if_absent=True)

    def claim(self, name: str, record: object) -> bool:
        """Put a record if the name is free. Returns whether the object there is this one."""
        return _claim(self.store, name, self.sealer.seal_record(name, record))


def create_repo(
    backend: Store,
    retry: RetryPolicy,
    job: Job,
    ask: Callable[[], Secret],
    block_size: int,
    storage_class: str | None = None,
    lock: ObjectLock | None = None,
) -> Repo:
    check_block_size(block_size)
    store = _wrap(backend, job, retry, reached=False)
    _require_empty(store)
    if (storage_class or lock) and (
        warning := store.check_placement(Placement(storage_class, lock.mode if lock else None))
    ):
        job.warn(warning)
    secret = ask()
    leftovers = list(key_ids(store))
    if not probe(store):
        leftovers.clear()  # here another `init` that is under way could still win
        job.warn(
            f"{store.location} ignores put-if-absent. Backups are safe there, "
            "but `blockhaul prune` needs --exclusive, and nothing else running"
        )
    keyring = Keyring.generate()
    features = [STORAGE_CLASS] * bool(storage_class) + [OBJECT_LOCK] * bool(lock)
    config = Config(FORMAT_VERSION, os.urandom(32), features, block_size, storage_class, lock)
    # The key comes first, so that no crash leaves a config that nothing opens.
    key_id = write_key(store, config.repository, keyring, secret, "")
    repo = Repo(backend, retry, job, config, key_id, keyring)
    if not _claim(store, CONFIG, encode_config(config, repo.sealer)):
        with contextlib.suppress(StoreError):
            store.delete(KEYS + key_id)
        raise _exists(store)
    with contextlib.suppress(StoreError):
        for leftover in leftovers:  # of an `init` that did not finish; they would look damaged
            store.delete(KEYS + leftover)
    if lock:  # last, so that an `init` that fails leaves nothing locked
        lock_new_repository(store, repo.sealer, lock, KEYS + key_id)
    store.place(placement_rule(config))
    return repo


def open_repo(
    backend: Store,
    retry: RetryPolicy,
    job: Job,
    ask: Callable[[], Secret],
    as_of: float | None = None,
) -> Repo:
    backend, store = reach_store(backend, retry, job, as_of)
    try:
        outer = decode_config(store.get(CONFIG))
    except DamageError as error:
        way_back = _way_back(store) if as_of is None else "give an earlier time"
        raise DamageError(f"{error}; {way_back or 'put that object back from a copy'}") from None
    except ObjectMissingError:
        if as_of is not None:
            raise NoRepositoryError(
                f"there was no repository at {store.location} at that time; "
                "check the location, or give another time"
            ) from None
        way_back = _way_back(store)
        if any(store.list("snapshots/")) and any(store.list(KEYS)):
            step = way_back or "put that object back from a copy"
            raise DamageError(f"{store.location} has snapshots but no {CONFIG}; {step}") from None
        step = way_back or (
            "check the location, look for others with `blockhaul repositories`, or create one "
            "with `blockhaul init`"
        )
        raise NoRepositoryError(f"there is no repository at {store.location}; {step}") from None
    key_id, keyring = unlock(store, outer.repository, ask())
    config = open_config(outer, Sealer(keyring.metadata_key, outer.repository))
    store.place(placement_rule(config))
    return Repo(backend, retry, job, config, key_id, keyring)


def reach_store(
    backend: Store, retry: RetryPolicy, job: Job, as_of: float | None
) -> tuple[Store, Store]:
    """The back end as it is or was, and the store through which a job first asks it."""
    if as_of is not None:
        backend = _past(backend, retry, job, as_of)
    return backend, _wrap(backend, job, retry, reached=False)


def _way_back(store: Store) -> str | None:
    """What to do, if the store still has a config that was deleted or overwritten."""
    with contextlib.suppress(StoreError):  # the error at hand matters more
        for name, versions in store.history_page(CONFIG, None)[0] if store.is_versioned() else ():
            if name == CONFIG and len(versions) > 1 and not versions[-1].is_marker:
                moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(versions[-2].time))
                return (
                    f"the bucket still has the {CONFIG} that was deleted or overwritten at "
                    f"{moment}, so give --as-of an earlier time"
                )
    return None


def _past(backend: Store, retry: RetryPolicy, job: Job, moment: float) -> Store:
    store = _wrap(backend, job, retry, reached=False)
    if not store.is_versioned():
        raise UsageError(
            f"{store.location} keeps no versions, so it cannot be opened as it was; "
            "that takes an S3 bucket with versioning turned on, and s3:GetBucketVersioning"
        )
    newest = next(store.list_sorted("prunes/"), None)
    if newest and newest.time > moment:
        job.warn(
            "a prune has run since that time, and what it deleted or rewrote is missing from this "
            "view; if that gets in the way, give a later time"
        )
    return backend.as_of(moment)


def _wrap(
    backend: Store, job: Job, retry: RetryPolicy, *, reached: bool, link: Link | None = None
) -> Store:
    attempts = ThrottledStore(CongestionStore(MeteredStore(backend, job), job, link or Link()), job)
    return RetryingStore(attempts, job, retry, reached=reached)


def _claim(store: Store, name: str, data: bytes) -> bool:
    try:
        store.put(name, data, if_absent=True)
    except ObjectExistsError:
        try:  # an earlier attempt may have landed although its reply was lost
            return store.get(name) == data
        except ObjectMissingError:
            return False
    return True


def _require_empty(store: Store) -> None:
    """What an interrupted `init` left does not count."""
    for found in store.list(""):
        if not found.name.startswith((KEYS, PROBE_PREFIX)):
            if any(other.name == CONFIG for other in store.list(CONFIG)):
                raise _exists(store)
            raise StoreError(
                f"{store.location} is not empty (it holds {found.name}); "
                "choose an empty directory or prefix"
            )


def _exists(store: Store) -> RepositoryExistsError:
    return RepositoryExistsError(
        f"there is a repository at {store.location} already; use it, or choose another location"
    )

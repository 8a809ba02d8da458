"""What a store supports and how fast it is, found with probe objects that are removed again.

They lie under `probes/`, where the repository's storage class and locks do not apply. No data pack
of a cold repository is read. What the credentials do not allow to be tested is None, never False.
"""

import contextlib
import math
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from blockhaul.engine.doctor.timer import Timer
from blockhaul.repository.config import CONFIG
from blockhaul.repository.repo import Repo
from blockhaul.runtime.budget import FETCH_SIZE
from blockhaul.runtime.buffers import KIB, MIB, BufferPool
from blockhaul.runtime.errors import (
    DeniedError,
    ObjectExistsError,
    ObjectMissingError,
    StoreError,
    StoreFullError,
    TransientStoreError,
    UsageError,
)
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.stores.base import ObjectInfo, Placement, Store
from blockhaul.stores.probe import PROBE_PREFIX
from blockhaul.stores.retrying import RetryPolicy

MOST_BYTES = 256 * MIB  # each way
MOST_BYTES_LEFT = 2 * MIB  # where they cannot be deleted
_FIRST_ROUND = 32 * KIB
_LEAST_PER_STREAM = 256 * KIB
_LARGEST_OBJECT = 16 * MIB
_PATIENCE = RetryPolicy(faults=15, throttling=15)


@dataclass(frozen=True)
class Features:
    """None where it could not be tested."""

    put_if_absent: bool | None = None
    ranges: bool | None = None
    ordered_listing: bool | None = None
    delete: bool | None = None
    versioning: bool | None = None
    object_lock: bool | None = None


@dataclass(frozen=True)
class StoreReport:
    location: str
    latency: float
    """Seconds for a small get."""
    upload_rate: float | None
    """Bytes a second. None if the credentials may not put probes, or the store is full."""
    download_rate: float | None
    bytes_uploaded: int
    bytes_left: int
    """Of probe objects that could not be deleted. A prune removes them."""
    clock_skew: float
    """Seconds that the store's clock is ahead, to within a second or two."""
    features: Features
    cores_used: float
    """CPU seconds a second, while uploading."""


def measure_store(repo: Repo, seconds: float) -> StoreReport:
    job = repo.job
    job.begin("store", 0)
    repo = repo.for_job(job, _PATIENCE)
    latency, probes = _latency(repo.store, seconds / 4), _Probes(repo)
    try:
        features, skew = _features(repo.store, probes)
        upload = None
        if features.put_if_absent is not None:
            most = MOST_BYTES if features.delete else MOST_BYTES_LEFT
            upload = _rate(probes.upload, seconds, most, job.budget.limits.upload)
        # A low limit on uploads leaves probes that are too small to time a download.
        objects = [each for each in probes.stored if each.size >= _FIRST_ROUND] or _packs(repo)
        download = _download_rate(repo, objects, seconds) if features.ranges else None
    finally:
        left = probes.remove()
    return StoreReport(
        location=repo.store.location,
        latency=latency,
        upload_rate=upload,
        download_rate=download,
        bytes_uploaded=probes.uploaded,
        bytes_left=left,
        clock_skew=skew,
        features=features,
        cores_used=probes.cores,
    )


class _Probes:
    def __init__(self, repo: Repo) -> None:
        self.prefix = f"{PROBE_PREFIX}{os.urandom(8).hex()}-"
        self.uploaded = 0
        self.cores = 0.0  # in the last round
        self._repo = repo
        self._sizes: dict[str, int] = {}  # noted before the put, which may land although it fails
        self.stored: list[ObjectInfo] = []

    def put(self, suffix: str, data: bytes) -> str:
        name = self.prefix + suffix
        self._sizes[name] = len(data)
        try:
            self._repo.write_new(name, data)
        except (DeniedError, StoreFullError):
            del self._sizes[name]
            raise
        return name

    def upload(self, total: int) -> float | None:
        """The seconds that it takes, with as many puts in flight as a backup has."""
        job = self._repo.job
        streams = max(1, min(job.budget.pack_buffers, total // _LEAST_PER_STREAM))
        count = max(streams, -(-total // min(job.budget.pack_size, _LARGEST_OBJECT)))
        data, first = os.urandom(total // count), len(self._sizes)

        def put(number: int) -> bool:
            try:
                self.stored.append(ObjectInfo(self.put(f"{number:04}", data), len(data), 0))
            except StoreFullError as error:
                job.warn(str(error))
                return False
            job.advance(len(data))
            return True

        timer = Timer(job)
        with Pool(job, streams, "upload") as pool:
            stored = sum(pool.map(put, range(first, first + count)))
        seconds, self.cores = timer.read()
        self.uploaded += stored * len(data)
        return seconds if stored == count else None

    def remove(self) -> int:
        """Returns the bytes that stay. It has a job of its own, since ours may be stopped."""
        job, left = Job(self._repo.job.budget), list[int]()
        store = self._repo.for_job(job, RetryPolicy(faults=2, throttling=2)).store

        def delete(name: str) -> None:
            try:
                store.delete(name)
            except StoreError:
                left.append(self._sizes[name])

        with Pool(job, 16, "delete") as pool:
            pool.run(delete, list(self._sizes))
        return sum(left)


def _latency(store: Store, seconds: float) -> float:
    times: list[float] = []
    while len(times) < 9 and sum(times) <= seconds:
        start = time.perf_counter()
        store.get(CONFIG)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _features(store: Store, probes: _Probes) -> tuple[Features, float]:
    """With the clock's skew."""
    asked = Features(
        ranges=_has_ranges(store), versioning=store.is_versioned(), object_lock=_object_lock(store)
    )
    data = os.urandom(64)
    try:
        before = time.time()
        name = probes.put("b", data)
        after = time.time()
        names = [name, probes.put("c", data), probes.put("a", data)]
    except (DeniedError, StoreFullError):
        return asked, store.now() - time.time()
    listed = {found.name: found.time for found in store.list(probes.prefix)}
    if sorted(listed) != sorted(names) or store.get(name) != data:
        raise StoreError(
            f"{store.location} did not list or return objects as they were just written, so it "
            "cannot hold backups; use another store"
        )
    put_if_absent = False
    try:
        store.put(name, data, if_absent=True)
    except (ObjectExistsError, DeniedError):
        put_if_absent = True
    with contextlib.suppress(DeniedError):
        store.delete(name)
    features = replace(
        asked,
        put_if_absent=put_if_absent,
        ordered_listing=store.lists_in_order and list(listed) == sorted(listed),
        delete=not any(store.list(name)),
    )
    return features, listed[name] - min(max(listed[name], before), after)


def _has_ranges(store: Store) -> bool:
    whole, part = store.get(CONFIG), memoryview(bytearray(16))
    return store.get_into(CONFIG, 21, part) == len(part) and part == whole[21:37]


def _object_lock(store: Store) -> bool | None:
    try:
        store.check_placement(Placement(lock_mode="GOVERNANCE"))
    except DeniedError:
        return None
    except (StoreError, UsageError) as error:
        return None if isinstance(error.__cause__, TransientStoreError) else False
    return True


def _packs(repo: Repo) -> list[ObjectInfo]:
    return list(islice(repo.store.list("meta/" if repo.is_cold else "data/"), 100))


def _download_rate(repo: Repo, objects: Sequence[ObjectInfo], seconds: float) -> float | None:
    job, largest = repo.job, max((each.size for each in objects), default=0)
    names = [each.name for each in objects if each.size > largest // 2]
    smallest = min((each.size for each in objects if each.size > largest // 2), default=0)
    if smallest < _FIRST_ROUND:
        return None
    buffers = BufferPool(FETCH_SIZE, job.budget.fetchers)

    def download(total: int) -> float | None:
        streams = max(1, min(job.budget.fetchers, total // _LEAST_PER_STREAM))
        count = max(streams, -(-total // min(smallest, FETCH_SIZE)))

        def get(number: int) -> bool:
            with buffers.borrow() as buffer, contextlib.suppress(ObjectMissingError):  # pruned
                name = names[number % len(names)]
                job.advance(repo.store.get_into(name, 0, buffer[: total // count]))
                return True
            return False

        timer = Timer(job)
        with Pool(job, streams, "fetch") as pool:
            found = sum(pool.map(get, range(count)))
        return timer.read().seconds if found == count else None

    return _rate(download, seconds, MOST_BYTES, job.budget.limits.download)


def _rate(
    transfer: Callable[[int], float | None], seconds: float, most: int, limit: float | None = None
) -> float | None:
    """That of the last of growing rounds, each sized by the one before so that it ends in time."""
    size, spent, rate = _FIRST_ROUND, 0.0, None
    if limit:
        size = min(size, math.ceil(limit * seconds / 4))
    while (took := transfer(size)) is not None:
        if limit:  # it lets a piece through at once, and makes the next one wait for that
            took = max(took, size / limit)
        rate, spent, most = size / took, spent + took, most - size
        following = int(min(4 * size, rate * (seconds - spent), most))
        if following <= size:
            break
        size = following
    return rate

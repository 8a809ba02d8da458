"""`Repository`: every operation, as a method that runs one job."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

from blockhaul.engine.backup import BackupOptions, BackupResult, backup
from blockhaul.engine.catalog import Snapshot, describe, find_member, find_snapshot, list_snapshots
from blockhaul.engine.diff import Diff, diff
from blockhaul.engine.each import Outcome, backup_each
from blockhaul.engine.keys import Key, add_key, list_keys, remove_key, replace_key
from blockhaul.engine.restore import Destination, RestoreResult, restore
from blockhaul.engine.stats import Stats, stats
from blockhaul.engine.tracking import check_changes
from blockhaul.engine.verify import VerifyResult, verify
from blockhaul.engine.verify_packs import Share
from blockhaul.repository.block_reader import SnapshotVolume
from blockhaul.repository.checks import recording_damage
from blockhaul.repository.compression import Compression
from blockhaul.repository.config import DEFAULT_BLOCK_SIZE
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.repo import Repo, create_repo, open_repo
from blockhaul.repository.secrets import Secret
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.job import Job, Observer
from blockhaul.stores.base import Store
from blockhaul.stores.location import DEFAULT_TIMEOUT, open_store
from blockhaul.stores.retrying import RetryPolicy
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.base import Extent, Volume
from blockhaul.volumes.locator import find_sources, open_source
from blockhaul.volumes.source import Source

Location = str | os.PathLike[str] | Store
SourceLike = str | os.PathLike[str] | Source


class Repository:
    """An unlocked repository, from `create` or `open`. Several threads may run jobs on it.

    Where a method takes a snapshot, that is a `Snapshot`, an id or its prefix, a name (for its
    newest snapshot), `NAME@TIME`, or `latest`. Failures raise a `BlockhaulError`.
    """

    def __init__(self, opened: Repo, observer: Observer | None) -> None:
        self._repo = opened
        self._observer = observer
        self._opening_counts = [opened.job.counts]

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

    def backup(
        self,
        source: SourceLike | Sequence[SourceLike],
        *,
        name: str | None = None,
        tags: Sequence[str] = (),
        parent: str | Snapshot | None = None,
        changed: Iterable[Extent] | None = None,
        rescan: bool = False,
        compression: Compression = "auto",
        block_size: int | None = None,
        pre_command: str | None = None,
        post_command: str | None = None,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> BackupResult:
        """Make one snapshot, with a member for each volume of the sources.

        The parent is by default the newest snapshot of the same name. With `changed`, which
        counts from `parent`, only those extents are read. The shell commands run around the
        instant of the capture.
        """
        sources = [source] if isinstance(source, str | os.PathLike | Source) else source
        options = BackupOptions(
            name=name,
            tags=tags,
            parent=None if parent is None else _spelled(parent),
            changed=None if changed is None else check_changes(changed),
            rescan=rescan,
            compression=compression,
            block_size=block_size,
            pre_command=pre_command,
            post_command=post_command,
        )
        with self._job(budget, observer) as repo:
            return backup(repo, [open_source(each) for each in sources], options)

    def backup_each(
        self,
        pattern: str | Sequence[str],
        *,
        jobs: int = 1,
        tags: Sequence[str] = (),
        rescan: bool = False,
        compression: Compression = "auto",
        block_size: int | None = None,
        pre_command: str | None = None,
        post_command: str | None = None,
        on_outcome: Callable[[Outcome], None] = lambda outcome: None,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> list[Outcome]:
        """Make a snapshot of each source that fits a pattern, `jobs` at a time on one budget.

        A source that fails stops no other, so look at each outcome's `error`.
        """
        patterns = [pattern] if isinstance(pattern, str) else pattern
        sources = dict.fromkeys(source for each in patterns for source in find_sources(each))
        options = BackupOptions(
            tags=tags,
            rescan=rescan,
            compression=compression,
            block_size=block_size,
            pre_command=pre_command,
            post_command=post_command,
        )
        with self._job(budget, observer) as repo:
            return backup_each(repo, list(sources), options, jobs, on_outcome)

    def untrack(self, source: SourceLike, *, dry_run: bool = False) -> list[str]:
        """Remove the snapshots and bitmaps that a source keeps for this repository.

        Returns their names. The source's next backup reads all of it.
        """
        return list(open_source(source).untrack(self._repo.owner, dry_run=dry_run))

    def restore(
        self,
        snapshot: str | Snapshot,
        target: Destination,
        *,
        member: str | None = None,
        overwrite: bool = False,
        force_in_use: bool = False,
        dry_run: bool = False,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> RestoreResult:
        """Write a snapshot to a file, a device, a directory, a binary stream or a volume.

        A target that exists needs `overwrite`, and is changed only where it differs.
        """
        rules = TargetRules(overwrite, force_in_use, dry_run)
        with self._job(budget, observer) as repo, recording_damage(repo):
            return restore(repo, _spelled(snapshot), target, member, rules)

    def snapshots(
        self, name: str | None = None, *, on_damage: Callable[[DamageError], None] | None = None
    ) -> list[Snapshot]:
        """Oldest first. An unreadable one raises DamageError, unless `on_damage` takes that."""

        def damaged(_: object, error: DamageError) -> None:
            if on_damage is None:
                raise error
            on_damage(error)

        with self._job() as repo:
            return [describe(each) for each in list_snapshots(repo, name, damaged)]

    def find(self, snapshot: str) -> Snapshot:
        with self._job() as repo:
            return describe(find_snapshot(repo, snapshot))

    def volume(self, snapshot: str | Snapshot, *, member: str | None = None) -> Volume:
        """A member of a snapshot, to read at any offset without restoring it."""
        with self._job() as repo:
            found = find_member(find_snapshot(repo, _spelled(snapshot)), member)
            return SnapshotVolume(repo, MapReader(NodeReader(repo), found))

    def diff(self, old: str | Snapshot, new: str | Snapshot, *, member: str | None = None) -> Diff:
        with self._job() as repo:
            return diff(repo, _spelled(old), _spelled(new), member)

    def stats(self) -> Stats:
        with self._job() as repo:
            return stats(repo)

    def verify(
        self,
        snapshot: str | Snapshot | None = None,
        *,
        read_data: bool | str = False,
        against: SourceLike | None = None,
        member: str | None = None,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> VerifyResult:
        """Check one snapshot or all. Look at the result's `ok`: damage is reported there.

        `read_data` is True, or a share such as "10%" or "2/7". `against` is a source to compare
        the snapshot with.
        """
        whole = Share() if read_data else None
        share = Share.parse(read_data) if isinstance(read_data, str) else whole
        wanted = None if snapshot is None else _spelled(snapshot)
        with self._job(budget, observer) as repo:
            return verify(
                repo, wanted, share, None if against is None else open_source(against), member
            )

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
    def _job(
        self, budget: Budget | None = None, observer: Observer | None = None
    ) -> Iterator[Repo]:
        job = Job(budget, observer or self._observer)
        with contextlib.suppress(IndexError):  # the first job pays for opening the repository
            job.count(**self._opening_counts.pop())
        yield self._repo.for_job(job)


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


def _spelled(snapshot: str | Snapshot) -> str:
    return snapshot.id if isinstance(snapshot, Snapshot) else snapshot

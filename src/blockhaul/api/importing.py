"""The backups that other tools made. The readers are loaded only when one is opened."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from blockhaul.api.jobs import Jobs, spelled_all
from blockhaul.importers.results import (
    Imported,
    ImportResult,
    OldListing,
    OldRestoreResult,
)
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Job, Observer
from blockhaul.stores.base import Store
from blockhaul.stores.location import DEFAULT_TIMEOUT, open_store
from blockhaul.stores.rdma import Rdma
from blockhaul.stores.retrying import RetryPolicy
from blockhaul.stores.s3_access import S3Access
from blockhaul.volumes.backend import TargetRules
from blockhaul.volumes.destination import Destination
from blockhaul.volumes.locator import image_path

if TYPE_CHECKING:
    from blockhaul.importers.catalog import Catalog

_TOOLS = ("restic", "kopia", "cinder")


class OldRepository:
    """A repository of "restic", "kopia" or "cinder". Each job opens it anew, and none writes to it.

    A function given as `password` is called once, when the repository is found. Where a method
    takes a snapshot, that is its id in the old repository or a prefix of that.
    """

    def __init__(
        self,
        tool: str,
        location: str | os.PathLike[str],
        password: str | Callable[[], str] | None = None,
        *,
        s3: S3Access | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        rdma: Rdma | str = "auto",
        retry: RetryPolicy | None = None,
        observer: Observer | None = None,
    ) -> None:
        if tool not in _TOOLS:
            raise UsageError(f"there is no reader for {tool!r}; give one of {', '.join(_TOOLS)}")
        if password is None and tool != "cinder":
            raise UsageError(f"a {tool} repository needs its password; give it")
        self._tool = tool
        self._location: str | os.PathLike[str] | Store = location  # tests give a Store
        self._password = functools.cache(password) if callable(password) else lambda: password or ""
        self._connection = timeout, rdma, s3
        self._retry = retry or RetryPolicy()
        self._observer = observer

    def snapshots(
        self,
        snapshots: str | Iterable[str] | None = None,
        *,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> OldListing:
        """An unreadable one hides no other, so look at the listing's `damage`."""
        with self._opened(Job(budget, observer or self._observer)) as catalog:
            return catalog.listing(None if snapshots is None else spelled_all(snapshots))

    def restore(
        self,
        snapshot: str,
        target: Destination,
        *,
        overwrite: bool = False,
        force_in_use: bool = False,
        dry_run: bool = False,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> OldRestoreResult:
        """Write a tree to a directory, or a volume to any target of `Repository.restore`."""
        from blockhaul.importers.restore import restore_old

        if isinstance(target, str | os.PathLike):
            self._refuse_inside(image_path(target) or target)
        job = Job(budget, observer or self._observer)
        rules = TargetRules(overwrite, force_in_use, dry_run)
        with job.seated(), self._opened(job) as catalog:
            return restore_old(job, catalog, snapshot, target, rules)

    def _refuse_inside(self, path: str | os.PathLike[str]) -> None:
        if isinstance(old := self._location, Store) or not os.path.isdir(old):
            return
        if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(old)):
            raise UsageError(
                f"{os.fspath(path)} lies in the old repository, which is never written to; "
                "choose another place"
            )

    @contextlib.contextmanager
    def _opened(self, job: Job) -> Iterator["Catalog"]:
        from blockhaul.importers.catalog import Catalog
        from blockhaul.importers.opening import open_archive

        with contextlib.ExitStack() as stack:
            if not isinstance(store := self._location, Store):
                store = open_store(store, *self._connection)
                stack.callback(store.close)
            archive = open_archive(self._tool, store, self._password, job, self._retry)
            yield Catalog(self._tool, archive)


class Importing(Jobs):
    def import_from(
        self,
        old: OldRepository,
        snapshots: str | Iterable[str] | None = None,
        *,
        as_volume: str | Iterable[str] = (),
        dry_run: bool = False,
        on_outcome: Callable[[Imported], None] = lambda outcome: None,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> ImportResult:
        """Import another tool's snapshots: by default, all that this repository has never had.

        Files that fit a pattern in `as_volume` become volumes. A damaged snapshot stops no other,
        so look at the result's `ok`.
        """
        from blockhaul.importers.run import ImportOptions, import_snapshots

        observer = observer or self._observer or Observer()
        wanted = None if snapshots is None else spelled_all(snapshots)
        options = ImportOptions(wanted, spelled_all(as_volume), dry_run, on_outcome, observer)
        with self._job(budget, observer) as repo, old._opened(repo.job) as catalog:
            return import_snapshots(repo, catalog, options)

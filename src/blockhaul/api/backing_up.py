"""Making snapshots."""

import os
from collections.abc import Callable, Iterable, Sequence

from blockhaul.api.jobs import Jobs, spelled, spelled_all
from blockhaul.engine.ageing import DEFAULT_AGEING
from blockhaul.engine.backup import BackupOptions, BackupResult, backup
from blockhaul.engine.catalog import Snapshot
from blockhaul.engine.each import Outcome, backup_each
from blockhaul.engine.tracking import check_changes
from blockhaul.repository.compression import Compression
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.job import Observer
from blockhaul.volumes.base import Extent
from blockhaul.volumes.locator import SourceLike, find_sources, open_source
from blockhaul.volumes.source import Source


class BackingUp(Jobs):
    def backup(
        self,
        source: SourceLike | Sequence[SourceLike],
        *,
        name: str | None = None,
        tags: str | Iterable[str] = (),
        parent: str | Snapshot | None = None,
        changed: Iterable[Extent] | None = None,
        rescan: bool = False,
        compression: Compression = "auto",
        block_size: int | None = None,
        pre_command: str | None = None,
        post_command: str | None = None,
        ageing: float = DEFAULT_AGEING,
        checkpoint_every: float | None = None,
        exclude: str | Iterable[str] = (),
        one_file_system: bool = False,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> BackupResult:
        """Make one snapshot, with a member for each volume, directory or stream of the sources.

        The parent is by default the newest snapshot of the same name. With `changed`, which
        counts from `parent`, only those extents are read. The shell commands run around the
        instant of the capture. Scattered old blocks are stored again, up to `ageing` percent of the
        changes. A checkpoint is made every `checkpoint_every` seconds, by default 10 to 300.
        `exclude`, in gitignore syntax, and `one_file_system` are for directories given as paths.
        """
        sources = [source] if isinstance(source, str | os.PathLike | Source) else source
        options = BackupOptions(
            name=name,
            tags=spelled_all(tags),
            parent=None if parent is None else spelled(parent),
            changed=None if changed is None else check_changes(changed),
            rescan=rescan,
            compression=compression,
            block_size=block_size,
            pre_command=pre_command,
            post_command=post_command,
            ageing=ageing,
            checkpoint_every=checkpoint_every,
            exclude=spelled_all(exclude),
            one_file_system=one_file_system,
        )
        with self._job(budget, observer) as repo:
            return backup(repo, [options.open(each) for each in sources], options)

    def backup_each(
        self,
        pattern: str | Iterable[str],
        *,
        jobs: int = 1,
        tags: str | Iterable[str] = (),
        rescan: bool = False,
        compression: Compression = "auto",
        block_size: int | None = None,
        pre_command: str | None = None,
        post_command: str | None = None,
        ageing: float = DEFAULT_AGEING,
        checkpoint_every: float | None = None,
        exclude: str | Iterable[str] = (),
        one_file_system: bool = False,
        on_outcome: Callable[[Outcome], None] = lambda outcome: None,
        budget: Budget | None = None,
        observer: Observer | None = None,
    ) -> list[Outcome]:
        """Make a snapshot of each source that fits a pattern, `jobs` at a time on one budget.

        A source that fails stops no other, so look at each outcome's `error`.
        """
        patterns = spelled_all(pattern)
        sources = dict.fromkeys(source for each in patterns for source in find_sources(each))
        options = BackupOptions(
            tags=spelled_all(tags),
            rescan=rescan,
            compression=compression,
            block_size=block_size,
            pre_command=pre_command,
            post_command=post_command,
            ageing=ageing,
            checkpoint_every=checkpoint_every,
            exclude=spelled_all(exclude),
            one_file_system=one_file_system,
        )
        with self._job(budget, observer) as repo:
            return backup_each(repo, list(sources), options, jobs, on_outcome)

    def untrack(self, source: SourceLike, *, dry_run: bool = False) -> list[str]:
        """Remove the snapshots and bitmaps that a source keeps for this repository.

        Returns their names. The source's next backup reads all of it.
        """
        return list(open_source(source).untrack(self._repo.owner, dry_run=dry_run))

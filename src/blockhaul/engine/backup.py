"""Making a snapshot. It is committed last, when all that it refers to is durable."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from blockhaul.engine.backup_volume import Run, backup_volume
from blockhaul.engine.catalog import Snapshot, describe, find_snapshot, match_member
from blockhaul.engine.damage import DamageTracer
from blockhaul.engine.dedupe import Dedupe
from blockhaul.engine.instant import Hooks, Instant, capture_all
from blockhaul.engine.names import check_name, check_tags, check_utf8
from blockhaul.engine.tracking import TRACKING_USED, dirty_runs
from blockhaul.repository.checks import read_damage
from blockhaul.repository.compression import Compression, check_compression
from blockhaul.repository.config import check_block_size
from blockhaul.repository.keyring import DATA, META
from blockhaul.repository.leases import Lease, newest_parent, take_lease
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.pack_writer import PackWriter
from blockhaul.repository.prunes import look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import Member, SnapshotRecord, StoredSnapshot
from blockhaul.runtime.buffers import MIB, BufferPool
from blockhaul.runtime.errors import BlockhaulError, DamageError, UsageError
from blockhaul.runtime.job import Requests
from blockhaul.runtime.pool import Pool
from blockhaul.runtime.text import host_name
from blockhaul.volumes.base import Extent
from blockhaul.volumes.source import CapturedVolume, Request, Source, UntrackedError

_META_PACK_SIZE = 2 * MIB
_WAITS = ("read", "upload")
_STAGES = ("read", "hash", "dedupe", "compress", "seal", "upload")
_CLOCK_SLACK = 60 * 10**9


@dataclass(frozen=True)
class BackupOptions:
    """They are checked here, before any source is touched."""

    name: str | None = None
    tags: Sequence[str] = ()
    parent: str | None = None
    changed: Sequence[Extent] | None = None
    rescan: bool = False
    compression: Compression = "auto"
    block_size: int | None = None
    pre_command: str | None = None
    post_command: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.tags, str):
            object.__setattr__(self, "tags", [self.tags])
        check_tags(self.tags)
        check_compression(self.compression)
        if self.block_size is not None:
            check_block_size(self.block_size)
        if self.changed is not None and self.parent is None:
            raise UsageError("--changed needs --parent, the snapshot that the changes count from")
        for command in (self.pre_command, self.post_command):
            if command is not None and (not command.strip() or "\0" in command):
                raise UsageError("a pre-command or post-command is empty; give a shell command")


@dataclass(frozen=True)
class BackupResult:
    snapshot: Snapshot
    tracking: Mapping[str, str]
    """For each member, "used" if only its changes were read, or else why not."""
    bytes_read: int
    bytes_skipped: int
    """Holes and unchanged ranges, which were not read."""
    bytes_zero: int
    """Read, and dropped as zeros."""
    bytes_new: int
    """Not found in the repository; before compression."""
    bytes_uploaded: int
    seconds: float
    requests: Requests
    stages: Mapping[str, float]
    """The workers' seconds in each stage. `read` and `upload` are waits."""
    bottleneck: str
    warnings: tuple[str, ...]


def backup(repo: Repo, sources: Sequence[Source], options: BackupOptions) -> BackupResult:
    job = repo.job
    source = ",".join(source.identity for source in sources)
    name = source if options.name is None else options.name
    _check(sources, name)
    chosen = None if options.parent is None else find_snapshot(repo, options.parent)
    tokens = functools.cache(lambda: _parent_tokens(repo, name, chosen))
    request = Request(repo.owner, job.warn, name, tokens, job.sleep)
    hooks = Hooks(options.pre_command, options.post_command, request, source)
    with contextlib.ExitStack() as stack:
        capture = stack.enter_context(capture_all(sources, request, hooks))
        if options.changed is not None and len(capture.volumes) != 1:
            raise UsageError("--changed describes one volume; back up one source with it")
        lease = stack.enter_context(take_lease(repo, name, time.time_ns(), chosen))
        _warn_of_surprises(repo, lease, source)
        with _start_run(repo, lease, options) as run:
            done = [_backup_member(run, capture, origin, options) for origin in capture.volumes]
            capture.confirm()
            hooks.release()
        record = SnapshotRecord(
            name=name,
            host=host_name(),
            source=source,
            tags=list(dict.fromkeys(options.tags)),
            parent=lease.parent.key.id if lease.parent else None,
            members=[member for member, _ in done],
            attachments=dict(capture.attachments),
            avoided=run.damage.digest,
            frozen=capture.frozen,
            hooked=options.pre_command is not None,
        )
        snapshot = describe(lease.commit(record))
    if hooks.post_failure:
        raise BlockhaulError(
            f"snapshot {snapshot.id} is saved, but {hooks.post_failure}; see its messages"
        )
    stages = {stage: job.stages[stage] for stage in _STAGES}
    return BackupResult(
        snapshot=snapshot,
        tracking={member.name: tracking for member, tracking in done},
        bytes_read=job.counts["read"],
        bytes_skipped=max(0, snapshot.size - job.counts["read"]),
        bytes_zero=job.counts["zero"],
        bytes_new=job.counts["new"],
        bytes_uploaded=job.counts["uploaded"],
        seconds=job.seconds,
        requests=job.requests,
        stages=stages,
        bottleneck=_bottleneck(stages),
        warnings=job.warnings,
    )


def _check(sources: Sequence[Source], name: str) -> None:
    if not sources:
        raise UsageError("there is nothing to back up; give a source")
    if len({source.identity for source in sources}) < len(sources):
        raise UsageError("a source is given twice; give each once")
    check_name(name)
    for source in sources:
        check_utf8("a source's identity", source.identity)


def _parent_tokens(repo: Repo, name: str, chosen: StoredSnapshot | None) -> list[str]:
    parent = chosen or newest_parent(repo, repo.name_tag(name), look(repo))
    return [member.token for member in parent.record.members if member.token] if parent else []


def _warn_of_surprises(repo: Repo, lease: Lease, source: str) -> None:
    if lease.key.time > time.time_ns() + _CLOCK_SLACK:
        repo.job.warn("an earlier snapshot's time is in the future; check both hosts' clocks")
    if lease.parent is None:
        return
    parent = lease.parent.record
    if (parent.host, parent.source) != (host_name(), source):
        repo.job.warn(
            f"the parent snapshot was made on {parent.host} from {parent.source}, and this one is "
            f"made on {host_name()} from {source}; check that they are the same volume"
        )


@contextlib.contextmanager
def _start_run(repo: Repo, lease: Lease, options: BackupOptions) -> Iterator[Run]:
    """If the context ends without an exception, every pack is durable and indexed."""
    job, budget = repo.job, repo.job.budget
    damage = read_damage(repo, lambda error: job.warn(f"{error}; run `blockhaul verify`"))
    dedupe = Dedupe(repo, lease, damage)
    with Pool(job, budget.pack_buffers + 2, "upload") as uploads:
        buffers = BufferPool(budget.pack_size, budget.pack_buffers)
        data = PackWriter(repo, DATA, buffers, uploads, dedupe.note_durable)
        meta = PackWriter(repo, META, BufferPool(_META_PACK_SIZE, 2), uploads)
        yield Run(repo, lease, damage, dedupe, data, meta, options.compression, not options.rescan)
        start = time.perf_counter()
        meta.flush()
        data.finish()
        dedupe.write_index()
        meta.finish()
        job.spend({"upload": (time.perf_counter() - start) * budget.workers})  # all of them wait


def _backup_member(
    run: Run, capture: Instant, origin: str, options: BackupOptions
) -> tuple[Member, str]:
    repo, captured, alone = run.repo, capture.volumes[origin], len(capture.volumes) == 1
    unreadable: list[DamageError] = []
    old = run.lease.parent and match_member(run.lease.parent, captured.name, origin, alone=alone)
    block_size = options.block_size or (old or repo.config).block_size
    parent = None
    if old and old.block_size == block_size:
        parent = MapReader(NodeReader(repo, lambda _, error: unreadable.append(error)), old)
    try:
        if parent is None:
            missing = "the parent has no such volume" if run.lease.parent else "there is no parent"
            raise UntrackedError("the block size has changed" if old else missing)
        dirty = dirty_runs(repo, captured.volume, parent, _changes(run, captured, parent, options))
        member = backup_volume(run, captured, origin, block_size, parent, dirty)
        if not unreadable:
            return member, TRACKING_USED
        reason = "the parent's map is damaged"
    except UntrackedError as error:
        reason = "the parent's map is damaged" if unreadable else str(error)
    expected = options.changed is not None or (old and (captured.changes_since or old.token))
    if expected and not options.rescan:
        repo.job.warn(f"reading all of {captured.name}, because {reason}")
    member = backup_volume(run, captured, origin, block_size, parent, None)
    if unreadable:
        repo.job.warn(f"{unreadable[0]}. This snapshot does not need it; run `blockhaul verify`")
    return member, reason


def _changes(
    run: Run, captured: CapturedVolume, parent: MapReader, options: BackupOptions
) -> Sequence[Extent]:
    if options.rescan:
        raise UntrackedError("a rescan was asked for")
    if options.changed is not None:
        changes = options.changed
    elif captured.changes_since is None:
        raise UntrackedError("the source does not track changes")
    elif parent.member.token is None:
        raise UntrackedError("the parent was made without change tracking")
    else:
        changes = list(captured.changes_since(parent.member.token))
    is_news = run.lease.parent and run.lease.parent.record.avoided != run.damage.digest
    if run.damage and is_news and any(DamageTracer(run.repo, run.damage).extents(parent.member)):
        raise UntrackedError("damage was found in the parent")
    return changes


def _bottleneck(stages: Mapping[str, float]) -> str:
    """Workers that wait for a quarter of their time are not what holds the job back."""
    wait = max(_WAITS, key=stages.__getitem__)
    return wait if stages[wait] >= sum(stages.values()) / 4 else max(stages, key=stages.__getitem__)

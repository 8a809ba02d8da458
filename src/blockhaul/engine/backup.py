"""Making a snapshot. It is committed last, when all that it refers to is durable."""

import contextlib
import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from blockhaul.engine.backup_members import Members, committed_tokens
from blockhaul.engine.backup_options import BackupOptions as BackupOptions
from blockhaul.engine.backup_run import start_run
from blockhaul.engine.catalog import Snapshot, describe, find_snapshot
from blockhaul.engine.files.problems import FileProblem
from blockhaul.engine.instant import Hooks, Instant, capture_all
from blockhaul.engine.names import check_name, check_utf8
from blockhaul.repository.leases import Lease, newest_parent, take_lease
from blockhaul.repository.prunes import look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import VOLUME, SnapshotRecord, StoredSnapshot, original_of
from blockhaul.runtime.errors import PostCommandError, UsageError
from blockhaul.runtime.job import Requests
from blockhaul.runtime.rdma_use import RdmaUse
from blockhaul.volumes.source import Request, Source
from blockhaul.volumes.tree_sources import DirectorySource

_WAITS = ("read", "upload")
_STAGES = ("read", "hash", "dedupe", "compress", "seal", "upload")
_CLOCK_SLACK = 60 * 10**9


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
    rdma: RdmaUse
    stages: Mapping[str, float]
    """The workers' seconds in each stage. `read` and `upload` are waits."""
    bottleneck: str
    warnings: tuple[str, ...]
    bytes_renewed: int = 0
    """Old blocks that were stored again, because they lay scattered; before compression."""
    resumed: bool = False
    """Whether it went on from the checkpoint of an interrupted backup."""
    levels: Mapping[int, int] = field(default_factory=dict)
    """The bytes that shrank at each zstd level, before compression."""
    problems: tuple[FileProblem, ...] = ()
    """Paths that were left out, or that changed while they were read: 1,000 a tree at most."""


def backup(repo: Repo, sources: Sequence[Source], options: BackupOptions) -> BackupResult:
    source = ",".join(source.identity for source in sources)
    name = source if options.name is None else options.name
    _check(sources, name)
    if any(isinstance(each, DirectorySource) for each in sources):
        repo.job.budget = repo.job.budget.for_small_files()
    with contextlib.nullcontext() if options.original else repo.job.backing_up(name):
        return _backup(repo, sources, options, name, source)


def _backup(
    repo: Repo, sources: Sequence[Source], options: BackupOptions, name: str, source: str
) -> BackupResult:
    job = repo.job
    chosen = options.base if options.parent is None else find_snapshot(repo, options.parent)
    tokens = functools.cache(lambda: _parent_tokens(repo, name, chosen))
    request = Request(repo.owner, job.warn, name, tokens, job.sleep, repo.backend.location)
    hooks = Hooks(options.pre_command, options.post_command, request, source)
    with contextlib.ExitStack() as stack:
        capture = stack.enter_context(capture_all(sources, request, hooks))
        if options.changed is not None and [each.kind for each in capture.members.values()] != [
            VOLUME
        ]:
            raise UsageError("--changed describes one volume; back up one source with it")
        original = options.original
        moment = original.key.time if original else capture.moment()
        lease = stack.enter_context(
            take_lease(repo, name, moment, chosen, keep_time=bool(original))
        )
        resumed = lease.parent is not None and lease.parent.record.partial
        record = _record(lease, capture, name, source, options)
        if original is None:
            _warn_of_surprises(repo, lease, capture.host, source)
        with start_run(repo, lease, options) as run:
            members = Members(run, capture, record)
            done = [members.back_up(origin) for origin in capture.members]
            if original:  # a capture has its volumes before its trees
                places = {each.name: n for n, each in enumerate(original.record.members)}
                done.sort(key=lambda each: places.get(each[0].name, 0))
            capture.confirm()
            hooks.release()
        record = replace(record, members=[each for each, _ in done], avoided=run.damage.digest)
        snapshot = describe(lease.commit(record))
    if hooks.post_failure:
        raise PostCommandError(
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
        rdma=job.rdma,
        stages=stages,
        bottleneck=_bottleneck(stages),
        warnings=job.warnings,
        bytes_renewed=job.counts["renewed"],
        resumed=resumed,
        levels=run.level.used,
        problems=tuple(members.problems),
    )


def _record(
    lease: Lease, capture: Instant, name: str, source: str, options: BackupOptions
) -> SnapshotRecord:
    """The snapshot to be, without its members."""
    parent = lease.parent
    record = SnapshotRecord(
        name=name,
        host=capture.host,
        source=source,
        tags=list(dict.fromkeys(options.tags)),
        parent=(parent.record.parent if parent.record.partial else parent.key.id)
        if parent
        else None,
        members=[],
        attachments=dict(capture.attachments),
        avoided=b"",
        frozen=capture.frozen,
        hooked=options.pre_command is not None or capture.hooked,
    )
    if options.original is None:
        return record
    kept = options.original.record
    details = {each: getattr(kept, each) for each in ("host", "source", "frozen", "hooked")}
    return replace(record, original=original_of(options.original), **details)


def _check(sources: Sequence[Source], name: str) -> None:
    if not sources:
        raise UsageError("there is nothing to back up; give a source")
    if len({source.identity for source in sources}) < len(sources):
        raise UsageError("a source is given twice; give each once")
    check_name(name)
    for source in sources:
        check_utf8("a source's identity", source.identity)


def _parent_tokens(repo: Repo, name: str, chosen: StoredSnapshot | None) -> list[str]:
    parent = chosen or newest_parent(repo, repo.name_tag(name), look(repo), or_checkpoint=True)
    return committed_tokens(parent.record) if parent else []


def _warn_of_surprises(repo: Repo, lease: Lease, host: str, source: str) -> None:
    if lease.key.time > time.time_ns() + _CLOCK_SLACK:
        repo.job.warn("an earlier snapshot's time is in the future; check both hosts' clocks")
    if lease.parent is None:
        return
    parent = lease.parent.record
    if (parent.host, parent.source) != (host, source):
        repo.job.warn(
            f"the parent snapshot was made on {parent.host} from {parent.source}, and this one is "
            f"made on {host} from {source}; check that they are the same volume"
        )


def _bottleneck(stages: Mapping[str, float]) -> str:
    """Workers that wait for a quarter of their time are not what holds the job back."""
    wait = max(_WAITS, key=stages.__getitem__)
    return wait if stages[wait] >= sum(stages.values()) / 4 else max(stages, key=stages.__getitem__)

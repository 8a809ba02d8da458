"""For each member of a backup: what to build on, what to read, and what a checkpoint says of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from msgspec.structs import replace

from blockhaul.engine.backup_run import Run
from blockhaul.engine.backup_volume import backup_volume
from blockhaul.engine.catalog import match_member
from blockhaul.engine.damage import DamageTracer
from blockhaul.engine.files.problems import FileProblem
from blockhaul.engine.instant import Instant
from blockhaul.engine.runs import coarsened, merged, runs_from
from blockhaul.engine.tracking import TRACKING_USED, check_spots, dirty_runs
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.maps import FANOUT, top_level
from blockhaul.repository.snapshots import Member, Resume, SnapshotRecord
from blockhaul.runtime.errors import DamageError, VolumeError
from blockhaul.volumes.base import Extent
from blockhaul.volumes.source import CapturedTree, CapturedVolume, UntrackedError

_MOST_RUNS = 16384  # that a checkpoint lists; with more, a resume also reads what lies between
_DAMAGED = "the parent's map is damaged"
_NO_PARENT = "there is no parent"
_RESCAN = "a rescan was asked for"


@dataclass(frozen=True)
class _Old:
    member: Member
    resume: Resume | None  # if it is a checkpoint's

    @property
    def committed_token(self) -> str | None:
        return self.resume.parent_token if self.resume else self.member.token


def committed_tokens(record: SnapshotRecord) -> list[str]:
    """A source does not move its tracking on for a checkpoint, so these are the last snapshot's."""
    tokens = (_Old(each, record.resume.get(each.name)).committed_token for each in record.members)
    return [token for token in tokens if token]


class Members:
    """`record` is the snapshot to be, without its members."""

    def __init__(self, run: Run, capture: Instant, record: SnapshotRecord) -> None:
        self._run = run
        self._capture = capture
        self._record = record
        self._done: dict[str, _Old] = {}  # by origin
        self._unreadable: list[DamageError] = []
        self.problems: list[FileProblem] = []

    def back_up(self, origin: str) -> tuple[Member, str]:
        """The member, and "used" if only its changes were read, or else why not."""
        captured = self._capture.members[origin]
        if isinstance(captured, CapturedTree):
            return self._back_up_tree(origin, captured)
        return self._back_up_volume(origin, captured)

    def _back_up_tree(self, origin: str, captured: CapturedTree) -> tuple[Member, str]:
        from blockhaul.engine.files.backup import TreeBackup  # a volume does without its imports

        def checkpoint(member: Member) -> None:
            self._checkpoint({origin: _Old(member, None)})

        old = self._old(origin)
        backup = TreeBackup(self._run, captured, self._kept(origin), checkpoint)
        member = backup.run(old.member if old else None)
        if captured.root not in (None, member.root):
            raise VolumeError(f"the source of {captured.name} has changed since the snapshot")
        if original := self._original(captured):
            member = replace(member, problems=max(member.problems, original.problems))
        elif old and _is_empty(member) and not _is_empty(old.member):
            step = "what writes it" if captured.tree.is_stream else "that it is mounted"
            self._run.repo.job.warn(
                f"{captured.name} is empty, though the last snapshot of it was not; check {step}, "
                "since keep-rules count this snapshot like any other"
            )
        self._done[origin] = _Old(member, None)
        self.problems += backup.problems
        if old is None:
            return member, "the parent has no such member" if self._run.lease.parent else _NO_PARENT
        if self._run.options.rescan:
            return member, _RESCAN
        return member, "a stream is read in full" if captured.tree.is_stream else TRACKING_USED

    def _back_up_volume(self, origin: str, captured: CapturedVolume) -> tuple[Member, str]:
        run, options = self._run, self._run.options
        self._unreadable = []
        old = self._old(origin)
        block_size = options.block_size or (old.member if old else run.repo.config).block_size
        if original := self._original(captured):
            block_size = original.block_size
        try:
            if old is None:
                reason = "the parent has no such volume" if run.lease.parent else _NO_PARENT
                raise UntrackedError(reason)
            if old.member.block_size != block_size:
                raise UntrackedError("the block size has changed")
            parent = self._map(old.member)
            member = self._store(origin, block_size, parent, self._dirty(captured, old, parent))
            if not self._unreadable:
                return member, TRACKING_USED
            reason = _DAMAGED
        except UntrackedError as error:
            reason = _DAMAGED if self._unreadable else str(error)
        tracks = old and (captured.changes_since or old.member.token)
        if (tracks or options.changed is not None) and not (options.rescan or original):
            run.repo.job.warn(f"reading all of {captured.name}, because {reason}")
        old = self._old(origin)  # after a checkpoint, only that one is protected
        usable = old.member if old and old.member.block_size == block_size else None
        member = self._store(origin, block_size, self._map(usable) if usable else None, None)
        if self._unreadable:
            run.repo.job.warn(
                f"{self._unreadable[0]}. This snapshot does not need it; run `blockhaul verify`"
            )
        return member, reason

    def _store(
        self, origin: str, block_size: int, parent: MapReader | None, dirty: list[range] | None
    ) -> Member:
        captured, old = self._capture.members[origin], self._old(origin)
        assert isinstance(captured, CapturedVolume)
        token, touched = (old.committed_token if old else None), dirty
        if old and old.resume and dirty is not None:
            earlier = old.resume.touched
            touched = None if earlier is None else _union(dirty, earlier)
        whole = [range(FANOUT ** top_level(captured.volume.size, block_size))]

        def state(member: Member, position: int | None) -> _Old:
            if self._unreadable:  # the map may lack blocks that were to be inherited
                return _Old(member, Resume(None, None, token))
            rest = (
                [] if position is None else runs_from(whole if dirty is None else dirty, position)
            )
            return _Old(member, Resume(_listed(rest), _listed(touched), token))

        def checkpoint(member: Member, position: int) -> MapReader:
            self._checkpoint({origin: state(member, position)})
            return self._map(member)

        member = backup_volume(
            self._run,
            captured,
            self._kept(origin),
            block_size,
            parent,
            dirty,
            checkpoint,
        )
        self._done[origin] = state(member, None)
        return member

    def _checkpoint(self, current: dict[str, _Old]) -> None:
        """It carries the volumes that are still to come too, as they were, to keep them alive."""
        self._capture.confirm()
        members: list[Member] = []
        resume: dict[str, Resume] = {}
        for origin, captured in self._capture.members.items():
            if found := current.get(origin) or self._done.get(origin) or self._old(origin):
                members.append(replace(found.member, name=captured.name, origin=self._kept(origin)))
                resume |= {captured.name: found.resume} if found.resume else {}
        self._run.checkpoint(
            replace(self._record, members=members, attachments={}, partial=True, resume=resume)
        )

    def _old(self, origin: str) -> _Old | None:
        parent, members = self._run.lease.parent, self._capture.members
        captured, is_alone = members[origin], len(members) == 1
        found = parent and match_member(
            parent, captured.name, self._kept(origin), alone=is_alone, kind=captured.kind
        )
        return _Old(found, parent.record.resume.get(found.name)) if parent and found else None

    def _kept(self, origin: str) -> str:
        return self._run.options.recorded_origin(self._capture.members[origin].name, origin)

    def _original(self, captured: CapturedVolume | CapturedTree) -> Member | None:
        original = self._run.options.original
        members = original.record.members if original else []
        return next((member for member in members if member.name == captured.name), None)

    def _map(self, member: Member) -> MapReader:
        nodes = NodeReader(self._run.repo, lambda _, error: self._unreadable.append(error))
        return MapReader(nodes, member)

    def _dirty(self, captured: CapturedVolume, old: _Old, parent: MapReader) -> list[range]:
        run = self._run
        if run.options.rescan:
            raise UntrackedError(_RESCAN)
        changes, unsure = self._changes(captured, old)
        is_news = run.lease.parent and run.lease.parent.record.avoided != run.damage.digest
        if run.damage and is_news and any(DamageTracer(run.repo, run.damage).extents(old.member)):
            raise UntrackedError("damage was found in the parent")
        dirty = _union(dirty_runs(captured.volume, parent, changes), unsure)
        if not run.options.trusts_changes:
            check_spots(run.repo, captured.volume, parent, dirty)
        return dirty

    def _changes(
        self, captured: CapturedVolume, old: _Old
    ) -> tuple[Sequence[Extent], Sequence[tuple[int, int]]]:
        """Since some state of the source, and the runs in which `old` may not hold that state."""
        changed = self._run.options.given_changes(captured.name, old.member.name)
        since = captured.changes_since
        if changed is None and since is None:
            raise UntrackedError("the source does not track changes")
        resume = old.resume or Resume(None, [], old.member.token)
        if since and old.member.token and resume.pending is not None:
            try:
                return list(since(old.member.token)), resume.pending
            except UntrackedError:  # most sources let go of a state that was never committed
                pass
        if resume.touched is None:
            raise UntrackedError("the interrupted backup had to, and its capture is gone")
        if changed is not None:
            return changed, resume.touched
        if since is None or resume.parent_token is None:
            raise UntrackedError("the parent was made without change tracking")
        return list(since(resume.parent_token)), resume.touched


def _is_empty(tree: Member) -> bool:
    return tree.entries <= 1 and not tree.size


def _union(runs: list[range], more: Sequence[tuple[int, int]]) -> list[range]:
    both: Iterator[range] = chain(runs, (range(*run) for run in more))
    return list(merged(sorted(both, key=lambda run: run.start))) if more else runs


def _listed(runs: Sequence[range] | None) -> list[tuple[int, int]] | None:
    return None if runs is None else [(r.start, r.stop) for r in coarsened(runs, _MOST_RUNS)]

"""Each kind of job on the real engine. It blocks, so each attempt has a thread."""

import dataclasses
import glob
import time

from msgspec.structs import replace

from blockhaul import api
from blockhaul.api import Budget, Observer, Repository, Snapshot
from blockhaul.api.pruning import DEFAULT_GRACE, DEFAULT_MAX_UNUSED
from blockhaul.fleet import protocol
from blockhaul.fleet.protocol import Kind, Order, Result
from blockhaul.fleet.spoke.drill import drill
from blockhaul.fleet.spoke.engine import JobError, job_tags
from blockhaul.fleet.spoke.gate import Gate
from blockhaul.fleet.spoke.restore import remove_leftover, restore, restored_already
from blockhaul.runtime.units import parse_zone

_MOST_NAMED = 3


class Work:
    """One attempt. Whatever it touches comes from the gate."""

    def __init__(self, order: Order, gate: Gate, budget: Budget, observer: Observer) -> None:
        self._order = order
        self._gate = gate
        self._budget = budget
        self._observer = observer

    def run(self) -> Result:
        match task := self._order.task:
            case protocol.Backup():
                return self._backup(task)
            case protocol.Restore():
                return self._restore(task)
            case protocol.Copy():
                return self._copy(task)
            case protocol.Prune():
                return self._prune(task)
            case protocol.Verify():
                return self._verify(task)
            case protocol.Drill():
                return self._drill(task)

    def committed(self) -> Result | None:
        """The other kinds change nothing when they are run again."""
        task = self._order.task
        if isinstance(task, protocol.Backup):
            with self._open(task.repository, "backup") as repository:
                snapshot = self._own_snapshot(repository, task)
        elif isinstance(task, protocol.Restore):
            snapshot = self._restored_already(task)
        else:
            return None
        if snapshot is None:
            return None
        self._observer.warning("an earlier attempt did the work, and its figures are lost")
        return _about(snapshot)

    def _open(self, name: str, kind: Kind) -> Repository:
        return self._gate.repository(name, kind).open(self._observer)

    def _waiting(self) -> None:
        self._observer.progress(api.Progress("waiting for another job at this path", 0, 0))

    def _own_snapshot(self, repository: Repository, task: protocol.Backup) -> Snapshot | None:
        # One that is unreadable protects nothing, so the job had better run again.
        found = repository.snapshots(task.name, on_damage=lambda error: None)
        return next((each for each in found if {*job_tags(self._order)} <= {*each.tags}), None)

    def _restored_already(self, task: protocol.Restore) -> Snapshot | None:
        """If not, the restore itself refuses a target that exists."""
        with self._gate.target(task, self._waiting):
            remove_leftover(task, self._order.job)
            with self._open(task.repository, "restore") as repository:
                return restored_already(repository, task, self._budget)

    def _backup(self, task: protocol.Backup) -> Result:
        pre, post = self._gate.command(task.pre_command), self._gate.command(task.post_command)
        tags = [*(tag for tag in task.tags if not tag.startswith("job:")), *job_tags(self._order)]
        with (
            self._gate.source(task, self._waiting) as source,
            self._open(task.repository, "backup") as repository,
        ):
            try:
                done = repository.backup(
                    source,
                    name=task.name,
                    tags=tags,
                    pre_command=pre,
                    post_command=post,
                    budget=self._budget,
                )
            except api.PostCommandError as error:  # a retry would find the snapshot, and hide this
                raise JobError(str(error)) from None
        if count := sum(member.problems for member in done.snapshot.members):
            self._observer.warning(f"{count:,} paths could not be read whole, or changed meanwhile")
        return replace(
            _about(done.snapshot),
            bytes_read=done.bytes_read,
            bytes_new=done.bytes_new,
            bytes_uploaded=done.bytes_uploaded,
            seconds=done.seconds,
            stages=dict(done.stages),
            tracking=dict(done.tracking),
        )

    def _restore(self, task: protocol.Restore) -> Result:
        with (
            self._gate.target(task, self._waiting),
            self._open(task.repository, "restore") as repository,
        ):
            done = restore(repository, task, self._order.job, self._budget)
        if done.created:
            self._observer.warning(f"the new volume is {done.created}")
        return replace(
            _about(done.snapshot),
            bytes_read=done.bytes_read,
            bytes_written=done.bytes_written,
            bytes_downloaded=done.bytes_downloaded,
            seconds=done.seconds,
            tracking=dict(done.tracking),
        )

    def _copy(self, task: protocol.Copy) -> Result:
        with self._open(task.repository, "copy") as source, self._open(task.to, "copy") as other:
            done = source.copy(other, task.snapshots or None, budget=self._budget)
        result = Result(
            snapshots=sum(each.state == "copied" for each in done.snapshots),
            bytes_read=done.bytes_read,
            bytes_new=done.bytes_new,
            bytes_downloaded=done.bytes_downloaded,
            bytes_uploaded=done.bytes_uploaded,
            seconds=done.seconds,
        )
        damaged = (each for each in done.snapshots if each.state == "damaged")
        _refuse_damage([f"snapshot {each.id}: {each.error}" for each in damaged], result)
        for each in done.snapshots if task.snapshots else ():
            if each.state in ("forgotten", "pruned"):
                problem = f"snapshot {each.id} has no copy in {task.to}: it was {each.state}"
                raise JobError(f"{problem}; copy a newer one", result=result)
        return result

    def _prune(self, task: protocol.Prune) -> Result:
        known, began = self._gate.repository(task.repository, "prune"), time.monotonic()
        grace = max(known.least_grace, DEFAULT_GRACE if task.grace is None else task.grace)
        if task.free_space and task.grace is not None and task.grace < grace:
            self._observer.warning("the grace is longer than was asked, by the spoke's least-grace")
        unused = DEFAULT_MAX_UNUSED if task.max_unused is None else task.max_unused
        damaged, result = list[str](), Result()
        with known.open(self._observer) as repository:
            if task.keep:
                within = max(task.keep.within, known.keep_within)
                keep = dataclasses.replace(task.keep, within=within)
                decisions = self._forget(repository, task, keep)
                result = Result(snapshots=sum(not each.reasons for each in decisions))
                damaged += [f"snapshot {d.id} is unreadable" for d in decisions if d.name is None]
            if task.free_space:
                done = repository.prune(max_unused=unused, grace=grace, budget=self._budget)
                result = replace(result, bytes_freed=done.bytes_freed)
                damaged += [f"pack {each} is damaged" for each in done.damaged_packs]
                if done.waiting_for:
                    self._observer.warning("backups are running, so the next prune ends this one")
        result = replace(result, seconds=time.monotonic() - began)
        _refuse_damage(damaged, result)
        return result

    def _forget(
        self, repository: Repository, task: protocol.Prune, keep: api.Keep
    ) -> tuple[api.Decision, ...]:
        names, zone = [glob.escape(name) for name in task.names], parse_zone(task.time_zone)
        try:
            return repository.forget_by_rules(
                keep, names=names, tags=task.tags, zone=zone
            ).decisions
        except api.NoSnapshotError:  # as before the first backup
            return ()

    def _verify(self, task: protocol.Verify) -> Result:
        with self._open(task.repository, "verify") as repository:
            share = task.read_data or False
            done = repository.verify(task.snapshot, read_data=share, budget=self._budget)
        result = Result(
            snapshots=done.snapshots, bytes_downloaded=done.bytes_downloaded, seconds=done.seconds
        )
        _refuse_damage(list(done.problems), result)
        return result

    def _drill(self, task: protocol.Drill) -> Result:
        with self._open(task.repository, "drill") as repository:
            snapshot = repository.find(task.snapshot)
            try:
                proved = drill(repository, snapshot, self._budget, self._observer)
            except api.DamageError as error:
                problem = f"snapshot {snapshot.id} does not restore: {error}"
                raise JobError(problem, damaged=True, result=_about(snapshot)) from None
        return _about(snapshot, proved)


def _about(snapshot: Snapshot, result: Result | None = None) -> Result:
    return replace(
        result or Result(),
        snapshot=snapshot.id,
        name=snapshot.name,
        time=snapshot.time,
        size=snapshot.size,
    )


def _refuse_damage(problems: list[str], result: Result) -> None:
    if problems:
        more = len(problems) - _MOST_NAMED
        named = "; ".join(problems[:_MOST_NAMED]) + f"; and {more:,} more" * (more > 0)
        step = "on the spoke, `blockhaul verify --read-data` shows its extent"
        raise JobError(f"damage found: {named}; {step}", damaged=True, result=result)

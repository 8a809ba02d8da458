"""A hub's jobs, as Backups, Restores and Moves named after them. A repeat finds its own again."""

import asyncio
import contextlib
import re
from fnmatch import fnmatchcase
from typing import TypeVar

import msgspec

from blockhaul.fleet import protocol
from blockhaul.fleet.spoke.engine import Engine, JobError, Running, job_tags
from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import hub_leftovers, kinds, specs, tags
from blockhaul.kubernetes.operator.client import ApiError
from blockhaul.kubernetes.operator.enrolment import SpokeFile
from blockhaul.kubernetes.operator.hub_inventory import take_inventory
from blockhaul.kubernetes.operator.moves import Moves
from blockhaul.kubernetes.operator.objects import Backup, Context, Repository, Restore
from blockhaul.runtime.backoff import INCURABLE, pauses
from blockhaul.runtime.errors import BlockhaulError, CancelledError, DamageError
from blockhaul.runtime.units import parse_duration

_Run = TypeVar("_Run", Backup, Restore)
_Result = TypeVar("_Result", bound=orders.Result)
_LOCATOR = re.compile(r"(pvc|vm):([a-z0-9-]{1,63})/([a-z0-9][-a-z0-9.]{0,252})")
_FIRST_PAUSE, _LAST_PAUSE = 0.2, 3.0


class ClusterEngine(Engine):
    def __init__(self, context: Context, file: SpokeFile) -> None:
        self._context, self._file = context, file

    async def discover(self, session: str) -> protocol.Inventory:
        return await take_inventory(self._context, self._file, session)

    async def committed(self, order: protocol.Order, running: Running) -> None:
        """`run` takes up the object of an earlier attempt, so a repeat does no harm."""

    async def run(self, order: protocol.Order, running: Running) -> protocol.Result:
        repository = await self._repository(order.task.repository)
        match task := order.task:
            case protocol.Backup():
                return await self._back_up(order, task, repository, running)
            case protocol.Restore():
                return await self._restore(order, task, repository, running)
            case protocol.Prune():
                return await self._prune(order, task, repository, running)
        raise JobError("a cluster does backups, restores and prunes; give this job to a machine")

    async def reported(self, order: protocol.Order, report: protocol.Report) -> None:
        """A Backup stays, since it stands for its snapshot."""
        namespace = order.task.repository.partition("/")[0]
        is_last = report.state == "succeeded" or not report.retryable
        if is_last and isinstance(order.task, protocol.Restore) and self._file.covers(namespace):
            with contextlib.suppress(BlockhaulError):  # then it expires
                if restore := await Restore.load(self._context, namespace, _name_of(order)):
                    await restore.delete()

    async def _repository(self, spelled: str) -> Repository:
        namespace, _, name = spelled.partition("/")
        found = None
        if _LOCATOR.fullmatch(f"pvc:{spelled}") and self._file.covers(namespace):
            found = await Repository.load(self._context, namespace, name)
        if found is None:
            raise JobError(f"this cluster offers no repository {spelled!r}; write NAMESPACE/NAME")
        return found

    async def _back_up(
        self, order: protocol.Order, task: protocol.Backup, repository: Repository, running: Running
    ) -> protocol.Result:
        kind, name = _locate(task.source, repository)
        if task.pre_command or task.post_command:
            raise JobError("a hub cannot run commands in a cluster; use a Schedule with hooks")
        spec = specs.BackupSpec(
            repository=repository.name,
            pvcs=[name] * (kind == "pvc"),
            vms=[name] * (kind == "vm"),
            tags=list(dict.fromkeys([*task.tags, *job_tags(order)])),
        )
        backup = await self._follow(Backup, order, repository.namespace, spec, running)
        [item] = backup.status.items
        return protocol.Result(
            snapshot=item.snapshot,
            name=tags.snapshot_name(self._context.settings, backup.namespace, item.name),
            time=item.time,
            size=item.size,
            bytes_read=item.bytes_read,
            bytes_uploaded=item.bytes_uploaded,
            tracking={name: item.tracking} if item.tracking else {},
            warnings=(item.message,) * bool(item.message),
        )

    async def _restore(
        self,
        order: protocol.Order,
        task: protocol.Restore,
        repository: Repository,
        running: Running,
    ) -> protocol.Result:
        kind, name = _locate(task.target, repository)
        rules = [each for each in self._file.targets if fnmatchcase(task.target, each.match)]
        if not rules:
            raise JobError(f"the cluster allows no restore to {task.target}; add it to [[targets]]")
        if task.overwrite and not any(each.overwrite for each in rules):
            raise JobError(f"the cluster lets nothing overwrite {task.target}; choose a new name")
        if task.member or task.paths:
            raise JobError("a cluster restores whole snapshots; leave the member and the paths out")
        describe = orders.Describe(snapshot=task.snapshot)
        stored = (await _move(order, repository, describe, orders.Described, running)).snapshot
        old = (tags.item_name(stored.name) or "").removeprefix("vm/")
        if kind == "pvc" and len(stored.members) == 1:
            rename = specs.Renaming(pvcs={stored.members[0].name: name})
        elif kind == "vm" and stored.name.startswith("vm:"):
            disks = {each.name: f"{name}-{each.name}" for each in stored.members if name != old}
            rename = specs.Renaming(vms={old: name}, pvcs=disks)
        else:
            raise JobError(f"the snapshot of {stored.name} does not fit {task.target}")
        spec = specs.RestoreSpec(
            repository=repository.name,
            snapshot=stored.id,
            rename=rename,
            overwrite=task.overwrite,
            create_vms=kind == "vm",
        )
        restore = await self._follow(Restore, order, repository.namespace, spec, running)
        [item] = restore.status.items
        if restore.status.phase != "Completed":
            raise JobError(item.message)
        return protocol.Result(
            snapshot=item.snapshot, size=item.size, bytes_written=item.bytes_written
        )

    async def _prune(
        self, order: protocol.Order, task: protocol.Prune, repository: Repository, running: Running
    ) -> protocol.Result:
        forgotten = freed = None
        if task.keep:
            prefix = f"{self._context.settings.cluster_name}/{repository.namespace}/"
            names = [
                n
                for n in task.names
                if tags.item_name(n) and n.partition(":")[2].startswith(prefix)
            ]
            if len(task.tags) != 1 or not names:
                raise JobError("a cluster forgets by one tag, and only among its own snapshots")
            forget = orders.Forget(
                tag=task.tags[0], names=names, keep=task.keep, zone=task.time_zone
            )
            forgotten = (
                await _move(order, repository, forget, orders.Forgotten, running)
            ).forgotten
            await repository.annotate(
                kinds.SYNC_NOW, kinds.digest(order.job, order.key, order.attempt)
            )
        if task.free_space:
            grace = max(parse_duration(repository.spec.prune.grace), task.grace or 0)
            prune = orders.Prune(grace=grace, max_unused=task.max_unused)
            freed = (await _move(order, repository, prune, orders.Pruned, running)).bytes_freed
        return protocol.Result(snapshots=forgotten, bytes_freed=freed)

    async def _follow(
        self,
        kind: type[_Run],
        order: protocol.Order,
        namespace: str,
        spec: specs.Spec,
        running: Running,
    ) -> _Run:
        """Returns it once it has ended with data. One that failed is deleted, for the next try."""
        name, waits = _name_of(order), pauses(_FIRST_PAUSE, _LAST_PAUSE)
        metadata = {"name": name, "labels": {kinds.OWNER: name}}
        body = {"metadata": metadata, "spec": msgspec.to_builtins(spec)}
        try:
            await self._context.cluster.create(kind.kind, namespace, body)
        except ApiError as error:
            raise JobError(str(error), retryable=not error.is_refusal) from None
        while run := await kind.load(self._context, namespace, name):
            status = run.status
            if status.phase in ("Completed", "PartiallyFailed"):
                return run
            if status.is_finished or running.stop.is_set():
                await run.delete()
            if status.is_finished and not running.stop.is_set():
                raise JobError(status.message or f"it is {status.phase}", retryable=True)
            # Its own time limit ends one that hangs.
            running.alive(
                protocol.Progress(status.phase or "", status.bytes_done, status.bytes_total)
            )
            await asyncio.sleep(next(waits))
        raise CancelledError(f"the {kind.kind.name} {namespace}/{name} was deleted")


def _name_of(order: protocol.Order) -> str:
    return hub_leftovers.PREFIX + kinds.digest(order.job, order.key)


def _locate(locator: str, repository: Repository) -> tuple[str, str]:
    if not (found := _LOCATOR.fullmatch(locator)):
        raise JobError(f"{locator!r:.300} is not pvc:NAMESPACE/NAME or vm:NAMESPACE/NAME")
    if found[2] != repository.namespace:
        raise JobError(f"{locator} can use only a repository of its own namespace")
    return found[1], found[3]


async def _move(
    order: protocol.Order,
    repository: Repository,
    task: orders.Task,
    expected: type[_Result],
    running: Running,
) -> _Result:
    purpose, waits = type(task).__name__, pauses(_FIRST_PAUSE, _LAST_PAUSE)
    while True:
        moves = await Moves.of(repository, _name_of(order))
        if (move := moves.settled(purpose)) or running.stop.is_set():
            break
        await moves.start(purpose, repository, task)
        running.alive()
        await asyncio.sleep(next(waits))
    await moves.keep_only()
    if move is None:
        raise CancelledError("the hub cancelled the job")
    if (result := move.result(expected)) is None:
        is_final = move.reason in map(orders.reason_for, INCURABLE)
        is_damage = move.reason == orders.reason_for(DamageError)
        raise JobError(move.message, retryable=not is_final, damaged=is_damage)
    return result

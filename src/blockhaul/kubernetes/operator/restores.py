"""A Restore. For each item one mover describes the snapshot, and a second fills its PVCs."""

from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import hub_leftovers, kinds, occupancy, runs, tags
from blockhaul.kubernetes.operator.client import ApiError
from blockhaul.kubernetes.operator.moves import Attached, Move, Moves
from blockhaul.kubernetes.operator.objects import Backup, Context, Repository, Restore
from blockhaul.kubernetes.operator.specs import Renaming
from blockhaul.kubernetes.operator.statuses import Item
from blockhaul.kubernetes.operator.targets import Targets
from blockhaul.kubernetes.orders import clipped
from blockhaul.runtime.errors import BlockhaulError, UsageError
from blockhaul.runtime.units import counted

_HALF_WRITTEN = "; PVCs that existed may be half written, so restore them again"


async def reconcile(context: Context, namespace: str, name: str) -> float | None:
    if (restore := await Restore.load(context, namespace, name)) is None:
        return None
    status = restore.status
    if not status.is_finished and (status.phase == "Moving" or not restore.is_deleting):
        await restore.mark(protected=True, state=kinds.RUNNING)
        if status.phase != "Moving":
            await _begin(restore)
        if status.phase == "Moving":
            await _Pass(restore, await Moves.of(restore)).advance()
        if not status.is_finished:
            return runs.LOOK_EVERY
    await restore.mark(protected=False)
    return await hub_leftovers.expire(context.cluster, restore.kind, {"metadata": restore.metadata})


async def _begin(restore: Restore) -> None:
    try:
        if stop := runs.why_it_must_stop(restore, None):
            raise UsageError(stop)
        items = await _items(restore)
    except UsageError as error:
        await runs.finish(restore, str(error))
        return
    if isinstance(items, str):
        await runs.wait(restore, items)
        return
    repository = await runs.repository_of(restore)
    if (obstacle := runs.why_not_ready(restore, repository)) or repository is None:
        await runs.wait(restore, obstacle)
        return
    runs.begin(restore, repository, items)
    restore.status.phase = "Moving"
    await restore.save()
    await restore.event("Started", f"restoring {len(items)} PVCs and VMs from {repository.name}")


async def _items(restore: Restore) -> list[Item] | str:
    """Or else what it waits for."""
    spec = restore.spec
    if spec.backup is None:
        restore.status.repository = spec.repository or ""
        return [Item(name="snapshot", phase="Waiting", snapshot=spec.snapshot or "")]
    backup = await Backup.load(restore.context, restore.namespace, spec.backup)
    if backup is None or not backup.status.is_finished:
        return f"the Backup {spec.backup} " + ("has not ended" if backup else "does not exist")
    restore.status.repository = backup.spec.repository
    held = {each.name: each for each in backup.status.items}
    if unknown := sorted(set(spec.only) - set(held)):
        raise UsageError(f"the Backup has no {unknown[0]}; its status lists its items")
    if not (chosen := [each for name, each in held.items() if name in (spec.only or held)]):
        raise UsageError("the Backup holds nothing")
    claims = [claim for each in chosen for claim in (each.pvcs or [each.object_name])]
    _check_renaming(restore, claims, [each.object_name for each in chosen if each.is_vm])
    items = [Item(name=each.name, phase="Waiting", snapshot=each.snapshot) for each in chosen]
    for item, source in zip(items, chosen, strict=True):
        if not source.has_data:
            item.fail(f"the Backup does not hold it: there it is {source.phase}")
    return items


def _check_renaming(restore: Restore, claims: list[str], machines: list[str]) -> None:
    """With overwrite, a misspelled name would have the original written over."""
    rename = restore.spec.rename or Renaming()
    if unknown := sorted({*rename.pvcs} - {*claims} | {*rename.vms} - {*machines}):
        raise UsageError(f"rename names {unknown[0]:.253}, which is not among what is restored")
    if len({rename.pvcs.get(each, each) for each in claims}) < len({*claims}):
        raise UsageError("rename gives two volumes the same PVC; give each its own")


class _Pass:
    def __init__(self, restore: Restore, moves: Moves) -> None:
        self._restore, self._moves = restore, moves
        self._users: dict[str, str] | None = None
        self._obstacle = ""

    async def advance(self) -> None:
        restore, moves = self._restore, self._moves
        repository = await runs.repository_of(restore)
        stop = runs.why_it_must_stop(restore, repository)
        for item in self._open_items():
            try:
                await self._step(item, None if stop else repository)
            except BlockhaulError as error:
                if isinstance(error, ApiError) and not error.is_refusal:
                    raise
                self._fail(item, str(error))
            if stop and item.is_open:
                self._fail(item, stop)
        filling = [moves.get(_filling(each)) for each in self._open_items()]
        describing = [moves.get(_describing(each)) for each in self._open_items()]
        runs.show_progress(restore, filling + describing, self._obstacle)
        await restore.save()
        await moves.keep_only(*(p(i) for i in self._open_items() for p in (_describing, _filling)))
        if not (len(moves) or self._open_items()):
            ours = f"{kinds.MANAGED},{kinds.OWNER}={restore.uid}"
            for unfilled in await restore.cluster.all(kinds.CLAIM, restore.namespace, ours):
                await restore.cluster.delete(kinds.CLAIM, unfilled)
            await runs.finish(restore)

    def _open_items(self) -> list[Item]:
        return [each for each in self._restore.status.items if each.is_open]

    def _fail(self, item: Item, message: str) -> None:
        has_written = item.phase == "Moving" and self._restore.spec.overwrite
        item.fail(clipped(message, 300) + _HALF_WRITTEN * has_written)

    async def _step(self, item: Item, repository: Repository | None) -> None:
        """Without a repository, only what is done already is collected."""
        moves, purpose = self._moves, _describing(item)
        if (describing := moves.settled(purpose)) is None:
            if repository and len(moves) < self._restore.context.settings.max_movers:
                await moves.start(purpose, repository, orders.Describe(snapshot=item.snapshot))
            return
        if (described := describing.result(orders.Described)) is None:
            raise UsageError(describing.message)
        targets = Targets(self._restore, described)
        if filling := moves.get(_filling(item)):
            await self._follow(item, targets, filling, described.snapshot)
        elif repository:
            await self._fill(item, targets, repository, described)

    async def _fill(
        self, item: Item, targets: Targets, repository: Repository, described: orders.Described
    ) -> None:
        restore, stored = self._restore, described.snapshot
        if restore.spec.backup is None:
            machine = (tags.item_name(stored.name) or "").partition("vm/")[2]
            _check_renaming(restore, list(targets.claims), [machine])
        async with restore.context.starting_in(restore.namespace):
            missing = await targets.check()
            if user := await self._user_of(targets) or await self._other_run(targets):
                self._obstacle = f"waiting, because {user}"
                return
            item.phase, item.snapshot, item.time = "Moving", stored.id, stored.time
            item.pvcs, item.size = [*targets.claims.values()], sum(m.size for m in stored.members)
            for member in missing:
                await targets.create_claim(member)
            volumes = targets.volumes()
            attached = [
                Attached(path=each.path, mode=each.mode, claim=targets.claims[each.member])
                for each in volumes
            ]
            task = orders.Restore(snapshot=stored.id, volumes=volumes)
            await self._moves.start(_filling(item), repository, task, attached)

    async def _follow(
        self, item: Item, targets: Targets, move: Move, stored: orders.Stored
    ) -> None:
        item.phase, item.pvcs = "Moving", list(targets.claims.values())
        if not move.has_ended and (user := await self._user_of(targets)):
            raise UsageError(f"{user}, which began during the restore; stop it and restore again")
        if not move.is_settled:
            return
        if (result := move.result(orders.Restored)) is None:
            raise UsageError(move.message)
        await targets.hand_over()
        if stored.problems:
            item.note(f"its backup could not read {counted(stored.problems, 'file')}")
        try:
            item.note(await targets.create_vm())
            item.phase = "Completed"
        except BlockhaulError as error:
            if isinstance(error, ApiError) and not error.is_refusal:
                raise
            item.note(f"its disks are restored, but the VM was refused: {error}")
            item.phase = "Incomplete"
        item.bytes_written = max(result.bytes_written, 0)
        for warning in result.warnings:
            item.note(warning)
        counter = self._restore.context.metrics.bytes
        counter.labels(self._restore.namespace, "written").inc(item.bytes_written)

    async def _user_of(self, targets: Targets) -> str:
        """A pod that waits for a PVC counts too: it would start on a half-written one."""
        if self._users is None:
            self._users, restore = {}, self._restore
            async for pod in restore.cluster.each(
                kinds.POD, restore.namespace, f"!{kinds.MANAGED}"
            ):
                if pod["status"]["phase"] not in ("Succeeded", "Failed"):
                    self._users |= dict.fromkeys(occupancy.claims_of(pod), pod["metadata"]["name"])
        for name in targets.claims.values():
            if name in self._users:
                return f"the pod {self._users[name]} uses the PVC {name}"
        return await targets.running_vm()

    async def _other_run(self, targets: Targets) -> str:
        wanted = set(targets.claims.values())
        if taken := wanted & await occupancy.claims_being_restored(self._restore):
            return f"another restore is writing to the PVC {min(taken)}"
        if backup := await occupancy.backup_at_work(self._restore, wanted):
            return f"the Backup {backup} is cutting snapshots of the same PVCs"
        return ""


def _describing(item: Item) -> str:
    return f"describe {item.name}"


def _filling(item: Item) -> str:
    return f"fill {item.name}"

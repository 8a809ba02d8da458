"""A Backup: Pending, Snapshotting, Moving, and an end only once what it made is cleared away."""

from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import instant, kinds, occupancy, runs, snapshots, storing, tags
from blockhaul.kubernetes.operator.client import ApiError
from blockhaul.kubernetes.operator.hooks import HookError
from blockhaul.kubernetes.operator.moves import Moves
from blockhaul.kubernetes.operator.objects import Backup, Context, Repository
from blockhaul.kubernetes.operator.selection import claims_in, select
from blockhaul.kubernetes.operator.snapshots import UnfitError
from blockhaul.kubernetes.operator.statuses import seconds_since
from blockhaul.runtime.errors import CancelledError, UsageError

_MAX_ATTEMPTS = 3
_LOOK_AHEAD = 16  # items whose snapshots are not ready, after which a pass looks no further
_FORGET, _FORGET_AGAIN_AFTER = "forget", 120


async def reconcile(context: Context, namespace: str, name: str) -> float | None:
    if (backup := await Backup.load(context, namespace, name)) is None:
        return None
    if not (backup.status.is_finished or backup.spec.imported_from):
        if backup.is_deleting and not backup.status.attempt:
            await backup.mark(protected=False)
            return None
        await backup.mark(protected=True, state=kinds.RUNNING)
        delay = await _advance(backup)
        if not backup.status.is_finished:
            return delay
    forgets = backup.spec.deletion_policy == "Forget" and backup.status.phase != "Forgotten"
    if forgets and backup.is_deleting:
        if not await _forget(backup):
            return runs.LOOK_EVERY
        forgets = False
    has_data = backup.spec.imported_from or any(each.snapshot for each in backup.status.items)
    await backup.mark(protected=forgets, state=kinds.STORED if has_data else kinds.FAILED)
    return None


async def _advance(backup: Backup) -> float:
    status = backup.status
    status.repository = backup.spec.repository
    repository = await runs.repository_of(backup)
    stop = runs.why_it_must_stop(backup, repository)
    if status.phase == "Snapshotting":
        await backup.event("Interrupted", "undoing an interrupted instant", warning=True)
        await instant.undo(backup)
        await snapshots.discard(backup)
        if not stop and status.attempt >= _MAX_ATTEMPTS:
            stop = f"its instant was interrupted {_MAX_ATTEMPTS} times; see the operator's log"
        if not stop:
            status.attempt += 1
            await backup.save()
    elif status.phase != "Moving":
        if stop:
            await runs.finish(backup, stop)
        elif repository is None or not await _begin(backup, repository):
            obstacle = runs.why_not_ready(backup, repository)
            return await runs.wait(backup, obstacle) if obstacle else runs.LOOK_EVERY
        if status.is_finished:
            return 0
    if not stop and status.phase == "Snapshotting":
        stop = await _cut(backup)
    status.phase = "Moving"
    return await _move(backup, None if stop else repository, stop)


async def _begin(backup: Backup, repository: Repository) -> bool:
    """Returns False if it has to wait."""
    if runs.why_not_ready(backup, repository):
        return False
    try:
        items = await select(backup)
    except UsageError as error:
        await runs.finish(backup, str(error))
        return True
    async with backup.context.starting_in(backup.namespace):
        # Two instants would thaw each other's guests. Two movers would fight over a base.
        wanted = {claim for item in items for claim in claims_in(item)}
        if other := await occupancy.backup_at_work(backup, wanted, repository.name):
            await runs.wait(backup, f"the Backup {other} is at work on the same PVCs")
            return False
        # A half-written volume would pass for a good backup, and push one out of retention.
        half_written = await occupancy.claims_being_restored(backup)
        for item in items:
            if claims := half_written.intersection(claims_in(item)):
                item.fail(f"a Restore is writing to the PVC {min(claims)}; back it up after that")
        runs.begin(backup, repository, items)
        status = backup.status
        status.phase, status.attempt, status.tag = "Snapshotting", 1, tags.backup_tag(backup)
        await backup.save()
    await backup.event("Started", f"backing up {len(items)} PVCs and VMs to {repository.name}")
    return True


async def _cut(backup: Backup) -> str:
    """Returns why the Backup cannot go on."""
    try:
        await instant.Instant(backup).take()
    except (HookError, CancelledError) as error:
        return str(error)
    backup.status.phase = "Moving"
    await backup.save()
    if failed := [each for each in backup.status.items if not each.is_open]:
        await backup.event("ItemFailed", f"{failed[0].name}: {failed[0].message}", warning=True)
    return ""


async def _move(backup: Backup, repository: Repository | None, stop: str) -> float:
    """Without a repository, what is not stored yet is given up, for the reason in `stop`."""
    items, moves = backup.status.items, await Moves.of(backup)
    for item in (each for each in items if each.is_open):
        move = moves.get(item.name)
        if move and (move.is_settled or (stop and move.has_ended)):
            await storing.collect(backup, item, move)
        elif stop:
            item.fail(stop)
    if any(not each.is_open and moves.get(each.name) for each in items):
        await backup.save()
    await moves.keep_only(*(each.name for each in items if each.is_open))
    if repository:
        await _start_movers(backup, repository, moves)
    if not (len(moves) or any(each.is_open for each in items)):
        await snapshots.discard(backup)
        await runs.finish(backup, backup.status.hook_failure)
        return 0
    running = [moves.get(each.name) for each in items if each.is_open]
    obstacle = "" if len(moves) else "the VolumeSnapshots are not ready to use"
    runs.show_progress(backup, running, obstacle if running else "its movers are stopping")
    await backup.save()
    return runs.LOOK_EVERY


async def _start_movers(backup: Backup, repository: Repository, moves: Moves) -> None:
    """No more Moves exist than could run, so a pass costs the same whatever the Backup's size."""
    unready = 0
    for item in (each for each in backup.status.items if each.is_open):
        if moves.get(item.name):
            item.phase = "Moving"
        elif len(moves) < backup.context.settings.max_movers and unready < _LOOK_AHEAD:
            try:
                is_started = await storing.start(backup, repository, item, moves)
            except (UnfitError, ApiError) as error:
                if isinstance(error, ApiError) and not error.is_refusal:
                    raise
                item.fail(str(error))
            else:
                item.phase = "Moving" if is_started else "Waiting"
                unready += not is_started


async def _forget(backup: Backup) -> bool:
    """Returns whether the Backup may go. Deleting a namespace or a Repository forgets nothing."""
    backup.status.repository = backup.spec.repository
    repository, moves = await runs.repository_of(backup), await Moves.of(backup)
    if repository is None or not (backup.status.tag or backup.spec.imported_from):
        await moves.keep_only()
        return True
    try:
        await moves.start(_FORGET, repository, orders.Forget(tag=tags.backup_tag(backup)))
    except ApiError as error:
        if "being terminated" in str(error):
            return True
        raise
    if (move := moves.settled(_FORGET)) is None:
        return False
    if result := move.result(orders.Forgotten):
        await backup.event("Forgotten", f"forgot {result.forgotten}, and kept {result.kept} pinned")
        await repository.annotate(kinds.SYNC_NOW, move.metadata["uid"])
        await moves.keep_only()
        return True
    advice = "set deletionPolicy to Retain to delete the Backup all the same"
    await backup.report("Forgotten", False, move.reason, f"{move.message}; or {advice}")
    await backup.save()
    if seconds_since(move.metadata["creationTimestamp"]) > _FORGET_AGAIN_AFTER:
        await moves.keep_only()
    return False

"""A Schedule: one Backup at a time when it is due, and its retention after each."""

import contextlib
from datetime import datetime

import msgspec

from blockhaul.engine.rules import Keep
from blockhaul.fleet.timetable import Timetable
from blockhaul.kubernetes import orders
from blockhaul.kubernetes.operator import kinds, tags
from blockhaul.kubernetes.operator.client import ApiError
from blockhaul.kubernetes.operator.kinds import Body, labels_of
from blockhaul.kubernetes.operator.moves import Moves
from blockhaul.kubernetes.operator.objects import Backup, Context, Repository, Schedule
from blockhaul.kubernetes.operator.runs import LOOK_EVERY
from blockhaul.kubernetes.operator.specs import KeepRules
from blockhaul.kubernetes.operator.statuses import now, seconds_since
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.units import counted, parse_duration

_RETAIN_AGAIN_AFTER = 600  # seconds after a failure
_LONGEST_SLEEP = 300


async def reconcile(context: Context, namespace: str, name: str) -> float | None:
    schedule = await Schedule.load(context, namespace, name)
    if schedule is None or schedule.is_deleting:
        with contextlib.suppress(KeyError):
            context.metrics.last_success.remove(namespace, name)
        return None
    status, labels = schedule.status, f"{kinds.OF_SCHEDULE}={name}"
    backups = await context.cluster.all(kinds.BACKUP, namespace, labels, brief=True)
    backups.sort(key=lambda each: each["metadata"]["creationTimestamp"])
    await _note_outcome(schedule)
    success = status.last_success_time
    context.metrics.last_success.labels(namespace, name).set(success.timestamp() if success else 0)
    try:
        timetable = Timetable(schedule.spec.schedule, schedule.spec.time_zone)
    except UsageError as error:
        status.next_schedule_time = None
        await schedule.report("Ready", False, "Invalid", str(error))
        await schedule.save()
        return None
    schedule.set_condition("Ready", True, "Paused" if schedule.spec.paused else "Scheduled")
    status.next_schedule_time = None if schedule.spec.paused else timetable.after(now())
    if all(_state(each) in (kinds.STORED, kinds.FAILED) for each in backups):
        await _start_if_due(schedule, timetable)
    delay = await _retain(schedule, backups)
    await schedule.save()
    failed = [each for each in backups if _state(each) == kinds.FAILED]
    for old in failed[: max(len(failed) - schedule.spec.failed_history, 0)]:
        await context.cluster.delete(kinds.BACKUP, old)
    if status.next_schedule_time:
        delay = min(delay, -seconds_since(status.next_schedule_time))
    return max(delay, 0)


def _state(backup: Body) -> str | None:
    return labels_of(backup).get(kinds.STATE)


async def _note_outcome(schedule: Schedule) -> None:
    status = schedule.status
    if status.last_backup:
        backup = await Backup.load(schedule.context, schedule.namespace, status.last_backup)
        if backup and backup.status.phase in ("Completed", "PartiallyFailed", "Failed"):
            succeeded = backup.status.phase == "Completed"
            message = f"{backup.name}: {backup.status.message or 'completed'}"
            await schedule.report("LastBackup", succeeded, backup.status.phase, message)
            if succeeded:
                status.last_success_time = backup.status.start_time


async def _start_if_due(schedule: Schedule, timetable: Timetable) -> None:
    """A Backup's name follows from its cause, so a restart makes no second one."""
    status, request = schedule.status, schedule.annotation(kinds.RUN_NOW)
    created = datetime.fromisoformat(schedule.metadata["creationTimestamp"])
    due = timetable.due(status.last_schedule_time or created, now())
    if due and not schedule.spec.paused:
        name, status.last_schedule_time = f"{schedule.name}-{due:%Y%m%d-%H%M}", due
    elif request not in ("", status.last_run_request):
        name = f"{schedule.name}-run-{kinds.digest(schedule.uid, request, status.last_backup)[:8]}"
    else:
        return
    body = {
        "metadata": {"name": name, "labels": {kinds.OF_SCHEDULE: schedule.name}},
        "spec": msgspec.to_builtins(schedule.spec.template),
    }
    try:
        if await schedule.cluster.create(kinds.BACKUP, schedule.namespace, body):
            await schedule.event("Started", f"made the Backup {name}")
    except ApiError as error:
        if not error.is_refusal:
            raise
        await schedule.report("LastBackup", False, "Refused", str(error))
        name = ""
    status.last_backup, status.last_run_request = name, request
    await schedule.save()


async def _retain(schedule: Schedule, backups: list[Body]) -> float:
    """Once for each new Backup that stored something, and for each change of the rules."""
    spec, status, moves = schedule.spec, schedule.status, await Moves.of(schedule)
    stored = [each["metadata"]["uid"] for each in backups if _state(each) == kinds.STORED]
    purpose = kinds.digest(stored[-1:], spec.keep, spec.time_zone, spec.template.repository)
    repository = await Repository.load(
        schedule.context, schedule.namespace, spec.template.repository
    )
    if not (spec.keep and stored and repository) or purpose == status.retained_for:
        await moves.keep_only()
        return _LONGEST_SLEEP
    await moves.keep_only(purpose)
    tag = tags.schedule_tag(schedule.context.settings, schedule.namespace, schedule.name)
    task = orders.Forget(tag=tag, keep=_rules(spec.keep), zone=spec.time_zone)
    await moves.start(purpose, repository, task)
    if (move := moves.settled(purpose)) is None:
        return LOOK_EVERY
    if (result := move.result(orders.Forgotten)) is None:
        await schedule.report("Retained", False, move.reason, move.message)
        if seconds_since(move.metadata["creationTimestamp"]) > _RETAIN_AGAIN_AFTER:
            await moves.keep_only()
        return _LONGEST_SLEEP
    # A mover that was killed may have forgotten more than its successor counts.
    await repository.annotate(kinds.SYNC_NOW, move.metadata["uid"])
    status.retained_for, status.last_retention_time = purpose, now()
    message = f"forgot {counted(result.forgotten, 'snapshot')}, and kept {result.kept}"
    await schedule.report("Retained", True, "Retained", message)
    return 0


def _rules(given: KeepRules) -> Keep:
    rules = msgspec.structs.asdict(given)
    rules["within"] = parse_duration(given.within or "0")
    return Keep(**rules)

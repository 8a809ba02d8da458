"""The jobs that a policy's schedules make.

A job's id is derived from its tick, so a tick that runs twice makes each job once. A volume whose
last scheduled job has not ended gets no second one, so an outage leaves no pile behind.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from blockhaul.fleet.hub import audit, coverage
from blockhaul.fleet.hub.audit import Caller
from blockhaul.fleet.hub.columns import derived_id, moment, new_id
from blockhaul.fleet.hub.jobs import SCHEDULE, Draft, add_jobs
from blockhaul.fleet.hub.lookup import repository_id, repository_name
from blockhaul.fleet.hub.plans import Plan, Terms, find_plan, stored_plan
from blockhaul.fleet.hub.problems import Subject
from blockhaul.fleet.hub.refusals import ConflictError
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.protocol import Drill, Kind, Prune, Task, Verify
from blockhaul.fleet.records import Submitted
from blockhaul.runtime.units import counted

_OVERTAKEN_AFTER = 60
_JOBS_IN_A_TRANSACTION = 200


class Batch(NamedTuple):
    plan: Plan
    drafts: list[Draft]


def batches_of_tick(tx: Transaction, policy: str, kind: Kind, time: float) -> list[Batch]:
    if (plan := _plan_in_force(tx, policy)) is None:
        return []
    drafts, most = _drafts(tx, plan, kind, time), _JOBS_IN_A_TRANSACTION
    return [Batch(plan, drafts[start : start + most]) for start in range(0, len(drafts), most)]


def add_batch(tx: Transaction, batch: Batch) -> None:
    """Without the jobs that a change to the policy would have withdrawn, had it come later."""
    coverage.hold_policies(tx)
    plan, drafts = _plan_in_force(tx, batch.plan.id), batch.drafts
    if plan is None or (isinstance(drafts[0].task, Prune) and not plan.forgets_as(batch.plan)):
        return
    statement = "SELECT id FROM spokes WHERE id = ANY(?) AND state <> 'revoked'"
    enrolled = set(tx.column(statement, list({draft.about.spoke for draft in drafts})))
    add_jobs(tx, [draft for draft in drafts if draft.about.spoke in enrolled])


def _plan_in_force(tx: Transaction, policy: str) -> Plan | None:
    document = tx.value("SELECT document FROM policies WHERE id = ?", policy)
    return None if document is None or (plan := stored_plan(document)).policy.paused else plan


def _drafts(tx: Transaction, plan: Plan, kind: Kind, time: float) -> list[Draft]:
    timetable = plan.timetables.get(kind)
    if timetable is None or timetable.is_repeat(moment(time)):
        return []
    # Of the ticks that were missed in an outage, only the last is made up for.
    if timetable.after(moment(time)).timestamp() < tx.now - _OVERTAKEN_AFTER:
        return []
    volumes = _covered(tx, plan)
    if kind == "backup":
        return list(_backups(plan, volumes, time, tx.now))
    tasks = {"prune": _prunes, "verify": _verifies, "drill": _drills}[kind](tx, plan, volumes)
    return [_draft(plan, time, about, task, plan.terms) for about, task in tasks]


def run_policy(tx: Transaction, caller: Caller, wanted: str) -> Submitted:
    """Now, whatever its window. Returns a job for each volume, and none that had begun.

    So once they have all succeeded, all that was written before the request is backed up.
    """
    plan, drafts = find_plan(tx, wanted), {}
    for volume in _covered(tx, plan):
        task, turn = plan.backup(volume), derived_id("run", plan.id, volume.id)
        about = _about(plan, volume)
        drafts[turn] = Draft(new_id(), about, task, plan.backup_terms, caller.name, turn=turn)
    if not drafts:
        raise ConflictError(f"the policy '{plan.name}' chooses no volume; check its `select`")
    tx.lock(f"run {plan.id}")
    earlier = "turn = ANY(?) AND turn IS NOT NULL AND finished IS NULL"
    tx.run(f"UPDATE jobs SET turn = NULL WHERE {earlier} AND attempt > 0", list(drafts))
    waiting = dict(tx.all(f"SELECT turn, id FROM jobs WHERE {earlier}", list(drafts)))
    add_jobs(tx, [draft for turn, draft in drafts.items() if turn not in waiting])
    audit.record(tx, caller, plan.name, counted(len(drafts), "job"))
    return Submitted([waiting.get(turn, draft.id) for turn, draft in drafts.items()])


def _covered(tx: Transaction, plan: Plan) -> list[Row]:
    return tx.all(
        """SELECT v.id, v.source, v.name, v.spoke, s.name AS spoke_name, s.state AS spoke_state,
            c.last_snapshot
        FROM coverage c JOIN volumes v ON v.id = c.volume JOIN spokes s ON s.id = v.spoke
        WHERE c.policy = ? ORDER BY v.spoke, v.id""",
        plan.name,
    )


def _backups(plan: Plan, volumes: list[Row], time: float, now: float) -> Iterator[Draft]:
    start, spread = time, plan.jitter
    if plan.window:
        start, end = plan.window.span(max(time, now))
        spread = min(spread, (end - start) / 2)  # leaves the last ones time to find a slot
    terms = replace(plan.backup_terms, window=plan.window)
    for volume in volumes:
        offset = int(derived_id(plan.id, volume.id)[:8], 16) / 2**32 * spread
        not_before = max(now, start + offset)
        yield _draft(plan, time, _about(plan, volume), plan.backup(volume), terms, not_before)


def _drills(tx: Transaction, plan: Plan, volumes: list[Row]) -> Iterator[tuple[Subject, Task]]:
    wanted, usual = plan.policy.drill and plan.policy.drill.spoke, plan.policy.repository
    # If that spoke is gone, the volume's own tries: a failure is seen, and no drill would not be.
    runner = tx.one("SELECT * FROM spokes WHERE name = ? AND state <> 'revoked'", wanted)
    for volume in volumes:
        if volume.last_snapshot:
            about, name = _about(plan, volume), usual
            if runner:
                about = about._replace(spoke=runner.id, spoke_name=runner.name)
                name = repository_name(tx, runner.id, repository_id(tx, volume.spoke, name), name)
            yield about, Drill(name, volume.last_snapshot)


def _verifies(tx: Transaction, plan: Plan, volumes: list[Row]) -> Iterator[tuple[Subject, Task]]:
    read_data = plan.policy.verify.read_data if plan.policy.verify else None
    copy = plan.policy.copy
    for name in (plan.policy.repository, *([copy.to] if copy else [])):
        for about, _, is_keeper in _users(tx, plan, volumes, name):
            if is_keeper:
                yield about, Verify(name, None, read_data)


def _prunes(tx: Transaction, plan: Plan, volumes: list[Row]) -> Iterator[tuple[Subject, Task]]:
    """A spoke forgets among its own volumes' snapshots only, so with no names it is not asked."""
    for prune in plan.prunes:
        for about, names, is_keeper in _users(tx, plan, volumes, prune.repository):
            yield about, replace(prune, names=names, free_space=is_keeper)


def _users(
    tx: Transaction, plan: Plan, volumes: list[Row], repository: str
) -> Iterator[tuple[Subject, tuple[str, ...], bool]]:
    """Each spoke with its volumes' names. One spoke looks after a repository that several share."""
    by_spoke = defaultdict(list)
    for volume in sorted(volumes, key=lambda volume: volume.spoke_state != "online"):
        by_spoke[volume.spoke].append(volume)
    statement = "SELECT spoke, repository FROM spoke_repositories WHERE name = ?"
    ids, kept = dict(tx.all(statement, repository)), set()
    for spoke, own in by_spoke.items():
        shared = ids.get(spoke, spoke)
        about = Subject(spoke, own[0].spoke_name, policy=plan.name)
        yield about, tuple(sorted({volume.name for volume in own})), shared not in kept
        kept.add(shared)


def _about(plan: Plan, volume: Row) -> Subject:
    return Subject(volume.spoke, volume.spoke_name, volume.id, volume.name, plan.name)


def _draft(
    plan: Plan, time: float, about: Subject, task: Task, terms: Terms, start: float | None = None
) -> Draft:
    turn = derived_id(plan.id, type(task).__name__, about.spoke, about.volume, task.repository)
    return Draft(derived_id(turn, time), about, task, terms, SCHEDULE, start, turn=turn)

"""Applying, deleting and reading policies."""

from collections import Counter

from blockhaul.fleet.hub import attempts, audit, coverage, problems
from blockhaul.fleet.hub.audit import Caller
from blockhaul.fleet.hub.clocks import next_run
from blockhaul.fleet.hub.columns import encoded, moment, searchable
from blockhaul.fleet.hub.jobs import SCHEDULE, STATE
from blockhaul.fleet.hub.paging import Query
from blockhaul.fleet.hub.plans import Plan, all_plans, find_plan, stored_plan
from blockhaul.fleet.hub.refusals import InvalidError
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.policy import Policy
from blockhaul.fleet.protocol import KINDS, Kind
from blockhaul.fleet.records import (
    MOST_AT_ONCE,
    Applied,
    ApplyPolicies,
    Page,
    PolicyOutcome,
    PolicyStatus,
)
from blockhaul.fleet.routes import Listing

_COLUMNS = "*, (SELECT count(*) FROM coverage WHERE policy = policies.name) AS volumes"


def apply_policies(tx: Transaction, caller: Caller, asked: ApplyPolicies) -> Applied:
    for name, count in Counter(policy.name for policy in asked.policies).items():
        if count > 1:
            raise InvalidError(f"there are {count} policies called '{name}'; rename one")
    plans = [_checked(policy, tx.now) for policy in asked.policies]
    coverage.hold_policies(tx, to_change=True)
    old = {plan.name: plan for plan in all_plans(tx)}
    others = old.keys() - {plan.name for plan in plans}
    if len(plans) + len(others) * (not asked.delete_others) > MOST_AT_ONCE:
        raise InvalidError(f"a hub takes {MOST_AT_ONCE:,} policies; merge some, using labels")
    outcomes = []
    for plan in plans:
        before = old.get(plan.name)
        if before and before.policy == plan.policy:
            volumes = get_policy(tx, plan.id).volumes
            outcomes.append(PolicyOutcome(plan.name, "unchanged", volumes))
            continue
        chosen = coverage.chosen(tx, [plan])
        outcomes.append(PolicyOutcome(plan.name, "changed" if before else "created", len(chosen)))
        if not asked.dry_run:
            _store(tx, plan)
            # A prune that waits would forget by the old rules.
            _withdraw(tx, plan, KINDS if plan.policy.paused else ("prune",))
            coverage.cover_policy(tx, plan.name, plan, chosen)
            audit.record(tx, caller, plan.name, f"{outcomes[-1].outcome}: {encoded(plan.policy)}")
    for name in sorted(others) if asked.delete_others else []:
        outcomes.append(PolicyOutcome(name, "deleted", get_policy(tx, old[name].id).volumes))
        if not asked.dry_run:
            delete_policy(tx, caller, old[name].id)
    return Applied(outcomes)


def delete_policy(tx: Transaction, caller: Caller, wanted: str) -> None:
    coverage.hold_policies(tx, to_change=True)
    plan = find_plan(tx, wanted)
    tx.run("DELETE FROM policies WHERE id = ?", plan.id)
    _withdraw(tx, plan, KINDS)
    coverage.cover_policy(tx, plan.name, None, set())
    ended = tx.column("SELECT id FROM problems WHERE policy = ? AND kind = 'failing'", plan.name)
    problems.refresh_states(tx, problems.clear(tx, *ended))
    audit.record(tx, caller, plan.name, "deleted")


def get_policy(tx: Transaction, wanted: str) -> PolicyStatus:
    statement = f"SELECT {_COLUMNS} FROM policies WHERE id = ?"
    return _record(tx.one(statement, find_plan(tx, wanted).id), tx.now)


def list_policies(tx: Transaction, asked: Listing) -> Page[PolicyStatus]:
    return Query("policies", asked).page(
        tx, _COLUMNS, {"name": str}, lambda rows: [_record(row, tx.now) for row in rows]
    )


def _checked(policy: Policy, now: float) -> Plan:
    try:
        plan = Plan(policy)
        plan.check(now)
    except InvalidError as error:
        raise InvalidError(f"in the policy '{policy.name}', {error}") from None
    return plan


def _withdraw(tx: Transaction, plan: Plan, kinds: tuple[Kind, ...]) -> None:
    """Cancel its scheduled jobs that wait. Those that run go on, and so do their copies."""
    waiting = f"""FROM jobs WHERE {STATE} = 'queued' AND policy = ? AND requested_by = ?
        AND kind = ANY(?) AND kind <> 'copy'"""
    values = (plan.name, SCHEDULE, list(kinds))
    statement = f"SELECT id FROM spokes WHERE id IN (SELECT spoke {waiting}) ORDER BY id FOR UPDATE"
    locked = tx.column(statement, *values)
    for job in tx.all(f"SELECT * {waiting} AND spoke = ANY(?)", *values, locked):
        attempts.end(tx, job, "cancelled", cancelling=True, error="its policy has changed")


def _store(tx: Transaction, plan: Plan) -> None:
    tx.run(
        """INSERT INTO policies (id, name, search, document, changed) VALUES (?, ?, ?, ?, ?)
        ON CONFLICT (id) DO UPDATE SET document = excluded.document, changed = excluded.changed""",
        *(plan.id, plan.name, searchable(plan.name), encoded(plan.policy), tx.now),
    )


def _record(row: Row, now: float) -> PolicyStatus:
    plan = stored_plan(row.document)
    policy, following = plan.policy, None
    if not policy.paused:
        due = next_run(policy.schedule, policy.time_zone, now)
        following = moment(plan.window.span(due)[0] if plan.window else due)
    return PolicyStatus(
        id=row.id,
        policy=policy,
        volumes=row.volumes,
        next_run=following,
        changed=moment(row.changed),
    )

"""Applying, deleting and reading policies."""

from collections import Counter

from msgspec.structs import replace

from blockhaul.fleet.hub import attempts, audit, coverage, problems
from blockhaul.fleet.hub.audit import Caller
from blockhaul.fleet.hub.columns import encoded, moment, searchable
from blockhaul.fleet.hub.jobs import SCHEDULE, STATE
from blockhaul.fleet.hub.paging import Query
from blockhaul.fleet.hub.plans import Plan, all_plans, find_plan, stored_plan
from blockhaul.fleet.hub.refusals import InvalidError
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.policy import Policy
from blockhaul.fleet.records import (
    MOST_AT_ONCE,
    Applied,
    ApplyPolicies,
    Page,
    PolicyOutcome,
    PolicyStatus,
)
from blockhaul.fleet.routes import Listing
from blockhaul.runtime.units import counted

_COLUMNS = "*, (SELECT count(*) FROM coverage WHERE policy = policies.name) AS volumes"
# Whoever asked, and also one that runs: it, or its next attempt, would forget by the old rules.
_PRUNES = "kind = 'prune'"
_SCHEDULED = f"state = 'queued' AND requested_by = '{SCHEDULE}' AND kind <> 'copy'"


def apply_policies(tx: Transaction, caller: Caller, asked: ApplyPolicies) -> Applied:
    for name, count in Counter(policy.name for policy in asked.policies).items():
        if count > 1:
            raise InvalidError(f"there are {count} policies called '{name}'; rename one")
    plans = [_checked(policy) for policy in asked.policies]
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
        outcome = PolicyOutcome(plan.name, "changed" if before else "created", len(chosen))
        outcomes.append(replace(outcome, warnings=_doubts(tx, plan, chosen)))
        if not asked.dry_run:
            _store(tx, plan)
            if plan.policy.paused:
                _withdraw(tx, plan, _PRUNES, _SCHEDULED)
            elif before and not plan.forgets_as(before):
                _withdraw(tx, plan, _PRUNES)
            coverage.cover_policy(tx, plan.name, plan, chosen)
            audit.record(tx, caller, plan.name, f"{outcome.outcome}: {encoded(plan.policy)}")
    for name in sorted(others) if asked.delete_others else []:
        outcomes.append(PolicyOutcome(name, "deleted", get_policy(tx, old[name].id).volumes))
        if not asked.dry_run:
            delete_policy(tx, caller, old[name].id)
    return Applied(outcomes)


def delete_policy(tx: Transaction, caller: Caller, wanted: str) -> None:
    coverage.hold_policies(tx, to_change=True)
    plan = find_plan(tx, wanted)
    tx.run("DELETE FROM policies WHERE id = ?", plan.id)
    _withdraw(tx, plan, _PRUNES, _SCHEDULED)
    coverage.cover_policy(tx, plan.name, None, set())
    ended = tx.column("SELECT id FROM problems WHERE policy = ? AND kind <> 'damaged'", plan.name)
    problems.refresh_states(tx, problems.clear(tx, *ended))
    audit.record(tx, caller, plan.name, "deleted")


def get_policy(tx: Transaction, wanted: str) -> PolicyStatus:
    statement = f"SELECT {_COLUMNS} FROM policies WHERE id = ?"
    return _record(tx.one(statement, find_plan(tx, wanted).id), tx.now)


def list_policies(tx: Transaction, asked: Listing) -> Page[PolicyStatus]:
    return Query("policies", asked).page(
        tx, _COLUMNS, {"name": str}, lambda rows: [_record(row, tx.now) for row in rows]
    )


def _checked(policy: Policy) -> Plan:
    try:
        plan = Plan(policy)
        plan.check()
    except InvalidError as error:
        raise InvalidError(f"in the policy '{policy.name}', {error}") from None
    return plan


def _doubts(tx: Transaction, plan: Plan, chosen: coverage.Pairs) -> list[str]:
    """What would otherwise show only when its jobs fail. Spokes may yet be given what they lack."""
    policy, doubts = plan.policy, []
    for repository in (policy.repository, *([policy.copy.to] if policy.copy else [])):
        if lacking := tx.column(
            """SELECT name FROM spokes s WHERE id IN (SELECT spoke FROM volumes WHERE id = ANY(?))
            AND NOT EXISTS (SELECT 1 FROM spoke_repositories WHERE spoke = s.id AND name = ?)""",
            *([volume for _, volume in chosen], repository),
        ):
            doubts.append(
                f"the repository '{repository}' is not in the file of "
                f"{counted(len(lacking), 'spoke')} that it chooses, such as '{min(lacking)}'"
            )
    runner = policy.drill and policy.drill.spoke
    if runner and not tx.one("SELECT 1 FROM spokes WHERE name = ? AND state <> 'revoked'", runner):
        doubts.append(f"there is no spoke '{runner}', so each volume's own spoke will drill it")
    return doubts


def _withdraw(tx: Transaction, plan: Plan, *conditions: str) -> None:
    """Cancel those of its unfinished jobs that fit one of the conditions."""
    jobs = f"""FROM jobs WHERE {STATE} IN ('queued', 'running') AND policy = ?
        AND ({" OR ".join(conditions)})"""
    statement = f"SELECT id FROM spokes WHERE id IN (SELECT spoke {jobs}) ORDER BY id FOR UPDATE"
    spokes = tx.column(statement, plan.name)
    for job in tx.all(f"SELECT * {jobs} AND spoke = ANY(?)", plan.name, spokes):
        attempts.cancel(tx, job, error="its policy has changed")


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
        due = plan.timetables["backup"].after(moment(now)).timestamp()
        following = moment(plan.window.span(due)[0] if plan.window else due)
    return PolicyStatus(
        id=row.id,
        policy=policy,
        volumes=row.volumes,
        next_run=following,
        changed=moment(row.changed),
    )

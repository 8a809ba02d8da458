"""Which policies choose which volumes, and whether each meets its recovery point objective."""

from collections.abc import Iterable

from blockhaul.fleet.hub import alerts, problems
from blockhaul.fleet.hub.columns import decode_labels, derived_id, moment
from blockhaul.fleet.hub.plans import Plan, all_plans
from blockhaul.fleet.hub.problems import Subject
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.runtime.units import duration_text

_BATCH = 200

Pairs = set[tuple[str, str]]
"""The names of policies, each with a volume's id."""


def hold_policies(tx: Transaction, *, to_change: bool = False) -> None:
    """Taken before any spoke's lock, so that a new policy and a new volume see each other."""
    tx.lock("policies", shared=not to_change)


def cover_spoke(tx: Transaction, spoke: str) -> None:
    """After a change to its volumes or its labels."""
    plans = all_plans(tx)
    old = tx.all(
        "SELECT policy, volume FROM coverage JOIN volumes ON id = volume WHERE spoke = ?", spoke
    )
    _change(tx, {tuple(row) for row in old}, chosen(tx, plans, spoke), plans)


def cover_policy(tx: Transaction, name: str, plan: Plan | None, new: Pairs) -> None:
    """After it was made, changed or deleted."""
    rows = tx.all("SELECT volume, repository FROM coverage WHERE policy = ?", name)
    old = {(name, row.volume) for row in rows}
    if plan and rows and rows[0].repository != plan.policy.repository:
        _change(tx, old, set(), [])  # what is in the old repository does not count
        old = set()
    _change(tx, old, new, [plan] if plan else [])
    if plan:
        tx.run("UPDATE coverage SET objective = ? WHERE policy = ?", plan.objective, name)
        problems.refresh_states(tx, _met_again(tx, "policy", name))


def chosen(tx: Transaction, plans: list[Plan], spoke: str | None = None) -> Pairs:
    if not plans:
        return set()
    where, values = ("id = ?", [spoke]) if spoke else ("state <> 'revoked'", [])
    statement = f"SELECT id, name, labels FROM spokes JOIN spoke_details USING (id) WHERE {where}"
    choosing = {}
    for row in tx.all(statement, *values):
        labels = decode_labels(row.labels)
        if fitting := [plan for plan in plans if plan.chooses_spoke(row.name, labels)]:
            choosing[row.id] = fitting
    pairs, spokes = set(), list(choosing)
    for start in range(0, len(spokes), _BATCH):
        for volume in tx.all(
            "SELECT id, spoke, source, labels FROM volumes WHERE spoke = ANY(?) AND gone IS NULL",
            spokes[start : start + _BATCH],
        ):
            labels = decode_labels(volume.labels)
            for plan in choosing[volume.spoke]:
                if plan.chooses_source(volume.source, labels):
                    pairs.add((plan.name, volume.id))
    return pairs


def note_backup(tx: Transaction, job: Row, repository: str, snapshot: str, time: float) -> None:
    """A report may be late, so only a newer snapshot counts."""
    tx.run(
        """UPDATE volumes SET last_backup = ?, last_snapshot = ?, last_repository = ?,
            last_repository_id = ? WHERE id = ? AND coalesce(last_backup, 0) <= ?""",
        *(time, snapshot, repository, job.repository, job.volume, time),
    )
    missed = tx.column(
        """UPDATE coverage SET since = ?, last_snapshot = ?
        WHERE volume = ? AND repository = ? AND (last_snapshot IS NULL OR since <= ?)
        RETURNING missed""",
        *(time, snapshot, job.volume, repository, time),
    )
    if any(missed):
        _met_again(tx, "volume", job.volume)


def note_missed_objectives(tx: Transaction) -> bool:
    """True if there may be more."""
    due = "missed = 0 AND since + objective < ?"
    found = tx.all(f"SELECT policy, volume FROM coverage WHERE {due} LIMIT {_BATCH}", tx.now)
    volumes = sorted({row.volume for row in found})
    statement = """SELECT v.id, v.name, spoke, s.name AS spoke_name
        FROM volumes v JOIN spokes s ON s.id = spoke WHERE v.id = ANY(?)"""
    names = {row.id: row for row in tx.all(statement, volumes)} if volumes else {}
    for policy, volume in found:
        mark = f"UPDATE coverage SET missed = 1 WHERE policy = ? AND volume = ? AND {due}"
        if row := tx.one(f"{mark} RETURNING *", policy, volume, tx.now):
            named = names[volume]
            about = Subject(named.spoke, named.spoke_name, volume, named.name, policy)
            since = f"{moment(row.since):%Y-%m-%d %H:%M} UTC"
            last = "the newest snapshot is from" if row.last_snapshot else "no snapshot since"
            text = f"{last} {since}, and the objective is {duration_text(row.objective)}"
            problem = _overdue(policy, volume)
            problems.note(tx, problem, "overdue", about, text, row.since + row.objective)
            alerts.send(tx, "objective-missed", about, f"{named.name} is overdue: {text}")
    problems.refresh_states(tx, volumes)
    return len(found) == _BATCH


def _met_again(tx: Transaction, column: str, value: str) -> list[str]:
    met = tx.all(
        f"""UPDATE coverage SET missed = 0 WHERE {column} = ? AND missed = 1
        AND (objective IS NULL OR since + objective >= ?) RETURNING policy, volume""",
        value,
        tx.now,
    )
    return problems.clear(tx, *(_overdue(*row) for row in met))


def _change(tx: Transaction, old: Pairs, new: Pairs, plans: Iterable[Plan]) -> None:
    for policy, volumes in _by_policy(old - new).items():
        tx.run("DELETE FROM coverage WHERE policy = ? AND volume = ANY(?)", policy, volumes)
        tx.run(
            "DELETE FROM problems WHERE policy = ? AND volume = ANY(?) AND kind <> 'damaged'",
            policy,
            volumes,
        )
    added = _by_policy(new - old)
    for plan in plans:
        if volumes := added.get(plan.name, []):
            repository = plan.policy.repository
            tx.run(
                """INSERT INTO coverage
                    (policy, volume, repository, objective, since, last_snapshot)
                SELECT ?, id, ?, ?, CASE WHEN last_repository = ? THEN last_backup ELSE ? END,
                    CASE WHEN last_repository = ? THEN last_snapshot END
                FROM volumes WHERE id = ANY(?)""",
                *(plan.name, repository, plan.objective, repository, tx.now, repository, volumes),
            )
    problems.refresh_states(tx, sorted({volume for _, volume in old ^ new}))


def _by_policy(pairs: Pairs) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for policy, volume in sorted(pairs):
        grouped.setdefault(policy, []).append(volume)
    return grouped


def _overdue(policy: str, volume: str) -> str:
    return derived_id("overdue", policy, volume)

"""What needs attention, and the state of each volume that follows from it.

A problem's id is derived from its cause, so that whatever ends the cause can clear it.
"""

from typing import NamedTuple, get_args

from blockhaul.fleet.hub import audit
from blockhaul.fleet.hub.audit import Caller
from blockhaul.fleet.hub.columns import moment, searchable
from blockhaul.fleet.hub.lookup import spoke_id
from blockhaul.fleet.hub.paging import Query
from blockhaul.fleet.hub.refusals import ConflictError, NotFoundError
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.records import Page, Problem, ProblemKind
from blockhaul.fleet.routes import ProblemQuery
from blockhaul.runtime.text import fitted_text

OF_VOLUME = """FROM problems WHERE volume = volumes.id
    AND NOT (kind = 'failing' AND job_kind = 'restore') ORDER BY severity LIMIT 1"""
"""Its worst. A restore to a mistyped target needs attention, but leaves the volume as safe."""
_STATE = f"""CASE WHEN gone IS NOT NULL THEN 'gone' ELSE coalesce(
    (SELECT kind {OF_VOLUME}),
    (SELECT min(CASE WHEN last_snapshot IS NULL THEN 'waiting' ELSE 'ok' END)
        FROM (SELECT c.last_snapshot FROM coverage c WHERE c.volume = volumes.id) chosen),
    'unprotected') END"""


class Subject(NamedTuple):
    spoke: str
    spoke_name: str
    volume: str | None = None
    volume_name: str | None = None
    policy: str | None = None
    job: str | None = None
    job_kind: str | None = None


def note(
    tx: Transaction, problem: str, kind: ProblemKind, about: Subject, text: str, since: float
) -> None:
    """One that is known keeps its age, and takes the new message."""
    tx.run(
        f"""INSERT INTO problems (id, kind, severity, since, message, search,
            {", ".join(Subject._fields)}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (id) DO UPDATE SET message = excluded.message, job = excluded.job,
            search = excluded.search""",
        problem,
        kind,
        get_args(ProblemKind).index(kind),
        since,
        fitted_text(text),
        searchable(about.spoke_name, about.volume_name, about.policy, fitted_text(text)),
        *about,
    )


def clear(tx: Transaction, *problems: str) -> list[str]:
    """Returns the volumes that they were about."""
    volumes = tx.column("DELETE FROM problems WHERE id = ANY(?) RETURNING volume", list(problems))
    return [volume for volume in volumes if volume]


def refresh_states(tx: Transaction, volumes: list[str]) -> None:
    """Call it last, after any change to the problems or the coverage of these volumes."""
    if volumes:
        # Locked first, so that the update sees what a rival transaction has committed.
        tx.run("SELECT 1 FROM volumes WHERE id = ANY(?) ORDER BY id FOR UPDATE", volumes)
        tx.run(f"UPDATE volumes SET state = {_STATE} WHERE id = ANY(?)", volumes)


def dismiss_problem(tx: Transaction, caller: Caller, wanted: str) -> None:
    problem = tx.one("SELECT * FROM problems WHERE id = ?", wanted)
    if problem is None:
        raise NotFoundError(f"there is no problem '{wanted}'; its cause may be gone")
    if problem.kind not in ("failing", "damaged", "vanished"):
        raise ConflictError(
            "only a failure, a damage or a vanished volume can be dismissed; this problem ends "
            "with its cause"
        )
    refresh_states(tx, clear(tx, wanted))
    audit.record(tx, caller, problem.volume_name or problem.spoke_name, problem.message)


def list_problems(tx: Transaction, asked: ProblemQuery) -> Page[Problem]:
    query = Query("problems", asked).where("kind = ?", asked.kind)
    query.where("spoke = ?", spoke_id(tx, asked.spoke)).where("volume = ?", asked.volume)
    return query.page(tx, "*", {"severity": int, "since": float, "id": str}, _records)


def _records(rows: list[Row]) -> list[Problem]:
    return [
        Problem(
            id=row.id,
            kind=row.kind,
            since=moment(row.since),
            message=row.message,
            **{name: getattr(row, name) for name in Subject._fields},
        )
        for row in rows
    ]

"""Making a job, and reading jobs back."""

from dataclasses import dataclass

import msgspec

from blockhaul.fleet.hub.columns import encoded, moment, moment_if, searchable
from blockhaul.fleet.hub.lookup import spoke_id
from blockhaul.fleet.hub.paging import Query
from blockhaul.fleet.hub.plans import Terms
from blockhaul.fleet.hub.problems import Subject
from blockhaul.fleet.hub.refusals import NotFoundError
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.protocol import Copy, Progress, Result, Task
from blockhaul.fleet.records import FailedAttempt, Job, Page
from blockhaul.fleet.routes import JobQuery

SCHEDULE = "schedule"
STATE = "(state || '')"
"""Finds jobs by their state alone, with the index on that."""
_REPOSITORY = "(SELECT repository FROM spoke_repositories WHERE spoke = ? AND name = ?)"
_INSERT = f"""INSERT INTO jobs (id, kind, spoke, spoke_name, volume, volume_name, policy,
        requested_by, search, request, turn, task, terms, priority, created, not_before,
        repository, destination)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, {_REPOSITORY}, {_REPOSITORY})
    ON CONFLICT DO NOTHING"""
_STATES = {"active": ["queued", "running"], "ended": ["succeeded", "failed", "cancelled"]}

decode_task = msgspec.json.Decoder(Task).decode
decode_terms = msgspec.json.Decoder(Terms).decode
decode_failures = msgspec.json.Decoder(list[FailedAttempt]).decode
_decode_progress = msgspec.json.Decoder(Progress).decode
_decode_result = msgspec.json.Decoder(Result).decode


@dataclass(frozen=True)
class Draft:
    id: str
    about: Subject
    task: Task
    terms: Terms
    requested_by: str
    not_before: float | None = None
    request: str | None = None
    turn: str | None = None


def add_job(tx: Transaction, draft: Draft) -> bool:
    """False if there is a job with its id, or one with its turn that has not ended."""
    tx.wake(draft.about.spoke)
    return tx.run(_INSERT, *_values(draft, tx.now)) > 0


def add_jobs(tx: Transaction, drafts: list[Draft]) -> None:
    """As `add_job`, without a round trip for each."""
    tx.run_many(_INSERT, (_values(draft, tx.now) for draft in drafts))
    ids = [draft.id for draft in drafts]
    for spoke in tx.column("SELECT spoke FROM jobs WHERE id = ANY(?)", ids):
        tx.wake(spoke)


def _values(draft: Draft, now: float) -> tuple[object, ...]:
    about, task = draft.about, draft.task
    kind = task.__struct_config__.tag
    priority = 0 if kind == "restore" else 1 if draft.requested_by != SCHEDULE else 2
    return (
        *(draft.id, kind, about.spoke, about.spoke_name, about.volume, about.volume_name),
        *(about.policy, draft.requested_by),
        searchable(draft.id, about.spoke_name, about.volume_name, about.policy),
        *(draft.request, draft.turn, encoded(task), encoded(draft.terms), priority),
        *(now, draft.not_before or now),
        *(about.spoke, task.repository, about.spoke, task.to if isinstance(task, Copy) else None),
    )


def subject_of(job: Row) -> Subject:
    names = (job.spoke, job.spoke_name, job.volume, job.volume_name)
    return Subject(*names, policy=job.policy, job=job.id, job_kind=job.kind)


def get_job(tx: Transaction, wanted: str) -> Job:
    if not (row := tx.one("SELECT * FROM jobs WHERE id = ?", wanted)):
        raise no_job(wanted)
    return _record(row, tx.now)


def no_job(wanted: str) -> NotFoundError:
    return NotFoundError(f"there is no job '{wanted}'; it may be older than the history kept")


def list_jobs(tx: Transaction, asked: JobQuery) -> Page[Job]:
    query = Query("jobs", asked).where("kind = ?", asked.kind).where("volume = ?", asked.volume)
    query.where("spoke = ?", spoke_id(tx, asked.spoke))
    if asked.state in _STATES:
        query.where(f"{STATE} = ANY(?)", _STATES[asked.state])
    else:
        query.where(f"{STATE} = ?", asked.state)
    if asked.policy:  # the jobs of a deleted policy are still found by its name
        name = tx.value("SELECT name FROM policies WHERE id = ?", asked.policy)
        query.where("policy = ?", name or asked.policy)
    return query.page(
        tx,
        "*",
        {"serial": int},
        lambda rows: [_record(row, tx.now) for row in rows],
        descending=True,
        count_all=False,
    )


def _record(row: Row, now: float) -> Job:
    held_back = row.state == "queued" and (row.not_before or 0) > now
    return Job(
        id=row.id,
        kind=row.kind,
        state=row.state,
        spoke=row.spoke,
        spoke_name=row.spoke_name,
        volume=row.volume,
        volume_name=row.volume_name,
        policy=row.policy,
        requested_by=row.requested_by,
        task=decode_task(row.task),
        attempt=row.attempt,
        attempts=decode_terms(row.terms).attempts,
        cancelling=bool(row.cancelling) and row.finished is None,
        created=moment(row.created),
        not_before=moment(row.not_before) if held_back else None,
        started=moment_if(row.started),
        finished=moment_if(row.finished),
        progress=row.progress and _decode_progress(row.progress),
        error=row.error,
        damaged=bool(row.damaged),
        failures=decode_failures(row.failures),
        result=row.result and _decode_result(row.result),
    )

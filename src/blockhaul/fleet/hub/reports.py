"""Taking a spoke's report. The first success is a job's result, however late or often it comes."""

import re

from msgspec.structs import replace

from blockhaul.fleet.hub import attempts, coverage, problems
from blockhaul.fleet.hub.columns import derived_id, encoded
from blockhaul.fleet.hub.jobs import Draft, add_job, decode_task, decode_terms, no_job, subject_of
from blockhaul.fleet.hub.spokes import note_contact
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.protocol import (
    Backup,
    Copy,
    Drill,
    Receipt,
    Report,
    Restore,
    Result,
    Task,
    Verify,
)
from blockhaul.runtime.text import fitted_text

_MOST_WARNINGS = 20
_MOST_MEMBERS = 256


def take_report(tx: Transaction, credential: str, report: Report) -> Receipt:
    spoke = note_contact(tx, credential)
    job = tx.one("SELECT * FROM jobs WHERE id = ?", report.job)
    if job is None or job.spoke != spoke.id:
        raise no_job(report.job)
    if job.state == "succeeded" or not job.attempt:
        return Receipt(counted=False)
    task, result = decode_task(job.task), _trimmed(report.result or Result())
    if report.state == "succeeded" and (fault := _why_no_success(task, report, result)):
        report = replace(report, state="failed", error=fault, retryable=False)
    if report.state == "succeeded":
        _succeed(tx, job, task, report, result)
    else:
        error = report.error or f"the spoke gave no reason why the attempt was {report.state}"
        if report.damaged and not job.damaged:  # true of the data, whatever became of the job
            _note_damage(tx, job, task, result, error)
        awaited = job.state == "running" or (job.state == "queued" and job.cause == "silence")
        if not awaited or report.attempt != job.attempt:
            return Receipt(counted=False)
        fatal = report.state == "failed" and (report.damaged or not report.retryable)
        attempts.fail_attempt(tx, job, "fatal" if fatal else "error", error)
    tx.after_commit.append(lambda: _measure(tx, job, report, result))
    return Receipt(counted=True)


def _why_no_success(task: Task, report: Report, result: Result) -> str | None:
    if report.damaged:
        return report.error or "the spoke found damage"
    if isinstance(task, Backup) and not result.snapshot:
        return "the spoke reported a backup without a snapshot"
    if isinstance(task, Drill) and not result.proof:
        return "the spoke reported a drill without a proof"
    return None


def _succeed(tx: Transaction, job: Row, task: Task, report: Report, result: Result) -> None:
    def within_the_job(seconds: float) -> float:
        """A spoke's clock may be wrong, and must not move an objective."""
        return float(min(max(seconds, job.started), tx.now))

    finished = within_the_job(report.finished.timestamp())
    attempts.end(tx, job, "succeeded", finished=finished, error=None, result=encoded(result))
    mended = [_damage_id(job, task, each) for each in _proved_sound(task, result)]
    volumes = problems.clear(tx, attempts.failure_id(job), *mended)
    if isinstance(task, Backup) and result.snapshot:
        time = within_the_job((result.time or report.started).timestamp())
        coverage.note_backup(tx, job, task.repository, result.snapshot, time)
        volumes.append(job.volume)
        terms = decode_terms(job.terms)
        if terms.copy_to:
            copy = Copy(task.repository, terms.copy_to, (result.snapshot,))
            terms, about = replace(terms, copy_to=None, window=None), subject_of(job)
            add_job(tx, Draft(derived_id("copy", job.serial), about, copy, terms, job.requested_by))
    # An admin may have named a snapshot of another volume.
    if isinstance(task, Drill) and job.volume and result.name in (None, job.volume_name):
        tx.update("volumes", job.volume, last_drill=finished)
    problems.refresh_states(tx, volumes)


def _note_damage(tx: Transaction, job: Row, task: Task, result: Result, error: str) -> None:
    tx.update("jobs", job.id, damaged=True)
    asked = task.snapshot if isinstance(task, Drill | Restore | Verify) else None
    problem = _damage_id(job, task, asked and (result.snapshot or asked))
    problems.note(tx, problem, "damaged", subject_of(job), error, tx.now)
    problems.refresh_states(tx, [job.volume] if job.volume else [])


def _damage_id(job: Row, task: Task, snapshot: str | None) -> str:
    """By snapshot: that a newer one reads well says nothing of this one."""
    return derived_id("damaged", job.spoke, job.volume, task.repository, snapshot)


def _proved_sound(task: Task, result: Result) -> set[str | None]:
    """The ids of what it read all of, or None for the whole repository.

    Never a name, which may have stood for an older snapshot when the damage was found.
    """
    if not (isinstance(task, Drill) or (isinstance(task, Verify) and task.read_data == "100%")):
        return set()
    if task.snapshot is None:
        return {None}
    is_id = re.fullmatch("[0-9a-f]{8,}", task.snapshot)
    return {each for each in (result.snapshot, is_id and task.snapshot) if each}


def _trimmed(result: Result) -> Result:
    proof = result.proof
    return replace(
        result,
        name=result.name and fitted_text(result.name),
        warnings=tuple(map(fitted_text, result.warnings[:_MOST_WARNINGS])),
        tracking={
            fitted_text(k): fitted_text(v) for k, v in list(result.tracking.items())[:_MOST_MEMBERS]
        },
        proof=proof and replace(proof, members=proof.members[:_MOST_MEMBERS]),
    )


def _measure(tx: Transaction, job: Row, report: Report, result: Result) -> None:
    out = max(0, tx.now - job.attempt_started)
    ran = min(max(0, report.finished.timestamp() - report.started.timestamp()), out)
    tx.metrics.stages.labels(job.kind, "run").observe(ran)
    tx.metrics.stages.labels(job.kind, "transit").observe(out - ran)
    tx.metrics.count_result(job.kind, result)

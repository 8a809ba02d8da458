"""A job's life after its first attempt has begun. Each function needs the spoke's lock.

    queued ─▶ running ─▶ succeeded
      ▲          │
      └─ retry ─ an attempt has failed, and the job's workflow decides ─▶ failed

A job that waits for its turn is only a row. Its workflow starts with its first attempt.
"""

from typing import Literal

from blockhaul.fleet.hub import alerts, audit, problems
from blockhaul.fleet.hub.audit import Caller
from blockhaul.fleet.hub.columns import derived_id, encoded, moment
from blockhaul.fleet.hub.jobs import (
    decode_failures,
    decode_task,
    decode_terms,
    get_job,
    no_job,
    subject_of,
)
from blockhaul.fleet.hub.lookup import lock_job
from blockhaul.fleet.hub.refusals import ConflictError
from blockhaul.fleet.hub.repositories import wake_waiting
from blockhaul.fleet.hub.transaction import Row, Transaction
from blockhaul.fleet.protocol import Copy, Restore
from blockhaul.fleet.records import FailedAttempt, Job
from blockhaul.runtime.backoff import pause_after
from blockhaul.runtime.text import fitted_text
from blockhaul.runtime.units import duration_text

QUEUE, WORKFLOW = "jobs", "job"
ENDED, CHANGED = "ended", "changed"
_MOST_BACKOFF = 3600

Cause = Literal["error", "fatal", "silence", "timeout"]


def begin(tx: Transaction, job: Row) -> None:
    tx.run(
        """UPDATE jobs SET state = 'running', attempt = attempt + 1, attempt_started = ?,
            started = coalesce(started, ?), cause = NULL, told = 0 WHERE id = ?""",
        *(tx.now, tx.now, job.id),
    )
    if not job.attempt:
        tx.start_workflow(
            {
                "queue_name": QUEUE,
                "queue_partition_key": job.spoke,
                "workflow_name": WORKFLOW,
                "workflow_id": _workflow(job),
            },
            job.id,
            decode_terms(job.terms).timeout,
        )
    waited = max(0, tx.now - job.not_before)
    tx.after_commit.append(lambda: tx.metrics.stages.labels(job.kind, "queue").observe(waited))


def fail_attempt(tx: Transaction, job: Row, cause: Cause, error: str) -> None:
    if job.cancelling:
        end(tx, job, "cancelled")
        return
    failures = [each for each in decode_failures(job.failures) if each.attempt != job.attempt]
    failures.append(
        FailedAttempt(attempt=job.attempt, time=moment(tx.now), error=fitted_text(error))
    )
    tx.update(
        "jobs",
        job.id,
        state="queued",
        not_before=None,
        cause=cause,
        progress=None,
        error=fitted_text(error),
        failures=encoded(failures),
    )
    tx.tell_workflow(_workflow(job), CHANGED)
    _free_places(tx, job)
    tx.after_commit.append(tx.metrics.failed_attempts.labels(job.kind, cause).inc)


def resume_attempt(tx: Transaction, job: Row) -> None:
    """The spoke was silent, and has been working all along."""
    failures = encoded(decode_failures(job.failures)[:-1])
    tx.update("jobs", job.id, state="running", cause=None, error=None, failures=failures)
    tx.tell_workflow(_workflow(job), CHANGED)


def decide(tx: Transaction, wanted: str) -> float | None:
    """The workflow's step. Returns the seconds until it should look again, or None at the end.

    It acts on the row alone, so a paused replica that runs it once more does no harm.
    """
    job = lock_job(tx, wanted)
    if job is None or job.finished is not None:
        return None
    terms = decode_terms(job.terms)
    if job.state == "running":
        if (left := float(job.attempt_started) + terms.timeout - tx.now) > 0:
            return left
        fail_attempt(tx, job, "timeout", f"stopped after {duration_text(terms.timeout)}")
        tx.wake(job.spoke)
        return decide(tx, wanted)
    if job.not_before is None:
        if job.cause == "fatal" or job.attempt >= terms.attempts:
            _give_up(tx, job)
            return None
        pause = pause_after(job.attempt, terms.backoff, max(terms.backoff, _MOST_BACKOFF))
        tx.update("jobs", job.id, not_before=tx.now + pause)
        tx.wake(job.spoke)
    return terms.timeout  # no attempt that is yet to begin can overrun sooner


def end(tx: Transaction, job: Row, state: str, **columns: object) -> None:
    tx.update("jobs", job.id, **{"state": state, "finished": tx.now, "progress": None} | columns)
    if job.attempt and job.finished is None:
        tx.tell_workflow(_workflow(job), ENDED)
    _free_places(tx, job)
    tx.after_commit.append(tx.metrics.jobs.labels(job.kind, state).inc)


def cancel(tx: Transaction, job: Row, **columns: object) -> None:
    """A running job ends once its spoke has stopped it."""
    if job.state == "queued":
        end(tx, job, "cancelled", cancelling=True, **columns)
    else:
        tx.update("jobs", job.id, cancelling=True, **columns)
    if job.attempt:
        tx.wake(job.spoke)


def cancel_job(tx: Transaction, caller: Caller, wanted: str) -> Job:
    if (job := lock_job(tx, wanted)) is None:
        raise no_job(wanted)
    if job.state in ("succeeded", "failed"):
        raise ConflictError(f"the job has {job.state} already, so there is nothing to cancel")
    cancel(tx, job)
    audit.record(tx, caller, job.id, f"{job.kind} on {job.spoke_name}")
    return get_job(tx, wanted)


def failure_id(job: Row) -> str:
    """Shared by the jobs that do the same, so that the next success clears the problem."""
    task = decode_task(job.task)
    goal = task.target if isinstance(task, Restore) else task.to if isinstance(task, Copy) else ""
    whose = job.volume or job.policy
    return derived_id("failing", job.kind, job.spoke, whose, task.repository, goal)


def _give_up(tx: Transaction, job: Row) -> None:
    end(tx, job, "failed")
    about = subject_of(job)
    if not job.damaged:  # which is a problem of its own
        problems.note(tx, failure_id(job), "failing", about, job.error, tx.now)
        problems.refresh_states(tx, [job.volume] if job.volume else [])
    what = f"{job.kind} of {job.volume_name}" if job.volume else job.kind
    alerts.send(tx, "job-failed", about, f"the {what} failed: {job.error}")


def _free_places(tx: Transaction, job: Row) -> None:
    if job.state == "running":
        wake_waiting(tx, [each for each in (job.repository, job.destination) if each])


def _workflow(job: Row) -> str:
    """Not by its id, which a client may use again once the history has dropped it."""
    return f"job-{job.serial}"

"""A job, as text for people."""

import msgspec

from blockhaul.cli.admin.showing import Columns, size_or_none
from blockhaul.fleet.protocol import Result
from blockhaul.fleet.records import Job
from blockhaul.runtime.units import duration_text, size_text


def state_text(job: Job) -> str:
    if job.state == "running" and job.cancelling:
        return "cancelling"
    if job.state == "running" and job.progress and job.progress.total:
        return f"running {min(100, 100 * job.progress.done // job.progress.total)}%"
    if job.state == "queued" and job.failures:
        return f"queued for attempt {job.attempt + 1} of {job.attempts}"
    return job.state


def subject_text(job: Job) -> str:
    return f"{job.kind} of {job.volume_name or job.task.repository} on {job.spoke_name}"


def _took(job: Job) -> str | None:
    if job.started and job.finished:
        return duration_text(max(0, (job.finished - job.started).total_seconds()))
    return None


JOB_COLUMNS: Columns[Job] = {
    "ID": lambda job: job.id,
    "KIND": lambda job: job.kind,
    "STATE": state_text,
    "SPOKE": lambda job: job.spoke_name,
    "VOLUME": lambda job: job.volume_name,
    "CREATED": lambda job: job.created,
    "TOOK": _took,
    "NEW": lambda job: job.result and size_or_none(job.result.bytes_new),
    "ERROR": lambda job: job.error,
}
HISTORY_COLUMNS = {
    name: cell for name, cell in JOB_COLUMNS.items() if name not in ("SPOKE", "VOLUME")
}


def job_facts(job: Job) -> dict[str, object]:
    facts: dict[str, object] = {
        "id": job.id,
        "job": subject_text(job),
        "state": state_text(job),
        "error": job.error,
        "policy": job.policy,
        "requested by": job.requested_by,
        "attempts": f"{job.attempt} of {job.attempts}",
        "created": job.created,
        "not before": job.not_before,
        "started": job.started,
        "finished": job.finished,
        "took": _took(job),
    }
    for name, value in msgspec.structs.asdict(job.task).items():
        is_rule = isinstance(value, msgspec.Struct)
        shown = {k: v for k, v in msgspec.to_builtins(value).items() if v} if is_rule else value
        facts[name.replace("_", " ")] = shown
    facts |= {f"attempt {each.attempt}": each.error for each in job.failures}
    return facts | (_result_facts(job.result) if job.result else {})


def _result_facts(result: Result) -> dict[str, object]:
    fields, proof = msgspec.structs.asdict(result), result.proof
    longest_first = sorted(result.stages.items(), key=lambda stage: -stage[1])
    facts = {
        "snapshot": result.snapshot,
        "snapshots": result.snapshots,
        **{
            name.removeprefix("bytes_"): size_or_none(value)
            for name, value in fields.items()
            if name == "size" or name.startswith("bytes_")
        },
        "stages": {name: duration_text(seconds) for name, seconds in longest_first},
        "tracking": result.tracking or None,
        "warnings": result.warnings,
        "proved": proof and f"{size_text(proof.bytes)} were read back, and matched their hashes",
        "roots": proof and {member.name: member.root for member in proof.members},
    }
    return {name: value for name, value in facts.items() if value is not None}

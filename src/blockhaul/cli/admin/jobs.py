"""Listing, starting and cancelling jobs."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from blockhaul.cli.admin.files import read_tables
from blockhaul.cli.admin.job_text import JOB_COLUMNS, job_facts, state_text, subject_text
from blockhaul.cli.admin.showing import show_facts, show_list, show_outcome
from blockhaul.cli.admin.volumes import find_volume, name_volume_by_id
from blockhaul.cli.admin.waiting import wait_for, wait_for_all, wait_for_one
from blockhaul.cli.output import say
from blockhaul.fleet.client import HubClient
from blockhaul.fleet.policy import JobLimits, Retry
from blockhaul.fleet.records import Job, NewJob, Submitted
from blockhaul.fleet.routes import JobQuery
from blockhaul.runtime.units import counted

_Table = TypeVar("_Table")


def jobs_list(hub: HubClient, arguments: Namespace) -> int:
    name_volume_by_id(hub, arguments)
    return show_list(hub, arguments, "list-jobs", JobQuery, JOB_COLUMNS)


def jobs_show(hub: HubClient, arguments: Namespace) -> int:
    job = hub.job(arguments.id)
    return show_facts(arguments, job, job_facts(job))


def jobs_start(hub: HubClient, arguments: Namespace) -> int:
    given = {
        name: value for name, value in vars(arguments).items() if name in NewJob.__struct_fields__
    }
    limits = _if_given(
        JobLimits,
        upload=arguments.limit_upload,
        download=arguments.limit_download,
        read=arguments.limit_read,
        cpus=arguments.cpus,
        memory=arguments.memory,
    )
    retry = _if_given(
        Retry,
        attempts=arguments.attempts,
        backoff=arguments.backoff,
        timeout=arguments.attempt_timeout,
    )
    job = hub.start_job(_with_volume_id(hub, NewJob(**given, limits=limits, retry=retry)))
    say(f"the {subject_text(job)} is job {job.id}")
    if arguments.wait:
        return wait_for_one(hub, arguments, job.id)
    return show_outcome(arguments, job, job.id)


def jobs_submit(hub: HubClient, arguments: Namespace) -> int:
    jobs = read_tables(arguments.file, "job", NewJob)
    return show_submitted(
        hub, arguments, hub.start_jobs([_with_volume_id(hub, job) for job in jobs])
    )


def show_submitted(hub: HubClient, arguments: Namespace, ids: Sequence[str]) -> int:
    say(f"started {counted(len(ids), 'job')}")
    if arguments.wait:
        return wait_for_all(hub, arguments, ids)
    return show_outcome(arguments, Submitted(ids=list(ids)), *ids)


def jobs_wait(hub: HubClient, arguments: Namespace) -> int:
    return wait_for_all(hub, arguments, arguments.ids, has_answered=False)


def jobs_cancel(hub: HubClient, arguments: Namespace) -> int:
    job: Job = hub.call("cancel-job", arguments.id)
    if arguments.wait:
        [job] = wait_for(hub, arguments, [job.id])
    return show_outcome(arguments, job, f"{subject_text(job)}: {state_text(job)}")


def _with_volume_id(hub: HubClient, job: NewJob) -> NewJob:
    if job.volume is None:
        return job
    # Only a backup must run on the volume's own spoke.
    volume = find_volume(hub, job.volume, job.spoke if job.kind == "backup" else None)
    return msgspec.structs.replace(job, volume=volume.id)


def _if_given(table: type[_Table], **values: Any) -> _Table | None:
    """None leaves the policy's own in force."""
    given = {name: value for name, value in values.items() if value is not None}
    return table(**given) if given else None

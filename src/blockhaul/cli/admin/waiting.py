"""Waiting for jobs. They outlast an outage of the hub, and so does the wait."""

import math
import time
from argparse import Namespace
from collections.abc import Sequence

from blockhaul.cli.admin.job_text import JOB_COLUMNS, job_facts, state_text, subject_text
from blockhaul.cli.admin.showing import print_facts, print_records, print_rows
from blockhaul.cli.output import say
from blockhaul.cli.statuses import DAMAGE_FOUND, DONE, FAILED
from blockhaul.fleet.client import HubClient, HubUnavailableError
from blockhaul.fleet.records import Job
from blockhaul.runtime.backoff import pauses
from blockhaul.runtime.errors import BlockhaulError
from blockhaul.runtime.units import counted, duration_text

_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
_SECONDS_BETWEEN_LINES = 10


def wait_for_one(hub: HubClient, arguments: Namespace, id: str) -> int:
    [job] = wait_for(hub, arguments, [id])
    if arguments.json:
        print_records(job)
    else:
        print_facts(job_facts(job))
    return _status([job])


def wait_for_all(
    hub: HubClient, arguments: Namespace, ids: Sequence[str], *, has_answered: bool = True
) -> int:
    jobs = wait_for(hub, arguments, ids, has_answered=has_answered)
    if arguments.json:
        print_records(jobs)
    elif jobs:
        print_rows(jobs, JOB_COLUMNS)
    return _status(jobs)


def wait_for(
    hub: HubClient, arguments: Namespace, ids: Sequence[str], *, has_answered: bool = True
) -> list[Job]:
    """One job is watched at a time, so a thousand cost the hub no more than one."""
    began = last_line = time.monotonic()
    deadline = began + (math.inf if arguments.timeout is None else arguments.timeout)
    ended: list[Job] = []
    waits = pauses(_FIRST_PAUSE, _LONGEST_PAUSE)
    while len(ended) < len(ids):
        try:
            job, has_answered = hub.job(ids[len(ended)]), True
        except HubUnavailableError as error:
            if not has_answered:  # more likely a wrong address than an outage
                raise
            news = str(error)
        else:
            if job.state not in ("queued", "running"):
                ended.append(job)
                continue
            news = f"{subject_text(job)}: {state_text(job)}"
        if (now := time.monotonic()) >= deadline:
            # The status of a wait for one job must not pass for that of them all.
            step = f"jobs wait {ids[0]}` goes on" if len(ids) == 1 else "jobs` shows them"
            raise BlockhaulError(
                f"stopped waiting after {duration_text(now - began)} ({news}); "
                f"nothing was cancelled, and `blockhaul fleet {step}"
            )
        if now - last_line >= _SECONDS_BETWEEN_LINES and not arguments.quiet:
            say(news + f"; {counted(len(ids) - len(ended), 'job')} to wait for" * (len(ids) > 1))
            last_line = now
        time.sleep(min(next(waits), deadline - now))
    return ended


def _status(jobs: Sequence[Job]) -> int:
    if any(job.damaged for job in jobs):
        return DAMAGE_FOUND
    return DONE if all(job.state == "succeeded" for job in jobs) else FAILED

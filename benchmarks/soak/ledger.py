"""Follows the hub's jobs. Each snapshot that it reports is restored by the other spoke, and
compared with the model."""

import re
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks.soak.guests import Guest
from benchmarks.soak.lab import OTHER, Lab
from benchmarks.soak.model import State, difference, state_of
from benchmarks.soak.run import Run
from blockhaul.fleet.policy import (
    DrillRule,
    JobLimits,
    KeepRules,
    Policy,
    PruneRule,
    Retry,
    VerifyRule,
)
from blockhaul.fleet.records import Job, NewJob
from blockhaul.fleet.routes import JobQuery

KEPT = 5
RETRY = Retry(attempts=20, backoff="1s")
POLICY = Policy(
    "soak",
    "main",
    "*/20 * * * * *",
    jitter="15s",
    keep=KeepRules(last=KEPT),
    prune=PruneRule("5,35 * * * * *", grace="0"),
    verify=VerifyRule("15 * * * * *", read_data="20%"),
    drill=DrillRule("45 */2 * * * *"),
    limits=JobLimits(read="4MiB/s"),  # so that a backup lasts, and is written under
    retry=RETRY,
    pre_command="before",
    post_command="after",
)
_MOST_UNCHECKED = 2  # then the volume's next backup waits, so that retention cannot overtake


@dataclass
class Reported:
    snapshot: str
    guest: Guest
    job: Job
    state: State | None = None
    """Once it has restored exactly."""


class Ledger:
    def __init__(self, run: Run, lab: Lab, guests: list[Guest]) -> None:
        self._run, self._lab = run, lab
        self.guests = {guest.name: guest for guest in guests}
        self.reported: list[Reported] = []
        self.ended: dict[str, Job] = {}
        self.active: set[str] = set()
        self.setbacks: Counter[str] = Counter()
        """Why attempts failed, and why volumes were read in full."""
        self.closed = threading.Event()
        self._restoring: dict[str, Reported] = {}

    def follow(self) -> None:
        while not self.closed.wait(1):
            self.catch_up()

    def catch_up(self, *, read_all: bool = False) -> None:
        jobs = {}
        for found in self._lab.hub.pages("list-jobs", JobQuery(limit=1000 if read_all else 10)):
            jobs |= {job.id: job for job in found.items}
            if not read_all and any(job.id in self.ended for job in found.items):
                break
        jobs |= {each: self._lab.hub.job(each) for each in self.active - jobs.keys()}
        for job in reversed(jobs.values()):
            if not job.finished:
                self.active.add(job.id)
            elif job.id not in self.ended:
                self._note(job)
                self.ended[job.id] = job
                self.active.discard(job.id)
        for guest in self.guests.values():
            if sum(each.guest is guest for each in self._restoring.values()) >= _MOST_UNCHECKED:
                guest.hold.touch()
            else:
                guest.hold.unlink(missing_ok=True)

    def compare(self, job: Job, restored: Path, when: str) -> State | None:
        """`job` made the snapshot. The file is removed, unless it is wrong."""
        guest, found = self.guests[job.volume_name], state_of(restored.read_bytes())
        allowed = guest.states_of_job(job.created.timestamp(), job.finished.timestamp())
        if wrong := difference(found, allowed):
            self._run.fail(f"the snapshot of {guest.name} by job {job.id} is wrong: {wrong}")
            return None
        self._run.count(f"snapshots that restored exactly {when}")
        restored.unlink()
        return found

    def _note(self, job: Job) -> None:
        for each in job.failures:
            self.setbacks[f"{job.kind}: {_kind_of(each.error)}"] += 1
        reported = self._restoring.pop(job.id, None)
        self._run.count(f"{job.kind} jobs {job.state}")
        if job.state == "cancelled" and self._run.over.is_set() and not reported:
            return  # by the pause of the policy
        if job.state != "succeeded":
            self._run.fail(f"the {job.kind} job {job.id} {job.state}: {job.error}")
        elif job.kind == "backup":
            self._note_tracking(job)
            self._restore(Reported(job.result.snapshot, self.guests[job.volume_name], job))
        elif job.kind == "prune":
            self._run.count("snapshots forgotten", job.result.snapshots or 0)
        elif reported:
            reported.state = self.compare(reported.job, Path(job.task.target), "when reported")

    def _note_tracking(self, job: Job) -> None:
        guest = self.guests[job.volume_name]
        if any(each.guest is guest for each in self.reported):
            for outcome in job.result.tracking.values():
                how = "tracked" if outcome == "used" else "read in full"
                self._run.count(f"later {guest.kind} backups {how}")
                if outcome != "used":
                    self.setbacks[f"{guest.kind} read in full: {_kind_of(outcome)}"] += 1

    def _restore(self, reported: Reported) -> None:
        side = OTHER[reported.guest.side]
        target = self._lab.services[f"spoke-{side}"].folder / "restored" / reported.snapshot
        asked = NewJob(
            "restore",
            volume=reported.job.volume,
            spoke=side,
            snapshot=reported.snapshot,
            target=str(target),
            retry=RETRY,
        )
        job = self._lab.hub.start_job(asked)
        self.reported.append(reported)
        self._restoring[job.id] = reported
        self.active.add(job.id)


def _kind_of(message: str) -> str:
    return re.sub(r"\b[0-9a-f]*[0-9][0-9a-f]*\b", "N", message)[:160]

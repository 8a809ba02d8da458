"""What runs on DBOS: a workflow for each job, for each tick of a schedule, and for each alert.

DBOS keeps its state in the process, so there is one `Workflows` in each.
"""

import asyncio
import logging
import time
from datetime import datetime
from itertools import islice
from typing import Any

from dbos import DBOS, DBOSPortableJSONSerializer, ScheduleInput

from blockhaul.fleet.hub import alerts, attempts, ticks
from blockhaul.fleet.hub.columns import moment
from blockhaul.fleet.hub.database import APPLICATION, Database
from blockhaul.fleet.hub.engines import make_engine
from blockhaul.fleet.hub.plans import all_plans
from blockhaul.fleet.hub.refusals import UnavailableError
from blockhaul.fleet.hub.transaction import WORKFLOW_VERSION
from blockhaul.fleet.protocol import MOST_SLOTS
from blockhaul.runtime.backoff import pauses

_TICKS = "ticks"
_THREADS = 6
_ALERT_RETRIES = 40  # about two hours
_LONGEST_ALERT_PAUSE = 300  # other events wait behind these
_FORGOTTEN_AT_ONCE = 500
_KEPT_FOR = 600
_log = logging.getLogger(__name__)


class Workflows:
    def __init__(self, database: Database) -> None:
        self._database = database
        DBOS(
            config={
                "name": APPLICATION,
                "system_database_engine": make_engine(database.settings, _THREADS + 2),
                "executor_id": database.settings.replica,
                "application_version": WORKFLOW_VERSION,
                "serializer": DBOSPortableJSONSerializer(),
                "enable_otlp": False,
                "log_level": "ERROR",
                "max_executor_threads": _THREADS,
                "scheduler_polling_interval_sec": 5,
            }
        )
        self._register()

    def launch(self) -> None:
        """Call it outside an event loop: workflows then get their own, away from the requests."""
        DBOS.launch()
        # So that one spoke whose jobs keep failing cannot fill a replica with workflows.
        DBOS.register_queue(attempts.QUEUE, partition_worker_concurrency=4 * MOST_SLOTS)
        DBOS.register_queue(_TICKS, worker_concurrency=2)
        DBOS.register_queue(alerts.QUEUE, worker_concurrency=8)

    def sync_schedules(self) -> None:
        """Make DBOS's schedules those of the policies. It also mends what a crash left undone."""
        present = {each["schedule_name"]: each for each in DBOS.list_schedules()}
        wanted = {
            f"{plan.id}-{kind}": ScheduleInput(
                schedule_name=f"{plan.id}-{kind}",
                workflow_fn=self._tick,
                schedule=schedule,
                context=[plan.id, kind],
                cron_timezone=plan.policy.time_zone,
                automatic_backfill=True,
                queue_name=_TICKS,
            )
            for plan in self._database.read(all_plans)
            for kind, schedule in plan.schedules.items()
            if not plan.policy.paused
        }
        times = {name: (each["schedule"], each["cron_timezone"]) for name, each in present.items()}
        if changed := [
            each
            for name, each in wanted.items()
            if times.get(name) != (each["schedule"], each["cron_timezone"])
        ]:
            DBOS.apply_schedules(changed)
        for name in present.keys() - wanted.keys():
            DBOS.delete_schedule(name)

    def take_over(self, replica: str) -> None:
        if recovered := len(DBOS.recover_workflows([replica])):
            _log.warning("took over %d workflows from the replica %s", recovered, replica)
            self._database.metrics.recovered.inc(recovered)

    def forget_finished(self) -> bool:
        """The history is in the hub's own tables. True if there may be more."""
        # Not at once: a replica that was paused asks how the workflows that it lost have ended.
        before = moment(time.time() - min(_KEPT_FOR, self._database.settings.keep_history))
        done = DBOS.list_workflows(
            status="SUCCESS",
            completed_before=before.isoformat(),
            limit=_FORGOTTEN_AT_ONCE,
            load_input=False,
            load_output=False,
        )
        if done:
            DBOS.delete_workflows([each.workflow_id for each in done])
        return len(done) == _FORGOTTEN_AT_ONCE

    def stand_in_for_failed(self) -> None:
        """DBOS gives a workflow up on some faults of the database. Its job must still end."""
        for failed in DBOS.list_workflows(status=["ERROR", "CANCELLED"], load_output=False):
            job = (
                failed.input["args"][0] if failed.name == attempts.WORKFLOW and failed.input else ""
            )
            if self._database.write(attempts.decide, job) is None:
                DBOS.delete_workflow(failed.workflow_id)

    def _register(self) -> None:
        database = self._database

        @DBOS.step(name="decide")
        async def decide(job: str) -> float | None:
            try:
                return await asyncio.to_thread(database.write, attempts.decide, job)
            except UnavailableError:
                return 2
            except Exception:  # a workflow that ended in an error would strand its job
                _log.exception("cannot decide on the job %s", job)
                return 60

        @DBOS.workflow(name=attempts.WORKFLOW, max_recovery_attempts=None)
        async def supervise(job: str, timeout: float) -> None:
            wait: float | None = timeout
            while wait and await DBOS.recv_async(timeout_seconds=wait) != attempts.ENDED:
                wait = await decide(job)

        @DBOS.workflow(name="tick", max_recovery_attempts=None)
        def tick(when: datetime, schedule: Any) -> None:
            """It has no steps, since to run all of it again is harmless."""
            batches = _patiently(database.read, ticks.batches_of_tick, *schedule, when.timestamp())
            for batch in batches:
                _patiently(database.write, ticks.add_batch, batch)

        @DBOS.step(name="deliver")
        async def deliver(event: str) -> bool:
            url = database.settings.webhook
            delivered = url is not None and await alerts.deliver(url, event)
            database.metrics.webhooks.labels("delivered" if delivered else "failed").inc()
            return delivered

        @DBOS.workflow(name=alerts.WORKFLOW, max_recovery_attempts=None)
        async def alert(event: str) -> None:
            waits = islice(pauses(1, _LONGEST_ALERT_PAUSE), _ALERT_RETRIES)
            while not await deliver(event) and (pause := next(waits, None)):
                await DBOS.sleep_async(pause)

        self._tick = tick


def _patiently(run: Any, *arguments: object) -> Any:
    waits = pauses(0.5, 5)
    while True:
        try:
            return run(*arguments)
        except UnavailableError:
            time.sleep(next(waits))

"""Two replicas, through a pause, a kill and a crash of the database. benchmarks/fleet.py does this
at full size."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fleet.hub.scripted import ScriptedSpoke
from tests.support.hub import API, Hub, eventually

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hub")]

OWNERS = "SELECT executor_id FROM dbos.workflow_status WHERE name = 'job' AND status = 'PENDING'"


def test_a_job_outlives_its_replicas_and_its_database(tmp_path, postgres, password_options):
    database, options = postgres.new_database(), ["--dead-after", "1s", *password_options]
    first, second = hubs = [Hub(tmp_path, *options, database=database) for _ in range(2)]

    def owner():
        with postgres.connect(database) as connection:
            return next(iter(connection.execute(OWNERS).fetchone() or []), None)

    try:
        for hub in hubs:  # both migrate at once
            hub.launch()
        (token,) = filter(None, [hub.wait_until_ready().token for hub in hubs])
        first.token = second.token = token
        spoke = ScriptedSpoke(first)

        second.process.send_signal(signal.SIGSTOP)
        job = spoke.start(retry={"attempts": 3, "backoff": "0"})
        order = spoke.take()
        at_first = eventually(owner)
        second.process.send_signal(signal.SIGCONT)

        first.process.send_signal(signal.SIGSTOP)
        spoke.hub = second
        # As if it had been paused in a transaction, with the spoke's lock.
        with contextlib.closing(postgres.connect(f"{database}?application_name={at_first}")) as its:
            its.execute("BEGIN; SELECT * FROM blockhaul.spokes FOR UPDATE")
            assert spoke.report(order, "failed")
        order = spoke.take()
        assert order["attempt"] == 2, "only a workflow grants a retry"
        assert eventually(owner) != at_first
        first.process.send_signal(signal.SIGCONT)

        postgres.stop()
        assert first.request("GET", f"{API}/summary")[1]["code"] == "unavailable"
        eventually(lambda: first.request("GET", "/readyz")[0] == 503)
        assert first.request("GET", "/healthz")[0] == 200
        postgres.start()

        with ThreadPoolExecutor() as threads:
            spoke.hub = first
            waiting = threads.submit(spoke.poll, order, wait=50)
            second.call(
                "POST", "/jobs", {"kind": "verify", "spoke": spoke.id, "repository": "main"}
            )
            verify = (waiting.result()["orders"] or [spoke.take(order)])[0]
            assert spoke.report(verify)

        second.kill()
        assert spoke.report(order, "failed")
        order = spoke.take()
        assert order["attempt"] == 3
        assert spoke.report(order)
        ended = spoke.job(job)
        assert (ended["state"], len(ended["failures"])) == ("succeeded", 2)

        spoke.policy(schedule="* * * * * *")
        assert spoke.take()["task"]["tags"][0].startswith("policy:")
        assert postgres.password not in first.log() + second.log()
    finally:
        for hub in hubs:
            hub.kill()

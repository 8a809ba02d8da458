"""Schedules, alerts, metrics and the other things that a running hub does by itself."""

import contextlib
import sqlite3

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.fleet.hub.scripted import ScriptedSpoke
from tests.support.hub import eventually, running_hub

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hub")]


def samples(hub):
    families = text_string_to_metric_families(hub.request("GET", "/metrics", token="")[1])
    return {
        (sample.name.removeprefix("blockhaul_hub_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_a_missed_objective_reaches_a_webhook_that_fails_at_first(sqlite_hub, webhook):
    spoke = ScriptedSpoke(sqlite_hub)
    webhook.refusals[spoke.name] = 1
    policy = spoke.policy(objective="1s")
    (event,) = eventually(lambda: [each for each in webhook.events if each["policy"] == policy])
    assert event["event"] == "objective-missed"
    assert f"{spoke.name}:a is overdue: no snapshot since" in event["text"]
    assert "status 500" in sqlite_hub.log()
    assert "secret-path" not in sqlite_hub.log()


def test_metrics_count_each_stage_and_a_spoke_cannot_add_labels_at_will(hub, spoke):
    before = samples(hub)
    spoke.start("copy", to="offsite")
    stages = {"upload": 2.5, spoke.name: 1}
    spoke.report(spoke.take(), result={"bytes_uploaded": 700, "stages": stages})
    grown = {key: value - before.get(key, 0) for key, value in samples(hub).items()}
    assert grown["jobs_total", "copy", "succeeded"] == 1
    assert grown["bytes_total", "copy", "uploaded"] == 700
    assert grown["engine_stage_seconds_total", "copy", "upload"] == 2.5
    assert grown["engine_stage_seconds_total", "copy", "other"] == 1
    for stage in ("queue", "run", "transit"):
        assert grown["job_stage_seconds_count", "copy", stage] == 1
    assert before["replicas",] == 1


def test_the_summary_counts_what_has_happened(hub):
    before = hub.call("GET", "/summary")
    spoke = ScriptedSpoke(hub, sources="abc")
    spoke.back_up()
    spoke.start()
    after = hub.call("GET", "/summary")
    assert after["spokes"]["online"] - before["spokes"]["online"] == 1
    assert after["volumes"]["unprotected"] - before["volumes"]["unprotected"] == 3
    assert after["queued"] - before["queued"] == 1
    was, now = (sum(hour["succeeded"] for hour in each["hours"]) for each in (before, after))
    assert (now - was, len(after["hours"])) == (1, 24)


def test_a_policy_is_run_by_hand_once_at_a_time(hub, spoke):
    policy = spoke.policy(select={"exclude": ["c"]})
    assert len(ids := hub.call("POST", f"/policies/{policy}/run")["ids"]) == 2
    assert hub.call("POST", f"/policies/{policy}/run")["ids"] == ids
    assert {job["requested_by"] for job in spoke.listed("jobs", f"policy={policy}")} == {"admin"}


def test_the_console_and_the_probes_need_no_token(sqlite_hub):
    for path, start in (("/", "<!doctype html>"), ("/healthz", "ok"), ("/readyz", "ok")):
        status, text = sqlite_hub.request("GET", path, token="")
        assert (status, text.lower()[: len(start)]) == (200, start)
    assert sqlite_hub.request("GET", "/console/../../hub/settings.py")[0] == 404


def test_a_hub_looks_after_silence_a_failed_workflow_and_its_history_by_itself(tmp_path):
    def stored(statement):
        database = sqlite3.connect(tmp_path / "data/hub.sqlite", 60, isolation_level=None)
        with contextlib.closing(database):
            return database.execute(statement).fetchall()

    with running_hub(tmp_path, "--lost-after", "1s", "--keep-history", "1s") as hub:
        spoke = ScriptedSpoke(hub, sources="ab")
        spoke.start(source="b")
        spoke.report(spoke.take())
        stranded = spoke.start(retry={"attempts": 1})
        spoke.take()
        given_up = "status = 'ERROR', owner_xid = NULL WHERE workflow_uuid = 'job-2'"
        stored(f"UPDATE workflow_status SET {given_up}")

        assert "silent for more than 1.0 s" in spoke.ended(stranded)["error"]
        assert [each["kind"] for each in spoke.listed("problems")] == ["failing", "offline"]
        eventually(lambda: [job["id"] for job in spoke.listed("jobs")] == [stranded])
        eventually(lambda: not stored("SELECT * FROM workflow_status"))
        for table in ("operation_outputs", "notifications", "workflow_input"):
            assert stored(f"SELECT * FROM {table}") == []
        assert hub.log() == ""

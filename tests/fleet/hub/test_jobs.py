from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import pytest

from tests.fleet.hub.scripted import ScriptedSpoke, now, unique
from tests.support.hub import API, eventually

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hub")]


def test_a_job_goes_from_queued_to_its_result(spoke):
    job = spoke.start(limits={"upload": "80Mbit/s", "memory": "1G"})
    assert spoke.job(job)["state"] == "queued"

    order = spoke.take()
    assert (order["job"], order["attempt"]) == (job, 1)
    assert (order["task"]["source"], order["task"]["name"]) == ("a", f"{spoke.name}:a")
    assert (order["limits"]["upload"], order["limits"]["memory"]) == (10**7, 1 << 30)

    progress = {"phase": "reading", "done": 5, "total": 9}
    assert spoke.poll(order | {"progress": progress})["orders"] == []
    assert spoke.listed("jobs", "state=running")[0]["progress"] == progress

    result = {"snapshot": "3fa4", "bytes_new": 7, "stages": {"hash": 0.5}}
    assert spoke.report(order, result=result)
    ended = spoke.job(job)
    assert (ended["state"], ended["result"], ended["progress"]) == ("succeeded", result, None)
    assert spoke.volume()["last_snapshot"] == "3fa4"


def test_a_waiting_poll_is_woken_by_a_new_job(spoke):
    with ThreadPoolExecutor() as threads:
        seen = spoke.hub.call("GET", f"/spokes/{spoke.id}")["last_seen"]
        waiting = threads.submit(spoke.poll, wait=50)
        eventually(lambda: spoke.hub.call("GET", f"/spokes/{spoke.id}")["last_seen"] != seen)
        job = spoke.start()
        # A poll that ran out would have no orders.
        assert [order["job"] for order in waiting.result()["orders"]] == [job]


def test_an_order_is_sent_again_until_it_is_held(spoke):
    job = spoke.start()
    order = spoke.take()
    assert spoke.take() == order
    assert spoke.poll(order)["orders"] == []
    assert spoke.job(job)["attempt"] == 1


def test_only_the_first_success_counts(spoke):
    job = spoke.start()
    order = spoke.take()
    assert spoke.report(order, result={"snapshot": "first"})
    assert not spoke.report(order, result={"snapshot": "second"})
    assert not spoke.report(order, "failed")
    assert spoke.job(job)["result"] == {"snapshot": "first"}
    assert spoke.job(job)["state"] == "succeeded"


def test_a_job_is_retried_until_its_attempts_are_used_up(spoke, webhook):
    job = spoke.start(retry={"attempts": 2, "backoff": "0"})
    first = spoke.take()
    assert spoke.report(first, "failed", error="no\0 disk")
    second = spoke.take()
    assert second["attempt"] == 2
    assert not spoke.report(first, "failed", error="again"), "an old attempt is fenced"
    assert spoke.report(second, "failed", error="still no disk")

    ended = spoke.ended(job)
    assert ended["state"] == "failed"
    assert [each["error"] for each in ended["failures"]] == ["no\\x00 disk", "still no disk"]
    assert (spoke.volume()["state"], spoke.volume()["error"]) == ("failing", "still no disk")
    (event,) = eventually(lambda: [each for each in webhook.events if each["job"] == job])
    assert (event["event"], event["volume_name"]) == ("job-failed", f"{spoke.name}:a")

    spoke.back_up()
    assert spoke.listed("problems") == []


def test_a_retry_waits_for_its_backoff_and_an_earlier_success_ends_it(spoke):
    job = spoke.start(retry={"backoff": "10m"})
    order = spoke.take()
    spoke.report(order, "failed")
    waiting = eventually(lambda: (found := spoke.job(job))["not_before"] and found)
    times = (waiting["not_before"], waiting["failures"][0]["time"])
    due, failed = map(datetime.fromisoformat, times)
    assert 300 <= (due - failed).total_seconds() < 900
    assert spoke.poll()["orders"] == []

    assert spoke.report(order)
    assert spoke.job(job)["state"] == "succeeded"


def test_an_attempt_that_overruns_is_stopped_and_its_late_success_counts(spoke):
    job = spoke.start(retry={"attempts": 1, "timeout": "1s"})
    order = spoke.take()
    assert eventually(lambda: spoke.poll(order, wait=5)["cancel"]) == [{"job": job, "attempt": 1}]
    assert spoke.ended(job)["error"] == "stopped after 1.0 s"

    assert spoke.report(order)
    assert (spoke.job(job)["state"], spoke.job(job)["error"]) == ("succeeded", None)
    assert spoke.listed("problems") == []


@pytest.mark.parametrize(
    ("kind", "lack"), [("backup", "without a snapshot"), ("drill", "without a proof")]
)
def test_a_success_with_nothing_to_show_is_a_failure(sqlite_hub, kind, lack):
    spoke = ScriptedSpoke(sqlite_hub)
    job = spoke.start(kind)
    spoke.report(spoke.take(), result={})
    ended = spoke.ended(job)
    assert (ended["state"], ended["attempt"]) == ("failed", 1)
    assert lack in ended["error"]
    assert spoke.volume()["last_backup"] is spoke.volume()["last_drill"] is None


def test_a_job_is_cancelled_at_once_if_queued_and_by_its_spoke_if_running(hub, spoke):
    running = spoke.start()
    order = spoke.take()
    queued = spoke.start(source="b")
    assert hub.call("POST", f"/jobs/{queued}/cancel")["state"] == "cancelled"
    asked = hub.call("POST", f"/jobs/{running}/cancel")
    assert (asked["state"], asked["cancelling"]) == ("running", True)

    told = spoke.poll(order, wait=50)
    assert (told["orders"], told["cancel"]) == ([], [{"job": running, "attempt": 1}])
    assert spoke.report(order, "cancelled")
    assert spoke.job(running)["state"] == "cancelled"
    assert spoke.listed("problems") == []


def test_a_cancelled_job_that_never_arrived_is_not_sent_again(hub, spoke):
    job = spoke.start()
    spoke.take()
    hub.call("POST", f"/jobs/{job}/cancel")
    assert spoke.poll()["orders"] == []
    assert spoke.job(job)["state"] == "cancelled"


def test_a_request_with_an_id_makes_one_job(hub, spoke):
    job = unique("mine")
    with ThreadPoolExecutor() as threads:
        assert set(threads.map(lambda _: spoke.start(id=job), range(4))) == {job}
    assert len(spoke.listed("jobs")) == 1
    other = {"kind": "backup", "id": job, "volume": spoke.volume("b")["id"], "repository": "main"}
    assert hub.request("POST", f"{API}/jobs", other)[0] == 409


def test_a_batch_with_one_bad_job_makes_none(hub, spoke):
    jobs = [{"kind": "backup", "spoke": spoke.id, "source": s, "repository": "main"} for s in "abz"]
    status, refusal = hub.request("POST", f"{API}/job-batches", {"jobs": jobs})
    assert (status, spoke.listed("jobs")) == (404, [])
    assert "job 3 of the batch" in refusal["message"]


def test_a_spokes_limit_holds_and_a_restore_goes_first(hub, spoke):
    hub.call("PATCH", f"/spokes/{spoke.name}", {"max_jobs": 1})
    backups = [spoke.start(source=source) for source in "abc"]
    restore = spoke.start("restore", target="new.img")
    (first,) = spoke.poll()["orders"]
    assert first["job"] == restore
    assert spoke.poll(first)["orders"] == []

    hub.call("PATCH", f"/spokes/{spoke.name}", {"max_jobs": None})
    assert [order["job"] for order in spoke.poll(first, free=2)["orders"]] == backups[:2]


def test_a_volume_has_one_backup_at_a_time(spoke):
    jobs = [spoke.start(source=source) for source in "aab"]
    orders = spoke.poll()["orders"]
    assert [order["job"] for order in orders] == [jobs[0], jobs[2]]
    spoke.report(orders[0])
    assert spoke.take(orders[1])["job"] == jobs[1]


def test_a_repositorys_limit_holds_over_spokes_that_ask_at_once(hub):
    shared = unique("s3://shared/")
    spokes = [ScriptedSpoke(hub, main=shared) for _ in range(6)]
    (repository,) = hub.call("GET", f"/repositories?q={shared}")["items"]
    assert repository["spokes"] == 6
    hub.call("PATCH", f"/repositories/{repository['id']}", {"max_jobs": 2})
    for spoke in spokes:
        spoke.start()

    with ThreadPoolExecutor(6) as threads:
        orders = dict(zip(spokes, threads.map(lambda s: s.poll()["orders"], spokes), strict=True))
        first, _ = (spoke for spoke in spokes if orders[spoke])
        waiting = next(spoke for spoke in spokes if not orders[spoke])
        elsewhere = waiting.start("verify", repository="offsite")
        assert (held := waiting.take())["job"] == elsewhere, "a full repository holds up no other"
        assert waiting.report(held)
        woken = threads.submit(waiting.poll, wait=50)
        first.report(orders[first][0])
        assert len(woken.result()["orders"]) == 1
    assert hub.call("GET", f"/repositories?q={shared}")["items"][0]["running"] == 2


def test_another_spoke_restores_from_the_repository_by_its_own_name_for_it(hub, spoke):
    snapshot = spoke.back_up()
    other = ScriptedSpoke(hub, repositories=[{"name": "theirs", "location": spoke.main}])
    asked = {"kind": "restore", "volume": spoke.volume()["id"], "spoke": other.name, "target": "x"}
    hub.call("POST", "/jobs", asked)
    task = other.take()["task"]
    assert (task["repository"], task["snapshot"], task["overwrite"]) == ("theirs", snapshot, False)


def test_a_repository_that_only_has_the_same_name_is_not_restored_from(sqlite_hub):
    spoke, other = ScriptedSpoke(sqlite_hub), ScriptedSpoke(sqlite_hub)
    spoke.back_up()
    asked = {"kind": "restore", "volume": spoke.volume()["id"], "spoke": other.name, "target": "x"}
    assert "give the `repository`" in sqlite_hub.request("POST", f"{API}/jobs", asked)[1]["message"]
    job = sqlite_hub.call("POST", "/jobs", asked | {"repository": "offsite"})
    assert job["task"]["snapshot"] == f"{spoke.name}:a"


def test_damage_stays_until_that_snapshot_reads_well_or_it_is_dismissed(hub, spoke):
    damaged = spoke.back_up()
    spoke.start("drill")
    spoke.report(spoke.take(), "failed", damaged=True, error="pack 3f is altered")
    assert spoke.volume()["state"] == "damaged"

    spoke.back_up()
    drill = spoke.start("drill")
    spoke.report(spoke.take())
    assert spoke.job(drill)["result"]["proof"]["members"][0]["root"] == "ab" * 32
    assert spoke.volume()["last_drill"]
    assert spoke.volume()["state"] == "damaged"

    spoke.start("drill", snapshot=damaged)
    spoke.report(spoke.take())
    assert spoke.listed("problems") == []

    spoke.start("verify")
    spoke.report(spoke.take(), "failed", damaged=True)
    hub.call("DELETE", f"/problems/{spoke.listed('problems')[0]['id']}")
    assert spoke.volume()["state"] == "unprotected"


def test_a_spokes_wrong_clock_does_not_move_the_recovery_point(spoke):
    for time in ("9999-12-31T23:59:59-23:59", "0001-01-01T00:00:00+23:59"):
        before = datetime.fromisoformat(now())
        spoke.start()
        spoke.report(spoke.take(), finished=time, result={"snapshot": time, "time": time})
        volume = spoke.volume()
        assert volume["last_snapshot"] == time
        assert before <= datetime.fromisoformat(volume["last_backup"])
        assert datetime.fromisoformat(volume["last_backup"]) <= datetime.fromisoformat(now())


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"kind": "backup", "repository": "nowhere"}, "no repository 'nowhere', but 'main'"),
        ({"kind": "backup", "repository": None}, "give a `repository`"),
        ({"kind": "backup", "target": "x"}, "takes no `target`"),
        ({"kind": "restore"}, "needs a `target`"),
        ({"kind": "restore", "target": "x", "snapshot": ""}, "$.snapshot"),
        ({"kind": "restore", "target": "x", "paths": [""]}, "$.paths"),
        ({"kind": "copy", "to": "main"}, "a second repository"),
        ({"kind": "verify", "read_data": "200%"}, "not a share"),
        ({"kind": "prune"}, "does not offer the job 'prune'"),
        ({"kind": "backup", "retry": {"timeout": "0"}}, "retry.timeout"),
        ({"kind": "backup", "overwite": True}, "unknown field `overwite`"),
    ],
)
def test_a_job_that_cannot_work_is_refused_with_the_cause(sqlite_hub, asked, cause):
    spoke = ScriptedSpoke(sqlite_hub, kinds=["backup", "restore", "copy", "verify"])
    usual = {"spoke": spoke.id, "source": "a", "repository": "main"}
    status, refusal = sqlite_hub.request("POST", f"{API}/jobs", usual | asked)
    assert (status, refusal["code"]) == (422, "invalid")
    assert cause in refusal["message"]

"""Spokes that fall silent or are revoked, and history that grows old."""

import pytest

pytestmark = pytest.mark.xdist_group("hub")

DAY = 86400


def fall_silent(desk, **fields):
    desk.enrol("east")
    job = desk.start("east", **fields)
    (order,) = desk.poll("east")
    desk.now += 299
    desk.note_silence()
    assert desk.job(job).state == "running"
    desk.now += 2
    desk.note_silence()
    desk.decide(job)
    assert ("offline", "east") in desk.problems()
    return job, order


def test_a_spoke_that_was_only_cut_off_goes_on_with_its_attempt(desk):
    job, order = fall_silent(desk)
    assert desk.job(job).state == "queued"
    desk.now += 600
    assert desk.poll("east", order) == []
    resumed = desk.job(job)
    assert (resumed.state, resumed.attempt, resumed.failures) == ("running", 1, [])
    assert desk.problems() == []


def test_a_spoke_that_lost_its_attempt_gets_the_next(desk):
    job, _ = fall_silent(desk)
    desk.now += 600
    assert [(order.job, order.attempt) for order in desk.poll("east")] == [(job, 2)]


def test_a_job_that_was_given_up_succeeds_by_a_late_report(desk):
    job, order = fall_silent(desk, retry={"attempts": 1})
    assert desk.job(job).state == "failed"
    assert desk.report("east", order)
    assert (desk.job(job).state, desk.problems()) == ("succeeded", [])


def test_damage_is_noted_even_from_a_job_that_was_given_up(desk):
    _, order = fall_silent(desk, kind="drill", retry={"attempts": 1})
    assert not desk.report("east", order, "failed", damaged=True)
    assert desk.states() == {"east:a": "damaged"}


def test_a_decision_that_is_taken_twice_is_taken_once(desk):
    job, _ = fall_silent(desk)
    first = desk.job(job)
    desk.now += 1
    desk.decide(job)
    assert desk.job(job) == first


def test_a_revoked_spokes_volume_can_be_restored_by_another(desk):
    desk.enrol("east")
    desk.enrol("west")
    desk.apply()
    backup = desk.start("east")
    desk.work("east")
    waiting = desk.start("east")
    desk.revoke("east")
    assert (desk.job(waiting).state, desk.states()["east:a"]) == ("cancelled", "gone")
    desk.start("west", "restore", source=None, volume=desk.job(backup).volume, target="x")
    assert desk.work("west")[0].snapshot == f"of-{backup}"


def test_old_history_goes_but_not_what_is_unfinished_or_still_a_problem(desk):
    desk.enrol("east", "ab")
    desk.enrol("west", main="s3://west")
    desk.revoke("west")
    desk.start("east")
    desk.work("east")
    failed = desk.start("east", source="b")
    desk.report("east", desk.poll("east")[0], "failed", retryable=False)
    desk.decide(failed)
    waiting = desk.start("east")

    desk.now += 89 * DAY
    desk.drop_old()
    assert (len(desk.jobs()), desk.count("spokes")) == (3, 2)
    desk.now += 3 * DAY
    desk.drop_old()
    assert {job.id for job in desk.jobs()} == {failed, waiting}
    tables = ("spokes", "volumes", "repositories", "enrolments")
    assert [desk.count(table) for table in tables] == [1, 2, 2, 0]

    assert desk.count("audit") > 0
    desk.now += 365 * DAY
    desk.drop_old()
    assert desk.count("audit") == 0


def test_an_order_tells_a_retry_from_a_later_job_with_the_same_id(desk):
    desk.enrol("east")
    desk.start("east", id="weekly", retry={"backoff": "0"})
    desk.report("east", first := desk.poll("east")[0], "failed")
    desk.decide("weekly")
    desk.report("east", retry := desk.poll("east")[0])
    desk.now += 91 * DAY
    desk.drop_old()
    desk.start("east", id="weekly")
    assert first.key == retry.key != desk.poll("east")[0].key


def test_a_volume_that_vanishes_from_its_policy_is_a_problem_and_an_alert(desk, monkeypatch):
    sent = []
    monkeypatch.setattr("blockhaul.fleet.hub.alerts.send", lambda tx, *event: sent.append(event))
    desk.enrol("east", "abcde")
    desk.apply(select={"exclude": ["e"]})
    for _ in range(2):
        desk.discover("east", "a")
    assert sorted(desk.problems()) == [("vanished", f"east:{each}") for each in "bcd"]
    ((event, about, text),) = sent
    assert (event, about.policy, about.volume_name) == ("volume-vanished", "nightly", "east:b")
    assert "east:b and 2 more" in text
    desk.discover("east", "ab")
    desk.dismiss("east:c")
    assert (desk.problems(), desk.states()["east:b"]) == ([("vanished", "east:d")], "waiting")
    desk.now += 91 * DAY
    desk.drop_old()
    assert desk.problems() == []
    desk.discover("east", "a")
    desk.apply(name="other", delete_others=True)
    assert (desk.problems(), len(sent)) == ([], 2)

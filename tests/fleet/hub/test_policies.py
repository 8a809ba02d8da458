import pytest

from blockhaul import Keep
from blockhaul.fleet.protocol import Backup, Copy, Drill, Verify
from blockhaul.runtime.errors import BlockhaulError

pytestmark = pytest.mark.xdist_group("hub")
only_sqlite = pytest.mark.parametrize("desk", ["sqlite"], indirect=True)

HOUR = 3600


def test_a_policy_chooses_by_labels_and_patterns_now_and_later(desk):
    gold = {"labels": {"tier": "gold"}}
    sources = [{"source": "vms/db"} | gold, {"source": "vms/tmp-1"} | gold, "vms/web"]
    desk.enrol("east", [*sources, {"source": "isos/x"} | gold], labels={"site": "eu"})
    desk.enrol("west", sources, labels={"site": "us"})
    select = {"spoke-labels": {"site": "eu"}, "sources": ["vms/*"], "exclude": ["*/tmp-*"]} | gold

    def chosen():
        return {name for name, state in desk.states().items() if state == "waiting"}

    assert desk.apply(select=select, dry_run=True) == [("nightly", "created", 1)]
    assert chosen() == set()
    desk.apply(select=select)
    assert chosen() == {"east:vms/db"}
    assert desk.apply(select=select) == [("nightly", "unchanged", 1)]

    desk.discover("west", sources, labels={"site": "eu"})
    desk.discover("east", [{"source": "vms/web"} | gold], labels={"site": "eu"})
    assert chosen() == {"west:vms/db", "east:vms/web"}
    assert desk.states()["east:vms/db"] == "gone"

    assert desk.apply(name="other", select={"spokes": ["e*"]}, delete_others=True) == [
        ("other", "created", 1),
        ("nightly", "deleted", 2),
    ]
    assert chosen() == {"east:vms/web"}


def test_a_source_that_cannot_be_listed_stays_in_its_policy(desk):
    desk.enrol("east", "ab")
    desk.apply()
    desk.discover("east", "a", problems=["the pool does not answer"])
    assert desk.states()["east:b"] == "waiting"
    assert desk.problems() == [("discovery", "east")]
    desk.discover("east", "a")
    assert (desk.states()["east:b"], desk.problems()) == ("gone", [("vanished", "east:b")])


def test_a_tick_makes_each_job_once_and_lets_none_pile_up(desk):
    desk.enrol("east", "ab")
    desk.apply(tags=["x"], pre_command="freeze")
    desk.tick()
    desk.now += 24 * HOUR
    desk.tick()
    assert len(desk.jobs()) == 2

    assert Backup("main", "a", "east:a", ("policy:nightly", "x"), "freeze") in desk.work("east")
    desk.tick(ago=24 * HOUR)
    assert desk.jobs(state="active") == []
    desk.tick()
    desk.work("east")
    desk.tick()
    assert len(desk.jobs()) == 4, "a tick that a recovery runs again makes nothing"
    assert set(desk.states().values()) == {"ok"}


@only_sqlite
def test_only_the_last_missed_tick_is_made_up_for_and_none_of_a_paused_policy(desk):
    desk.enrol("east")
    desk.apply()
    desk.tick(ago=34 * HOUR)
    assert desk.jobs() == []
    desk.tick(ago=10 * HOUR)
    assert len(desk.work("east")) == 1
    desk.apply(paused=True)
    desk.tick()
    assert desk.work("east") == []


def test_jitter_spreads_the_volumes_within_the_window_of_the_policys_zone(desk):
    desk.enrol("east", "abcdefgh")
    desk.apply(time_zone="Asia/Tokyo", window="22:00-02:00", jitter="12h")
    desk.tick()  # at 21:00 in Tokyo
    offsets = {job.not_before.timestamp() - desk.now for job in desk.jobs()}
    assert len(offsets) == 8
    assert HOUR <= min(offsets) < max(offsets) <= 3 * HOUR
    assert desk.poll("east") == []

    desk.now += min(offsets) + 0.001
    assert len(desk.work("east")) == 1
    desk.set_clock("2030-06-02 02:01+09:00")
    assert desk.poll("east") == [], "the others have missed the window"
    desk.start("east", policy="nightly")
    assert len(desk.work("east")) == 1, "an admin is not bound by it"
    desk.set_clock("2030-06-02 22:00+09:00")
    assert len(desk.work("east")) == 7


def test_a_backup_is_followed_by_its_copy(desk):
    desk.enrol("east")
    desk.apply(copy={"to": "far"}, limits={"upload": "1MiB/s"})
    desk.tick()
    (backup,) = desk.poll("east")
    desk.report("east", backup)
    desk.report("east", backup)
    (copy,) = desk.poll("east")
    assert (copy.task, copy.limits.upload) == (Copy("main", "far", (f"of-{backup.job}",)), 1 << 20)


def test_each_spoke_forgets_its_own_and_one_frees_a_shared_repository(desk):
    desk.enrol("east", "ab")
    desk.enrol("west", "a")
    copy = {"to": "far", "keep": {"yearly": 5}}
    desk.apply(keep={"daily": 7, "within": "2d"}, copy=copy, verify={"schedule": "@weekly"})
    desk.tick("prune")
    east, west = ({task.repository: task for task in desk.work(name)} for name in ("east", "west"))
    assert (east["main"].names, west["main"].names) == (("east:a", "east:b"), ("west:a",))
    assert (east["main"].keep, east["far"].keep) == (
        Keep(within=48 * HOUR, daily=7),
        Keep(yearly=5),
    )
    assert east["main"].tags == ("policy:nightly",)
    assert east["main"].free_space != west["main"].free_space
    assert east["far"].free_space is west["far"].free_space is True

    desk.tick("verify")
    verified = desk.work("east") + desk.work("west")
    assert (verified.count(Verify("main")), verified.count(Verify("far"))) == (1, 2)


def test_a_change_withdraws_a_waiting_prune_and_a_pause_all_that_waits(desk):
    desk.enrol("east")
    desk.apply(keep={"last": 1})
    desk.tick()
    desk.tick("prune")
    desk.start("east", policy="nightly")
    desk.apply(keep={"last": 100})
    assert [job.kind for job in desk.jobs(state="cancelled")] == ["prune"]
    desk.apply(keep={"last": 100}, paused=True)
    assert [job.requested_by for job in desk.jobs(state="active")] == ["admin"]


def test_no_prune_goes_on_by_rules_that_were_replaced(desk):
    desk.enrol("east")
    desk.apply(keep={"last": 1})
    desk.tick("prune")
    (running,) = desk.poll("east")
    by_hand = desk.start("east", "prune", policy="nightly")
    desk.apply(keep={"last": 1}, jitter="1h")
    assert [job.cancelling for job in desk.jobs(state="active")] == [False, False]

    desk.apply(keep={"last": 100})
    assert (desk.job(by_hand).state, desk.job(running.job).cancelling) == ("cancelled", True)
    desk.report("east", running, "failed")
    assert desk.jobs(state="active") == [], "it gets no second attempt"


def test_a_tick_heeds_a_change_that_comes_while_it_is_at_work(desk):
    desk.enrol("east")
    desk.apply(keep={"last": 1})
    desk.tick("prune", meanwhile=lambda: desk.apply(keep={"last": 100}))
    desk.tick(meanwhile=lambda: desk.apply(paused=True))
    assert desk.jobs() == []
    desk.apply()
    desk.tick(meanwhile=lambda: desk.apply(keep={"last": 5}))
    assert len(desk.jobs()) == 1, "the night's backup is not lost"


def test_a_run_by_hand_names_for_each_volume_a_job_that_has_yet_to_read_it(desk):
    desk.enrol("east", "ab", slots=1)
    desk.apply()
    first = desk.run()
    assert (len(first), desk.run()) == (2, first)
    (begun,) = desk.poll("east")
    second = desk.run()
    assert {desk.job(job).volume_name for job in second} == {"east:a", "east:b"}
    assert set(first) - set(second) == {begun.job}
    desk.apply(select={"spokes": ["west"]})
    with pytest.raises(BlockhaulError, match="chooses no volume"):
        desk.run()


def test_a_name_that_the_fleet_does_not_have_is_warned_of_at_once(desk):
    desk.enrol("east", "ab")
    drill = {"schedule": "@weekly", "spoke": "lab"}
    ((*_, main, spoke),) = desk.apply(repository="mian", drill=drill, dry_run=True)
    assert "'mian' is not in the file of 1 spoke that it chooses, such as 'east'" in main
    assert "no spoke 'lab'" in spoke
    assert "'fra'" in desk.apply(copy={"to": "fra"})[0][3]
    assert desk.apply(copy={"to": "far"}) == [("nightly", "changed", 2)]


def test_a_drill_reads_each_newest_snapshot_on_the_spoke_that_is_named(desk):
    desk.enrol("east", "ab")
    desk.enrol("lab", "", repositories=[{"name": "theirs", "location": "s3://main"}])
    desk.apply(drill={"schedule": "@weekly", "spoke": "lab"})
    job = desk.start("east")
    desk.work("east")
    desk.tick("drill")
    assert [order.task for order in desk.poll("lab")] == [Drill("theirs", f"of-{job}")]


def test_a_volume_is_overdue_until_a_snapshot_in_the_policys_repository_is_new_enough(desk):
    desk.enrol("east", "ab")
    desk.apply(objective="26h")
    desk.now += 25 * HOUR
    desk.start("east", source="a")
    desk.start("east", source="b", repository="far")
    desk.work("east")
    desk.note_missed_objectives()
    assert desk.problems() == []

    desk.now += 2 * HOUR
    desk.note_missed_objectives()
    assert desk.states() == {"east:a": "ok", "east:b": "overdue"}
    desk.apply(objective="30h")
    assert desk.states() == {"east:a": "ok", "east:b": "waiting"}

    desk.now += 30 * HOUR
    desk.note_missed_objectives()
    assert desk.problems() == [("overdue", "east:b"), ("overdue", "east:a")]
    desk.start("east", source="b")
    desk.work("east")
    assert desk.states() == {"east:a": "overdue", "east:b": "ok"}


@only_sqlite
def test_a_wrong_policy_is_refused_with_its_name_and_field(desk):
    for fields, cause in [
        ({"schedule": "at night"}, "schedule: 'at night'"),
        ({"schedule": "0 0 30 2 *"}, "ever comes"),
        ({"schedule": "R 2 * * *"}, "schedule"),
        ({"time_zone": "../../etc/passwd"}, "time-zone"),
        ({"time_zone": "Europe"}, "time-zone"),
        ({"window": "22:00-22:00"}, "window"),
        ({"window": "10pm-6am"}, "window"),
        ({"objective": "1M"}, "objective: '1M' is unclear"),
        ({"jitter": "99999999w"}, "jitter"),
        ({"keep": {}}, "keep would keep nothing"),
        ({"copy": {"to": "main"}}, "copy.to"),
        ({"limits": {"upload": "20"}}, "limits.upload"),
        ({"prune": {"max-unused": "101%"}}, "prune.max-unused"),
        ({"verify": {"schedule": "@daily", "read-data": "3/2"}}, "verify.read-data"),
        ({"drill": {"schedule": ""}}, "drill.schedule"),
        ({"tags": ["policy:other"]}, "tags"),
    ]:
        with pytest.raises(BlockhaulError, match=f"in the policy 'nightly', .*{cause}"):
            desk.apply(**fields)
    assert desk.count("policies") == 0


@only_sqlite
@pytest.mark.parametrize("day", ["2030-03-31", "2030-10-27"])
def test_a_nightly_backup_runs_once_on_the_nights_when_the_clocks_change(desk, day):
    from datetime import datetime
    from zoneinfo import ZoneInfo

    from croniter import croniter

    desk.enrol("east")
    desk.apply(schedule="30 2 * * *", time_zone="Europe/Oslo")
    midnight = datetime.fromisoformat(day).replace(tzinfo=ZoneInfo("Europe/Oslo"))
    times = croniter("30 2 * * *", midnight)  # as DBOS does
    while (time := times.get_next(float)) < midnight.timestamp() + 12 * HOUR:
        desk.now = time
        desk.tick()
        desk.work("east")
    assert len(desk.jobs()) == 1

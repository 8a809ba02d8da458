"""What a drill, a verify or a restore proves, and what it does not."""

import pytest

from blockhaul.fleet.hub import volumes
from blockhaul.fleet.hub.columns import moment
from blockhaul.fleet.protocol import Proof, Result

pytestmark = [
    pytest.mark.xdist_group("hub"),
    pytest.mark.parametrize("desk", ["sqlite"], indirect=True),
]
OLD, NEW = "0" * 32, "1" * 32


def drill(desk, asked, found, name="east:a", damaged=False):
    job = desk.start("east", "drill", snapshot=asked)
    result = Result(found, name, proof=Proof(found, (), 0, moment(desk.now)))
    state = "failed" if damaged else "succeeded"
    desk.report("east", desk.poll("east")[0], state, damaged=damaged, result=result)
    return desk.read(volumes.get_volume, desk.job(job).volume)


def test_a_newer_snapshot_of_the_same_name_does_not_end_the_damage_that_a_drill_found(desk):
    desk.enrol("east")
    assert drill(desk, "east:a", OLD, damaged=True).state == "damaged"
    assert drill(desk, "east:a", NEW).state == "damaged"
    assert drill(desk, OLD[:8], OLD).state == "unprotected"


@pytest.mark.parametrize(("snapshot", "left"), [("east:a", 1), (OLD, 0), (None, 0)])
def test_a_full_verify_ends_a_damage_only_if_it_has_surely_read_the_same(desk, snapshot, left):
    desk.enrol("east")
    for state, damaged in ("failed", True), ("succeeded", False):
        desk.start("east", "verify", source=None, snapshot=snapshot, read_data="100%")
        desk.report("east", desk.poll("east")[0], state, damaged=damaged, result=Result())
    assert len(desk.problems()) == left


def test_a_drill_of_another_volumes_snapshot_proves_nothing_of_this_one(desk):
    desk.enrol("east")
    assert drill(desk, NEW, NEW, name="east:b").last_drill is None
    assert drill(desk, OLD, OLD).last_drill == moment(desk.now)


@pytest.mark.parametrize(("damaged", "state"), [(False, "ok"), (True, "damaged")])
def test_a_failed_restore_counts_against_its_volume_only_if_it_found_damage(desk, damaged, state):
    desk.enrol("east")
    desk.apply()
    desk.start("east")
    desk.work("east")
    job = desk.start("east", "restore", target="mistyped")
    desk.report("east", desk.poll("east")[0], "failed", retryable=False, damaged=damaged)
    desk.decide(job)
    assert (len(desk.problems()), desk.states()) == (1, {"east:a": state})

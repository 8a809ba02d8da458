"""Seeded fates, and the reckoning that does not take the hub's word."""

from collections import Counter
from types import SimpleNamespace

import pytest

from blockhaul.cli.main import main
from blockhaul.fleet.protocol import Result
from blockhaul.fleet.simulation.ledger import Ledger
from blockhaul.fleet.simulation.script import Script


def test_fates_follow_the_seed_and_the_shares():
    def fates(seed):
        script = Script(seed, failures=30, hangs=10, crashes=0, disconnections=50)
        return [script.fate(str(job), 1, 1) for job in range(500)]

    first = fates(1)
    assert first == fates(1) != fates(2)
    mishaps = Counter(each.mishap for each in first)
    assert mishaps == pytest.approx({"failure": 150, "hang": 50, None: 300}, rel=0.25)
    assert sum(each.offline > each.seconds for each in first) == pytest.approx(250, rel=0.2)
    assert {each.commits for each in first if each.mishap} == {True, False}


@pytest.mark.parametrize(
    ("commits", "attempts", "state", "snapshot", "expected"),
    [
        ("a", 1, "succeeded", "a", "succeeded"),
        ("ab", 2, "succeeded", "b", "succeeded duplicated"),
        ("", 3, "failed", None, "failed"),
        ("", 0, "succeeded", "a", "lost"),  # it never ran
        ("a", 1, "succeeded", "b", "lost"),  # another job's snapshot
        ("a", 1, "running", None, "lost"),
        ("a", 3, "failed", None, "lost"),  # its success was dropped
        ("", 2, "failed", None, "lost"),  # given up early
        ("a", 1, None, None, "lost"),  # the hub has forgotten it
    ],
)
def test_the_hubs_word_is_held_against_the_ledger(commits, attempts, state, snapshot, expected):
    ledger = Ledger()
    story = ledger.stories["job"]
    story.commits = [Result(snapshot=each) for each in commits]
    story.starts.update(range(1, attempts + 1))
    story.has_succeeded = bool(commits)
    said = SimpleNamespace(id="job", state=state, result=Result(snapshot=snapshot))
    tally = ledger.tally(["job"], 3, [said] * bool(state))
    kinds = ("succeeded", "failed", "lost", "duplicated")
    assert [kind for kind in kinds if getattr(tally, kind)] == expected.split()


@pytest.mark.parametrize(
    "options", ["--spokes 0", "--jobs -1", "--failures 90% --hangs 20%", "--token-file token"]
)
def test_wrong_options_are_refused_before_a_hub_starts(options):
    assert main(["simulate", *options.split()]) == 2

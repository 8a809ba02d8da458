"""The spoke's conversation with a hub, on an engine that does as the test says."""

import asyncio
import contextlib
import dataclasses
import functools
from collections import Counter

import aiohttp
import pytest

from blockhaul import CancelledError, DamageError, StoreError, UsageError
from blockhaul.fleet import protocol
from blockhaul.fleet.protocol import Backup, Inventory, Progress, Result
from blockhaul.fleet.spoke import journal
from blockhaul.fleet.spoke.core import Spoke
from blockhaul.fleet.spoke.engine import Engine
from blockhaul.fleet.spoke.file import HubKeys
from blockhaul.fleet.spoke.journal import DirectoryJournal, Journal
from blockhaul.fleet.spoke.link import HubLink, ShutOutError
from tests.fleet.spoke.fake_hub import QUICK, FakeHub, until

TASK = Backup("main", "disk", "name")


class Puppet(Engine):
    """Each run takes the next of `steps`, and with none left it commits."""

    def __init__(self):
        self.steps, self.runs, self.commits = [], Counter(), Counter()
        self.inventory = {"slots": 2}

    async def discover(self, session):
        return Inventory(session, **self.inventory)

    async def committed(self, order, running):
        return Result(snapshot="found") if self.commits[order.job] else None

    async def run(self, order, running):
        self.runs[order.job] += 1
        if self.steps:
            await self.steps.pop(0)(order, running)
        self.commits[order.job] += 1
        return Result(snapshot="made")


def raising(error):
    async def step(order, running):
        raise error

    return step


async def waiting_for_stop(order, running):
    running.alive(Progress("disk", 1, 2))
    await running.stop.wait()
    raise CancelledError("stopped")


@dataclasses.dataclass
class Scene:
    hub: FakeHub
    engine: Puppet
    folder: object

    @contextlib.asynccontextmanager
    async def spoke(self, journal=None, others=(), **timing):
        timing = dataclasses.replace(QUICK, **timing)
        session = aiohttp.ClientSession()
        link = HubLink(session, [self.hub.url, *others], "c" * 32, timing)
        journal = journal or DirectoryJournal(self.folder)
        self.running = Spoke(link, self.engine, journal, timing)
        task = asyncio.create_task(self.running.run())
        async with session:
            yield task
            task.cancel()
            await asyncio.wait([task])
        # Its last poll must not take what is meant for the next spoke.
        await until(lambda: not self.hub.connections())


def scene(test):
    @functools.wraps(test)
    def run(stage, **parameters):
        async def main():
            async with FakeHub().serving() as hub:
                await test(Scene(hub, Puppet(), stage), **parameters)

        asyncio.run(main())

    return run


@pytest.fixture
def stage(tmp_path):
    return tmp_path


@scene
async def test_a_job_that_succeeded_is_not_run_again_even_after_a_restart(stage):
    async with stage.spoke():
        first = await stage.hub.carry_out("a", TASK)
        assert (first.state, first.result.snapshot) == ("succeeded", "made")
        assert await stage.hub.carry_out("a", TASK) == first
    async with stage.spoke():
        later = await stage.hub.carry_out("a", TASK, attempt=2)
    assert (later.attempt, later.result) == (2, first.result)
    assert stage.engine.runs == {"a": 1}


@scene
async def test_an_id_that_is_used_again_is_not_answered_with_the_old_success(stage):
    async with stage.spoke():
        await stage.hub.carry_out("a", TASK)
        stage.engine.commits.clear()  # an engine goes by the key too
        assert (await stage.hub.carry_out("a", TASK, key="2")).state == "succeeded"
    assert stage.engine.runs == {"a": 2}


@scene
async def test_rules_that_would_keep_nothing_are_refused(stage):
    async with stage.spoke():
        report = await stage.hub.carry_out("a", {"kind": "prune", "repository": "main", "keep": {}})
    assert ("keep nothing" in report.error, stage.engine.runs) == (True, {})


@scene
async def test_an_order_that_comes_again_while_it_runs_is_passed_over(stage):
    stage.engine.steps = [waiting_for_stop]
    async with stage.spoke():
        stage.hub.order("a", TASK)
        await until(lambda: stage.engine.runs)
        for attempt in 1, 2:
            stage.hub.order("a", TASK, attempt)
        assert (await stage.hub.carry_out("b", TASK)).job == "b"
        await until(lambda: stage.hub.polls[-1].held[0].progress == Progress("disk", 1, 2))
        assert stage.hub.polls[-1].free == 1
        stage.hub.cancel("a")
        assert (await stage.hub.next_report()).state == "cancelled"
    assert stage.engine.runs == {"a": 1, "b": 1}


@scene
async def test_a_retry_finds_what_a_failed_attempt_committed(stage):
    async def commit_and_fail(order, running):
        stage.engine.commits[order.job] += 1
        raise StoreError("the reply was lost")

    stage.engine.steps = [commit_and_fail]
    async with stage.spoke():
        assert (await stage.hub.carry_out("a", TASK)).state == "failed"
        assert (await stage.hub.carry_out("a", TASK)).state == "failed"  # the same attempt
        assert (await stage.hub.carry_out("a", TASK, attempt=2)).result.snapshot == "found"
    assert stage.engine.commits == {"a": 1}


@scene
async def test_with_no_journal_on_disk_even_a_first_attempt_may_be_a_repeat(stage):
    stage.engine.commits["a"] = 1
    async with stage.spoke(Journal()):
        await stage.running.connected()
        assert (await stage.hub.carry_out("a", TASK)).result.snapshot == "found"


@scene
async def test_a_spoke_that_lost_its_journal_does_not_commit_the_running_job_again(stage):
    stage.engine.commits["a"] = 1
    stage.hub.order("a", TASK)
    async with stage.spoke():
        assert (await stage.hub.next_report()).result.snapshot == "found"


@scene
async def test_a_job_ends_while_the_hub_is_away_and_the_next_process_reports_it(stage, caplog):
    stage.hub.refusals[protocol.REPORT] = 503, "unavailable"
    async with stage.spoke():
        stage.hub.order("a", TASK)
        await until(lambda: stage.hub.refused > 3)
    assert sum("cannot report" in line for line in caplog.messages) == 1
    stage.hub.refusals.clear()
    async with stage.spoke():
        assert (await stage.hub.next_report()).result.snapshot == "made"
    assert stage.engine.runs == {"a": 1}


@pytest.mark.parametrize(
    ("meanwhile", "state", "runs"),
    [("nothing", "succeeded", 2), ("committed", "succeeded", 1), ("cancelled", "cancelled", 1)],
)
@scene
async def test_a_restart_takes_up_an_interrupted_job(stage, meanwhile, state, runs):
    stage.engine.steps = [waiting_for_stop]
    async with stage.spoke():
        stage.hub.order("a", TASK)
        await until(lambda: stage.engine.runs and stage.hub.polls[-1].held)
    stage.engine.commits["a"] += meanwhile == "committed"
    if meanwhile == "cancelled":
        stage.hub.cancel("a")
    async with stage.spoke():
        assert (await stage.hub.next_report()).state == state
    assert stage.engine.runs["a"] == runs


@scene
async def test_only_the_hub_starts_an_interrupted_overwrite_again(stage):
    stage.engine.steps = [waiting_for_stop]
    async with stage.spoke():
        stage.hub.order("a", protocol.Restore("main", "snapshot", "target", overwrite=True))
        await until(lambda: stage.engine.runs)
    async with stage.spoke():
        report = await stage.hub.next_report()
    assert (report.state, report.retryable, stage.engine.runs) == ("failed", True, {"a": 1})


@scene
async def test_a_job_that_keeps_ending_the_spoke_is_given_up(stage):
    stage.engine.steps = [waiting_for_stop] * 9
    stage.hub.order("a", TASK)
    for start in 1, 2, 3:
        async with stage.spoke():
            await until(lambda start=start: stage.engine.runs["a"] == start)
    async with stage.spoke():
        assert "ended 3 times" in (await stage.hub.next_report()).error


@scene
async def test_a_job_that_cannot_be_stopped_keeps_its_slot_and_is_not_run_beside_itself(stage):
    release = asyncio.Event()
    stage.engine.steps = [lambda order, running: release.wait()]
    async with stage.spoke(stop_within=0.01):
        stage.hub.order("a", TASK)
        await until(lambda: stage.engine.runs)
        stage.hub.cancel("a")
        assert "cannot be stopped" in (await stage.hub.next_report()).error
        assert "still hangs" in (await stage.hub.carry_out("a", TASK, attempt=2)).error
        assert stage.hub.polls[-1].free == 1
        release.set()
        await until(lambda: stage.hub.polls[-1].free == 2)
        assert (await stage.hub.carry_out("a", TASK, attempt=3)).result.snapshot == "found"
    assert stage.engine.commits == {"a": 1}


@scene
async def test_a_job_with_no_progress_is_stopped_and_may_be_retried(stage):
    stage.engine.steps = [waiting_for_stop]
    async with stage.spoke(stall_after=0.02):
        report = await stage.hub.carry_out("a", TASK)
    assert (report.state, report.retryable) == ("failed", True)
    assert "no progress" in report.error


@scene
async def test_no_more_jobs_run_than_there_are_slots_whatever_the_hub_sends(stage):
    stage.engine.steps = [waiting_for_stop] * 3
    async with stage.spoke():
        for job in "abc":
            stage.hub.order(job, TASK)
        await until(lambda: stage.hub.polls and stage.hub.polls[-1].held)
        assert [each.job for each in stage.hub.polls[-1].held] == ["a", "b"]


@scene
async def test_a_failure_says_whether_to_retry_and_fits_the_protocol(stage):
    cases = [
        (StoreError("x\0\udc80" * 5000), True, False),
        (UsageError("wrong"), False, False),
        (DamageError("bad"), False, True),
        (KeyError("a bug"), True, False),
    ]
    stage.engine.steps = [raising(error) for error, _, _ in cases]
    async with stage.spoke():
        for number, (_, retryable, damaged) in enumerate(cases):
            report = await stage.hub.carry_out(f"job{number}", TASK)
            assert (report.retryable, report.damaged) == (retryable, damaged)
            assert len(report.error) <= 2000
            assert "\0" not in report.error


@scene
async def test_an_order_from_a_newer_hub_is_refused_and_stops_no_other(stage):
    async with stage.spoke():
        stage.hub.order("../no id", TASK)
        report = await stage.hub.carry_out("a", {"kind": "teleport"})
        assert (report.retryable, "upgrade" in report.error) == (False, True)
        assert (await stage.hub.carry_out("b", TASK)).state == "succeeded"


@scene
async def test_a_job_that_cannot_be_recorded_does_not_start(stage):
    async with stage.spoke(DirectoryJournal(stage.folder / "gone")):
        assert "cannot record" in (await stage.hub.carry_out("a", TASK)).error
    assert not stage.engine.runs


@scene
async def test_a_report_for_a_job_that_the_hub_does_not_know_is_dropped(stage):
    stage.hub.refusals[protocol.REPORT] = 404, "not-found"
    async with stage.spoke():
        stage.hub.order("a", TASK)
        await until(
            lambda: stage.hub.refused and stage.hub.polls[1:] and not stage.hub.polls[-1].held
        )
    assert stage.hub.refused == 1


@pytest.mark.parametrize(
    ("refusal", "words"),
    [((401, "unauthorized"), "revoked"), ((409, "superseded"), "another process")],
)
@scene
async def test_a_spoke_that_is_shut_out_ends(stage, refusal, words):
    stage.hub.refusals[protocol.POLL] = refusal
    async with stage.spoke() as task:
        with pytest.raises(ShutOutError, match=words):
            await task


@scene
async def test_a_replica_that_fails_is_left_for_another(stage):
    async with FakeHub().serving() as broken:
        broken.refusals = dict.fromkeys([protocol.INVENTORY, protocol.POLL], (503, "unavailable"))
        async with stage.spoke(others=[broken.url] * 9):
            assert (await stage.hub.carry_out("a", TASK)).state == "succeeded"


def test_a_hub_that_is_slow_is_waited_for_longer_each_time():
    waits = []

    class Slow(HubLink):
        async def exchange(self, url, bearer, body, seconds):
            waits.append(seconds)
            if seconds < 4 * QUICK.reply:
                raise TimeoutError
            return 204, b""

    link = Slow(None, ["unused"], "c" * 32, QUICK)
    asyncio.run(link.send_inventory(Inventory("session")))
    assert waits == [QUICK.reply, 2 * QUICK.reply, 4 * QUICK.reply]


@scene
async def test_the_inventory_is_sent_again_when_it_changes(stage):
    async with stage.spoke(discover_every=0.01):
        await stage.running.connected()
        stage.engine.inventory["labels"] = {"new": "yes"}
        await until(lambda: len(stage.hub.inventories) == 2)
    assert stage.hub.inventories[1].labels == {"new": "yes"}


@scene
async def test_the_journal_drops_only_old_jobs_that_the_hub_has(stage, monkeypatch):
    monkeypatch.setattr(journal, "_MOST_CLOSED", 2)
    stage.engine.steps = [waiting_for_stop]
    async with stage.spoke():
        stage.hub.order("open", TASK)
        await until(lambda: stage.engine.runs)
        for job in "abcd":
            await stage.hub.carry_out(job, TASK)
    (stage.folder / "torn.json").write_text("{")
    read = DirectoryJournal(stage.folder)
    assert set(read.entries) == {"open", "c", "d"}
    assert not read.misses_nothing


@pytest.mark.parametrize(
    "url", ["hub", "ftp://hub", "https://", "https://a:token@hub", "https://hub:x", "http://hub"]
)
def test_a_wrong_or_unprotected_address_is_refused_and_not_repeated(url):
    with pytest.raises(UsageError) as refusal:
        HubKeys(url).checked_hubs()
    assert "token@" not in str(refusal.value)

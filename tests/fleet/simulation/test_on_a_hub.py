"""Simulated spokes on real hubs."""

import asyncio
import json
import subprocess
import sys

import pytest

from benchmarks.fleet_lab import running_lab, work_through_faults
from blockhaul.cli.main import main
from blockhaul.fleet.client import HubClient
from blockhaul.fleet.simulation.engine import SimulatedEngine
from blockhaul.fleet.simulation.fleet import Plan, simulation
from blockhaul.fleet.simulation.script import Script
from blockhaul.fleet.spoke.link import HubLink, Timing
from tests.support.hub import running_hub

pytestmark = pytest.mark.slow

QUICK = Timing(poll=1, reply=3, first_backoff=0.1, last_backoff=0.5, stall_after=2)


def test_the_command_starts_a_hub_of_its_own_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    options = "--spokes 5 --jobs 20 --job-length 10ms --hangs 0 --crashes 20% --failures 10% --json"
    command = [sys.executable, "-m", "blockhaul", "simulate", *options.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    document = json.loads(done.stdout)
    counts = [document[key] for key in ("spokes", "jobs", "succeeded", "lost", "duplicated")]
    assert counts == [5, 20, 20, 0, 0]
    assert document["crashes"] > 0
    assert "job sim-" not in done.stderr
    assert list(tmp_path.iterdir()) == []


def test_the_counts_show_a_spoke_that_commits_twice_or_drops_reports(tmp_path, monkeypatch, capsys):
    async def nothing(*_):
        return None

    with running_hub(tmp_path) as hub:
        monkeypatch.setenv("BLOCKHAUL_HUB_TOKEN", hub.token)
        command = ["simulate", "--hub", hub.url, "--spokes", "2", "--job-length", "0", "--json"]
        command += ["--hangs", "0", "--failures", "0", "--disconnections", "0"]
        with monkeypatch.context() as patch:
            patch.setattr(SimulatedEngine, "committed", nothing)
            assert main([*command, "--jobs", "12", "--crashes", "40%"]) == 1
        document = json.loads(capsys.readouterr().out)
        assert (document["duplicated"] > 0, document["lost"]) == (True, 0)

        monkeypatch.setattr(HubLink, "report", lambda *_: asyncio.Event().wait())
        assert main([*command, "--jobs", "2", "--crashes", "0", "--patience", "3s"]) == 1
        document = json.loads(capsys.readouterr().out)
        assert (document["succeeded"], document["lost"]) == (0, 2)
        spokes = HubClient(hub.url, hub.token).items("list-spokes")
        assert [each.state for each in spokes] == ["revoked"] * 4


def test_no_job_is_lost_or_doubled_by_a_dead_or_paused_replica_or_a_restart_of_the_database(
    tmp_path,
):
    script = Script(job_seconds=0.3, failures=10, hangs=4, crashes=5, disconnections=15)
    plan = Plan(12, script, attempts=20, backoff=0.1, timing=QUICK)

    async def story(lab):
        async with simulation(plan, lab.clients(timeout=10)) as fleet:
            struck = await work_through_faults(lab, fleet, jobs=60, seconds=2.5)
            return struck, await fleet.settle(), fleet.ledger.mishaps

    with running_lab(tmp_path, "--dead-after", "2s", durable=False) as lab:
        struck, tally, mishaps = asyncio.run(story(lab))
    assert (tally.succeeded, tally.lost, tally.duplicated) == (60, (), ())
    assert all(struck.values())
    assert set(mishaps) == {"failure", "hang", "crash", "disconnection"}

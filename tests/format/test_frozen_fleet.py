"""What a hub and its spoke stored in version 1. Never write these files again.

The spoke `site` ran a job of each kind, each with its kind for an id. Then the job `failed`
failed, and the job `queued` was held back.
"""

import contextlib
import gzip
import re
import sqlite3

import pytest

from blockhaul.fleet.protocol import KINDS
from tests.format.test_frozen import FROZEN
from tests.format.test_frozen_kinds import SOURCE
from tests.support.hub import running_hub

TOKEN = "frozen-admin-token-for-tests"
ENDED = dict.fromkeys(KINDS, "succeeded") | {"failed": "failed"}


def unpacked(frozen, folder):
    folder.mkdir()
    (folder / "hub.sqlite").write_bytes(gzip.decompress(frozen.read_bytes()))
    return folder / "hub.sqlite"


def test_each_table_of_the_hub_has_a_frozen_row(tmp_path):
    """If this fails for a new table, freeze one more database."""
    scripts = "".join(path.read_text() for path in SOURCE.glob("fleet/hub/migrations/*.sql"))
    filled = set()
    for frozen in FROZEN.glob("*/hub.sqlite.gz"):
        path = unpacked(frozen, tmp_path / frozen.parent.name)
        with contextlib.closing(sqlite3.connect(path)) as database:
            tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            for (name,) in tables.fetchall():
                filled |= {name} if database.execute(f"SELECT 1 FROM {name}").fetchone() else set()
    tables = set(re.findall(r"CREATE TABLE (\w+)", scripts))
    assert "jobs" in tables
    assert tables - filled == set()


@pytest.mark.slow
def test_the_hub_shows_all_that_it_stored_and_the_spoke_is_still_known(tmp_path):
    from blockhaul.fleet.client import HubClient
    from blockhaul.fleet.spoke.identity import _read_identity
    from blockhaul.fleet.spoke.journal import DirectoryJournal

    journal = DirectoryJournal(FROZEN / "1-fleet/spoke/jobs")
    assert journal.misses_nothing
    assert {job: entry.report.state for job, entry in journal.entries.items()} == ENDED
    identity = _read_identity(FROZEN / "1-fleet/spoke/identity.json")

    unpacked(FROZEN / "1-fleet/hub.sqlite.gz", tmp_path / "data")
    with running_hub(tmp_path, "--keep-history", "3650d", token=TOKEN) as hub:
        client = HubClient(hub.url, TOKEN)

        def listed(what):
            return list(client.items(f"list-{what}"))

        jobs = {job.id: job for job in listed("jobs")}  # the policy may have added some
        assert {id: jobs[id].state for id in ENDED} == ENDED
        assert jobs["queued"].state == "queued"
        [spoke], [volume], [status] = listed("spokes"), listed("volumes"), listed("policies")
        assert (spoke.name, spoke.labels, spoke.max_jobs) == (identity.name, {"region": "eu"}, 0)
        assert volume.last_snapshot == jobs["backup"].result.snapshot
        assert jobs["drill"].result.proof.snapshot == volume.last_snapshot
        assert (status.policy.keep.daily, status.volumes) == (7, 1)
        assert {each.max_jobs for each in listed("repositories")} == {3, None}
        assert "failed" in {problem.job for problem in listed("problems")}
        assert ("wallboard", "viewer") in {(each.name, each.role) for each in listed("tokens")}
        assert "used" in {each.state for each in listed("enrolments")}
        assert "apply-policies" in {each.action for each in listed("audit")}
        poll = {"session": "new", "free": 1, "wait": 0}
        assert hub.request("POST", "/spoke/v1/poll", poll, token=identity.credential)[0] == 200

"""Object Lock on MinIO, from init to prune."""

import shutil
import time
from datetime import datetime
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest

from blockhaul import BlockhaulError
from blockhaul.engine import protection
from blockhaul.engine.prune import run
from blockhaul.repository.leases import Lease
from blockhaul.runtime.errors import StoreFullError
from blockhaul.stores.s3.client import Client
from tests.protection.site import DAY
from tests.support.s3_proxy import S3Proxy

pytestmark = pytest.mark.slow

LOCKED = ("config", "keys/", "snapshots/", "data/", "meta/", "prunes/")


@pytest.fixture
def site(make_site):
    site = make_site(lock=True)
    site.init("20d")
    return site


@pytest.fixture
def days_pass(monkeypatch):
    """For blockhaul, the store's clock is later by so many days."""
    real = Client.now
    return lambda days: monkeypatch.setattr(Client, "now", lambda self: real(self) + days * DAY)


def days_left(site, prefix=""):
    return {name: round((t - time.time()) / DAY) for name, t in site.locks(prefix).items() if t}


def protected_days(site):
    with site.inside() as repo:
        until = protection.protected_until(repo)(None)
    return until and round((until - time.time()) / DAY)


def test_what_a_restore_needs_is_locked_and_nothing_else(site):
    site.mark(site.backup(), "pinned")
    site.ok("prune")
    site.backup()
    site.ok("verify")
    assert {name.split("/")[0] for name in site.names()} >= {"leases", "index", "marks", "prunes"}
    assert days_left(site) == {name: 20 for name in site.names() if name.startswith(LOCKED)}
    assert protected_days(site) == 20


def test_locks_go_by_the_clock_of_the_store(site, monkeypatch):
    def five_days_ahead(request):
        reply = request.forward()
        reply.headers["date"] = formatdate(time.time() + 5 * DAY, usegmt=True)
        return reply

    with S3Proxy(site.server.endpoint, five_days_ahead) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        site.backup()
    assert list(days_left(site, "data/").values()) == [25]


def test_a_prune_renews_what_stays_defers_what_is_locked_and_later_deletes_it(site, days_pass):
    old = site.backup()
    doomed = [name for name in site.names() if name.startswith(("snapshots/", "data/", "meta/"))]
    new = site.backup()
    site.mark(old, "forgotten")
    days_pass(5)
    assert site.ok("prune", "--grace", "0")["deferred"]
    needed = {name: 25 for name in site.names() if name.startswith(LOCKED)}
    assert days_left(site) == needed | dict.fromkeys(doomed, 20)
    assert protected_days(site) == 25
    assert [each["snapshot"] for each in site.ok("snapshots")] == [new]

    site.let_lapse(doomed)
    assert not site.ok("prune", "--grace", "0")["deferred"]
    assert not set(doomed) & set(site.names())
    assert site.markers() == []
    assert len(site.names("locks/")) == 1
    assert site.restores(new)


def test_a_recent_round_is_not_repeated_and_no_lock_is_shortened(site, days_pass):
    site.backup()
    [pack] = site.names("data/")
    site.set_lock(pack, time.time() + 90 * DAY)
    days_pass(1)
    site.ok("prune")
    assert days_left(site, "config") == {"config": 20}
    days_pass(3)
    site.ok("prune")
    assert days_left(site, "config") | days_left(site, "data/") == {"config": 23, pack: 90}


def test_verify_fails_when_locks_are_about_to_lapse_until_a_prune_runs(site, days_pass):
    site.backup()
    days_pass(14)
    site.ok("verify")
    days_pass(16)
    outcome = site.run("verify")
    assert outcome.status != 0
    assert "run `blockhaul prune`" in outcome.out + outcome.err
    site.ok("prune")
    site.ok("verify")


def test_verify_asks_the_store_and_does_not_believe_the_record(site):
    site.backup()
    [pack] = site.names("data/")
    site.set_lock(pack, time.time() + 10 * DAY)
    outcome = site.run("verify")
    assert outcome.status != 0
    assert f"the lock on {pack} lapses" in outcome.out + outcome.err

    [record] = site.versions("locks/")  # as the message advises
    site.s3.delete_object(**site.at(record["name"], VersionId=record["VersionId"]))
    assert protected_days(site) is None
    site.ok("prune")
    site.ok("verify")

    site.act_as("restore", without=["s3:GetObjectRetention"])
    outcome = site.run("verify")
    assert outcome.status != 0
    assert "cannot be checked" in outcome.out + outcome.err


def test_verify_notices_a_hidden_snapshot(site):
    site.backup()
    site.s3.delete_object(**site.at(site.names("snapshots/")[0]))
    outcome = site.run("verify")
    assert outcome.status != 0
    assert "hidden by a delete marker" in outcome.out + outcome.err


def test_the_locks_on_hidden_and_overwritten_versions_can_be_renewed(site, days_pass):
    site.backup()
    real = [each for each in site.versions() if each["name"].startswith(LOCKED)]
    site.s3.delete_object(**site.at(site.names("snapshots/")[0]))
    site.s3.put_object(**site.at(site.names("data/")[0], Body=b"pay up"))
    days_pass(5)
    with site.inside() as repo:
        with pytest.raises(BlockhaulError, match="this one stopped"):
            protection.refuse_if_tampered(repo, renew_locks=True)
        locks = [repo.store.retention(each["name"], each["VersionId"]) for each in real]
    assert {round((lock.until - time.time()) / DAY) for lock in locks} == {25}


def test_a_locked_key_goes_out_of_use_at_once_and_is_deleted_once_it_can_be(site, days_pass):
    [old] = site.names("keys/")
    outcome = site.run("key", "passwd", "--new-key-file", "new")
    assert (outcome.status, "is locked until" in outcome.err) == (0, True)
    assert site.run("snapshots").status == 12
    [new] = site.ok("key", "list", key="new")
    assert site.run("key", "remove", new["key"], key="new").failed(1, "last key")

    days_pass(5)
    site.ok("prune", key="new")
    assert days_left(site, "keys/") == {old: 20, f"keys/{new['key']}": 25}
    site.let_lapse([old])
    site.ok("prune", key="new")
    assert site.names("keys/") == [f"keys/{new['key']}"]


def test_a_note_of_removal_that_no_key_holder_wrote_does_not_end_a_lock(site, days_pass):
    [first] = site.names("keys/")
    site.ok("key", "add", "--new-key-file", "new")
    site.s3.put_object(**site.at(f"{first}.removed", Body=b"junk"))
    days_pass(5)
    site.ok("prune", key="new")
    assert days_left(site, "keys/")[first] == 25


def test_a_locked_repository_that_was_copied_to_a_directory_still_works(site):
    snapshot = site.backup()
    for name in site.names():
        Path("copy", name).parent.mkdir(parents=True, exist_ok=True)
        with open(Path("copy", name), "wb") as file:
            shutil.copyfileobj(site.s3.get_object(**site.at(name))["Body"], file)
    site.location = "copy"
    site.ok("prune")
    outcome = site.run("verify")
    assert (outcome.status, "made with Object Lock" in outcome.err) == (0, True)
    assert site.restores(snapshot)


def test_a_prune_that_only_waits_renews_all_but_what_is_dead_for_good(site, days_pass):
    old = site.backup()
    doomed = site.names("snapshots/") + site.names("data/") + site.names("meta/")
    undecided = site.backup()
    site.backup()
    site.mark(old, "forgotten")
    assert site.ok("prune", "--grace", "0")["deferred"]
    site.mark(undecided, "forgotten")
    needed = [n for n in site.names() if n.startswith(LOCKED) and n not in doomed]
    with site.inside() as repo:
        Lease(repo, "running").begin(lambda _: (None, time.time_ns()))

    for days in (5, 10):  # the first prune makes the plan, and the second finds it open
        days_pass(days)
        assert site.ok("prune", "--grace", "0")["waiting_for"]
        left = days_left(site)
        assert {left[name] for name in needed} == {20 + days}
        assert {left[name] for name in doomed} == {20}
        assert protected_days(site) == 20 + days


@pytest.mark.parametrize("cause", ["damage", "no put-if-absent", "no room"])
def test_a_prune_that_refuses_renews_the_locks(site, days_pass, monkeypatch, cause):
    def full(*_):
        raise StoreFullError("the quota is used up")

    site.backup()
    if cause == "damage":
        [pack] = site.versions("meta/")
        version = site.at(pack["name"], VersionId=pack["VersionId"])
        site.s3.delete_object(**version, BypassGovernanceRetention=True)
    else:
        monkeypatch.setattr(run, "probe", full if cause == "no room" else lambda store: False)
    days_pass(5)
    assert site.run("prune").status == (4 if cause == "damage" else 1)
    assert list(days_left(site, "data/").values()) == [25]


def test_snapshots_shows_until_when_each_is_protected(site, days_pass):
    forgotten, _ = site.backup(), site.backup()
    site.ok("forget", forgotten)
    days_pass(5)
    site.ok("prune")
    [listed] = site.ok("snapshots")
    until = datetime.fromisoformat(listed["protected_until"])
    assert 0 <= min(site.locks("data/").values()) - until.timestamp() < 60
    assert round((until.timestamp() - time.time()) / DAY) == 25
    heading, row = site.run("snapshots").out.splitlines()
    assert row[heading.index("PROTECTED UNTIL") :] == f"{until.astimezone():%Y-%m-%d %H:%M:%S}"
    assert [each["protected_until"] for each in site.ok("snapshots", "--forgotten")] == [None]


def test_snapshots_says_when_protection_has_lapsed(make_site, monkeypatch):
    site = make_site(lock=True)
    site.init("1d")
    site.backup()
    assert "lapsed" not in site.run("snapshots").out
    later = SimpleNamespace(time=lambda: time.time() + 3 * DAY)
    monkeypatch.setattr("blockhaul.cli.commands.snapshots.time", later)
    assert site.run("snapshots").out.endswith(" (lapsed)\n")


def test_a_locked_pack_is_not_rewritten_and_a_dry_run_foretells_that(site):
    old = site.backup()
    with open("disk", "r+b") as disk:
        disk.write(b"changed")
    site.ok("backup", "disk", "--name", "db")
    site.ok("forget", old)
    packs = site.names("data/") + site.names("meta/")
    told, done = (site.ok("prune", "--grace", "0", *more) for more in (["--dry-run"], []))
    for result in (told, done):
        assert (result["bytes_freed"], result["packs_deleted"], result["packs_shrunk"]) == (0, 0, 0)
    assert len(told["deferred"]) == 2
    assert [e["bytes"] for e in told["deferred"]] == [e["bytes"] for e in done["deferred"]]
    assert site.names("data/") + site.names("meta/") == packs

    site.let_lapse(packs)
    assert site.ok("prune", "--grace", "0")["packs_shrunk"] == 1

"""Opening a versioned bucket as it was, and keeping prunes from spoiling that."""

from datetime import UTC, date, datetime, timedelta

import pytest

from blockhaul import KeyFile, Repository, StoreError
from tests.protection.site import moment
from tests.support.s3_proxy import S3Proxy

pytestmark = pytest.mark.slow


@pytest.fixture
def site(make_site):
    site = make_site(versions=True)
    site.ok("init")
    return site


def test_every_reader_works_after_all_was_deleted_or_overwritten(site):
    old = site.backup()
    between = moment()
    new = site.backup()
    as_of = ("--as-of", moment())
    for number, name in enumerate(site.names()):
        if number % 3:
            site.s3.put_object(**site.at(name, Body=b"pay up"))
        if number % 3 != 1:
            site.s3.delete_object(**site.at(name))
    assert site.run("snapshots").status != 0
    before = site.versions()

    assert [each["snapshot"] for each in site.ok("snapshots", "--as-of", between)] == [old]
    assert site.restores(old, *as_of)
    assert site.restores(new, *as_of)
    for command in (["diff", old, new], ["stats"], ["verify", "--read-data"], ["key", "list"]):
        site.ok(*command, *as_of)
    Repository.create("rescued", KeyFile("key")).close()
    site.ok("copy", "--to", "rescued", *as_of)
    assert site.versions() == before
    site.location = "rescued"
    site.contents["db"] = site.contents[new]
    assert site.restores("db")


def test_a_view_of_the_past_takes_no_writes(site):
    site.backup()
    before = site.versions()
    with Repository.open(site.location, KeyFile("key"), as_of=datetime.now(UTC)) as past:
        for write in (lambda: past.backup("disk"), past.prune):
            with pytest.raises(StoreError, match="for reading only"):
                write()
    assert site.versions() == before


def test_a_bare_date_means_the_end_of_that_day(site):
    site.backup()
    assert len(site.ok("snapshots", "--as-of", str(date.today()))) == 1
    earlier = str(date.today() - timedelta(days=2))
    assert site.run("snapshots", "--as-of", earlier).failed(10, "at that time")


def test_a_bucket_without_versions_has_no_past(make_site):
    site = make_site()
    site.ok("init")
    assert site.run("snapshots", "--as-of", moment()).failed(2, "versioning turned on")


def test_a_restore_lists_the_versions_of_only_the_packs_that_it_reads(site, monkeypatch):
    site.backup("other")
    others = site.names("data/")
    snapshot = site.backup()
    with S3Proxy(site.server.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        assert site.restores(snapshot, "--as-of", moment())
    prefixes = [request.query.get("prefix", "repo/x")[5:] for request in proxy.requests]
    assert not any(others[0].startswith(prefix) for prefix in prefixes)


def test_a_prune_deletes_by_version_and_a_view_from_before_it_says_so(site):
    old, new = site.backup(), site.backup()
    site.mark(old, "forgotten")
    before = moment()
    site.ok("prune", "--grace", "0")
    assert (len(site.names("data/")), len(site.names("snapshots/")), site.markers()) == (1, 1, [])
    assert "a prune has run since" in site.run("snapshots", "--as-of", before).err
    assert "a prune has run since" not in site.run("snapshots", "--as-of", moment()).err
    assert site.restores(new)


def test_a_prune_stops_at_what_is_hidden_or_overwritten_until_that_is_undone(site):
    site.mark(site.backup(), "pinned")
    site.ok("prune")
    for area in ("snapshots/", "marks/", "prunes/", "meta/", "data/"):
        first = site.versions(area)[0]
        place = site.at(first["name"])
        marker = site.s3.delete_object(**place)["VersionId"]
        before = site.versions()
        assert site.run("prune").failed(1, f"{first['name']} was hidden by a delete marker")
        assert site.versions() == before
        site.s3.delete_object(**place, VersionId=marker)

        site.s3.put_object(**place, Body=b"pay up")
        assert site.run("prune").failed(1, f"{first['name']} was overwritten")
        site.s3.copy_object(**place, CopySource=place | {"VersionId": first["VersionId"]})
    site.ok("prune")
    site.ok("verify", "--read-data")


def test_verify_notices_a_hidden_snapshot_without_object_lock(site):
    site.backup()
    site.ok("verify")
    site.s3.delete_object(**site.at(site.names("snapshots/")[0]))
    outcome = site.run("verify")
    assert (outcome.status, "hidden by a delete marker" in outcome.out) == (4, True)

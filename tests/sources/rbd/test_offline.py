"""What needs no cluster."""

import random

import pytest

from blockhaul import UsageError, VolumeError, open_source
from blockhaul.volumes.locator import find_sources
from blockhaul.volumes.rbd import library
from blockhaul.volumes.rbd.settings import EarlyArguments
from blockhaul.volumes.rbd.spans import gaps, union, within
from tests.support.programs import require


@pytest.mark.parametrize(
    ("locator", "identity"),
    [("rbd:p/i", "rbd:p/i"), ("rbd:p/i@s", "rbd:p/i"), ("rbd:p/n/-i j@s", "rbd:p/n/-i j")],
)
def test_the_identity_leaves_the_snapshot_out(locator, identity):
    assert open_source(locator).identity == identity


@pytest.mark.parametrize(
    "locator", ["rbd:", "rbd:i", "rbd:p/", "rbd:/i", "rbd:p//i", "rbd:p/i@", "rbd:p/a/b/i"]
)
def test_a_malformed_locator_is_refused_with_the_right_spelling(locator):
    with pytest.raises(UsageError, match="write rbd:POOL/IMAGE"):
        open_source(locator)


@pytest.mark.parametrize("pattern", ["rbd:*/disk", "rbd:p/*@*"])
def test_a_pool_or_a_snapshot_cannot_be_a_pattern(pattern):
    with pytest.raises(UsageError, match="spell the rest out"):
        find_sources(pattern)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", EarlyArguments("client.admin")),
        ("--id backup --keyring /k", EarlyArguments("client.backup")),
        ("--cluster=east -n client.x -c /c", EarlyArguments("client.x", "east", "/c")),
        ("--user=a --conf=/c", EarlyArguments("client.a", None, "/c")),
    ],
)
def test_the_user_the_cluster_and_the_file_are_taken_from_ceph_args(arguments, expected):
    assert EarlyArguments.parse(arguments) == expected


def test_a_missing_library_names_its_package(site, monkeypatch):
    monkeypatch.setattr(library, "_LIBRBD", "librbd-absent.so.1")
    library.load.cache_clear()
    with pytest.raises(VolumeError, match="install the package librbd1"):
        site.repo.backup("rbd:p/i")


def test_a_missing_configuration_is_named(site, monkeypatch, tmp_path):
    require("rbd")
    monkeypatch.setenv("CEPH_CONF", str(tmp_path / "absent.conf"))
    with pytest.raises(VolumeError, match=r"cannot read .*absent\.conf"):
        site.repo.backup("rbd:p/i")


def test_spans_behave_as_sets_of_bytes():
    def points(spans):
        return [point for span in spans for point in range(*span)]

    rng = random.Random(1)
    for _ in range(300):
        spans = [(start := rng.randrange(60), start + rng.randrange(9)) for _ in range(5)]
        start, end = sorted(rng.choices(range(70), k=2))
        members, window = set(points(spans)), set(range(start, end))
        assert points(within(union(spans), start, end)) == sorted(window & members)
        assert points(gaps(union(spans), start, end)) == sorted(window - members)
        assert {point // 4 for point in points(union(spans, 4))} == {p // 4 for p in members}

"""Cold storage classes, on moto."""

import contextlib

import pytest

from blockhaul.runtime.errors import ObjectMissingError
from blockhaul.stores.base import ArchivedError
from blockhaul.stores.s3.store import S3Store

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "frozen"), [("Standard_IA", False), ("glacier", True), ("DEEP_ARCHIVE", True)]
)
def test_only_data_goes_to_the_class_and_is_read_once_thawed(make_site, name, frozen):
    site = make_site("moto")
    assert site.ok("init", "--storage-class", name)["storage_class"] == name.upper()
    site.backup()
    [pack] = site.names("data/")
    listing = site.s3.list_objects_v2(Bucket=site.bucket)["Contents"]
    cold = {each["Key"]: each["StorageClass"] for each in listing}
    assert {k: v for k, v in cold.items() if v != "STANDARD"} == {f"repo/{pack}": name.upper()}

    with contextlib.closing(S3Store(site.location, timeout=30)) as store:
        assert store.is_thawed(pack) is not frozen
        with pytest.raises(ArchivedError) if frozen else contextlib.nullcontext():
            store.get(pack)
        assert store.thaw(pack, 2, "bulk") is not frozen
        assert store.is_thawed(pack)
        assert store.thaw(pack, 1, "bulk")
        assert store.get(pack)
        with pytest.raises(ObjectMissingError):
            store.thaw("data/absent", 1, "bulk")


def test_the_cost_of_an_archive_shows_its_minimum_period_and_each_tier(make_site):
    site = make_site("moto")
    site.ok("init", "--storage-class", "DEEP_ARCHIVE")
    site.backup()
    [pack] = site.versions("data/")
    hot, cold = site.ok("stats", "--cost")["cost"]["classes"]
    assert (hot["storage_class"], cold["storage_class"]) == ("STANDARD", "DEEP_ARCHIVE")
    six_months = 6 * 0.00099 * (pack["Size"] + 32768) / 2**30
    assert cold["committed"] == pytest.approx(six_months, rel=0.001)
    shown = site.run("stats", "--cost").out
    assert (
        f"180 days; {pack['Size'] / 1024 + 32:.1f} KiB is younger, and owes 0.000002 more" in shown
    )
    assert "THAW STANDARD  THAW BULK" in shown

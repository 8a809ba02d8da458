"""Storing scattered blocks again."""

import pytest

from blockhaul import UsageError
from blockhaul.engine.catalog import find_snapshot
from blockhaul.repository.map_reader import MapReader, NodeReader
from tests.support.rig import BLOCK
from tests.support.volumes import PlainSource, SparseVolume, TrackingSource

LEAVES = 40


def packs_of_leaf(rig, leaf):
    repo = rig.inside()
    (member,) = find_snapshot(repo, "disk").record.members
    blocks = MapReader(NodeReader(repo), member).walk(0, 128 * leaf, 128 * (leaf + 1))
    return len({ref.pack for _, ref in blocks})


def change(volume, numbers, label):
    for number in numbers:
        volume.write(b"%s %d" % (label, number), number * BLOCK)


@pytest.fixture
def volume():
    """Its last leaf is to be scattered over 12 packs, and the one before over 7."""
    volume = SparseVolume(LEAVES * 128 * BLOCK)
    change(volume, (128 * leaf + slot for leaf in range(LEAVES) for slot in range(12)), b"first")
    return volume


def scatter(rig, source, volume):
    rig.backup(source)
    for day in range(11):
        change(volume, [128 * (LEAVES - 1) + day, *[128 * (LEAVES - 2) + day] * (day < 6)], b"day")
        rig.backup(source, ageing=0)


def touch_both(volume, others):
    change(volume, [128 * (LEAVES - 1) + 100, 128 * (LEAVES - 2) + 100, *range(others)], b"today")


@pytest.mark.slow
def test_an_incremental_stores_a_tenth_more_from_its_most_scattered_leaf(rig, volume):
    source = TrackingSource(volume)
    scatter(rig, source, volume)
    touch_both(volume, 58)
    result = rig.backup(source)
    assert (result.bytes_new, result.bytes_renewed) == (60 * BLOCK, 6 * BLOCK)
    assert (packs_of_leaf(rig, LEAVES - 1), packs_of_leaf(rig, LEAVES - 2)) == (7, 8)
    assert rig.restored("disk") == volume.content()


@pytest.mark.slow
def test_a_full_read_spends_a_share_of_what_it_found_new(rig, monkeypatch):
    monkeypatch.setattr("blockhaul.engine.scan._UNIT_LEAVES", 4)
    last = 39  # beyond the units in flight, so the first leaf is done when it is planned
    volume = SparseVolume.numbered(128 * (last + 1))
    source = PlainSource(volume)
    for day in range(12):
        change(volume, [128 * last + day], b"day")
        rig.backup(source, ageing=0)
    change(volume, range(50), b"today")
    before = packs_of_leaf(rig, last)  # it varies with where the first backup's packs ended
    result = rig.backup(source)
    assert (result.bytes_new, result.bytes_renewed) == (50 * BLOCK, 5 * BLOCK)
    assert before - 5 < packs_of_leaf(rig, last) <= before - 3
    assert rig.restored("disk") == volume.content()


@pytest.mark.parametrize(("others", "options"), [(0, {}), (58, {"ageing": 0})])
@pytest.mark.slow
def test_nothing_is_stored_again_without_credit(rig, volume, others, options):
    source = TrackingSource(volume)
    scatter(rig, source, volume)
    touch_both(volume, others)
    assert rig.backup(source, **options).bytes_renewed == 0


@pytest.mark.parametrize("share", [-1, 1001, float("nan")])
def test_a_share_out_of_range_is_refused(rig, volume, share):
    with pytest.raises(UsageError, match="--ageing"):
        rig.backup(volume, ageing=share)

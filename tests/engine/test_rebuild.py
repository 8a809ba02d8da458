"""Repairs that replace a snapshot, and repairs that are cut short."""

import contextlib

import pytest

from blockhaul import Metrics, StoreError
from blockhaul.repository.marks import read_mark
from tests.support.repairs import (
    Scene,
    contents,
    repair,
)
from tests.support.rig import BLOCK
from tests.support.volumes import SparseVolume

WRITES = ("put", "delete")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def scene():
    return Scene()


def test_a_rebuilt_snapshot_keeps_its_pin_and_is_not_copied_again(scene):
    rig = scene.harmed("meta/", "deleted")
    old = rig.ids()
    rig.repo.pin(old[0])
    rebuilt = repair(rig, scene.copy).rebuilt
    assert [each.snapshot for each in rebuilt] == old[:2]
    assert rig.ids() == [*(each.replacement for each in rebuilt), old[2]]
    states = [read_mark(rig.inside(), each).state for each in [*rig.ids(), *old[:2]]]
    assert states == ["pinned", "kept", "kept", "forgotten", "forgotten"]
    assert {each.state for each in rig.repo.copy(scene.copy.repo).snapshots} == {"present"}


def test_the_metrics_count_the_upload_of_a_rebuild_once(scene):
    rig, metrics = scene.harmed("meta/", "deleted"), Metrics()
    result = rig.repo.repair(copy=scene.copy.repo, observer=metrics)
    samples = (sample for family in metrics.collect() for sample in family.samples)
    uploaded = next(each.value for each in samples if each.labels == {"kind": "uploaded"})
    assert result.rebuilt
    assert uploaded == result.bytes_uploaded > 0


def test_a_rebuild_reads_only_what_its_neighbour_lacks(rig):
    volume = SparseVolume.numbered(300)
    rig.backup(volume)
    (meta,), expected = rig.memory.names("meta/"), [volume.content()]
    for number in range(3):
        volume.write(b"changed", (200 + number) * BLOCK)
        rig.backup(volume)
        expected.append(volume.content())
    rig.memory.flip(meta, 20)  # the first leaf, which all four share
    volume.reads.clear()
    rig.store.log.clear()
    assert len(repair(rig, None, volume).rebuilt) == 4
    assert sum(read.length for read in volume.reads) == 3 * 128 * BLOCK  # hash, store, confirm
    assert [content for *_, content in contents(rig)] == expected


@pytest.mark.parametrize("when", ["before", "during"])
def test_no_snapshot_is_rebuilt_from_a_source_that_differs(scene, when):
    rig, volume = scene.harmed("meta/", "deleted"), scene.first.copy()

    def change(_):
        volume.write(b"changed", 0)

    change(0) if when == "before" else rig.store.once("after", "put", "leases/", change)
    result = repair(rig, None, volume)
    assert (result.ok, result.rebuilt, rig.ids()) == (False, (), scene.rig.ids())
    assert rig.memory.names("marks/") == []
    assert set(scene.own) & set(rig.memory.names("index/"))  # only it knows those blocks


@pytest.mark.parametrize("kind", ["data/", "meta/", "snapshots/"])
def test_a_repair_that_stops_at_any_write_is_finished_by_the_next(scene, kind):
    def stop(verb, name):
        writes.extend([name] * (verb in WRITES))
        if len(writes) > allowed:
            raise StoreError("gone")

    for allowed in range(100):
        rig, writes = scene.harmed(kind, "halved"), []
        rig.store.before = stop
        with contextlib.suppress(StoreError):
            repair(rig, scene.copy)
        if len(writes) <= allowed:
            break
        rig.store.before = lambda verb, name: None
        assert repair(rig, scene.copy).ok
        assert contents(rig) == scene.expected
    assert 3 < allowed < 99

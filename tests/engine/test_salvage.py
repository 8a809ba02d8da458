"""A salvage writes all that is readable, and zeros in just the ranges that it lists."""

import io
import random

import pytest

from blockhaul import DamageError, Extent, NoSnapshotError, StoreError
from blockhaul.engine.catalog import find_snapshot
from blockhaul.repository.checks import read_damage
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.packs import pack_name
from tests.support.prunes import HandPrune
from tests.support.rig import BLOCK, Rig, own_budget
from tests.support.volumes import PlainSource, SparseVolume, noise

COUNT = 300  # blocks, in three leaves
LEAF = 128 * BLOCK


def ref_of(rig, snapshot, level, number, member=0):
    repo = rig.inside()
    found = find_snapshot(repo, snapshot.id).record.members[member]
    return MapReader(NodeReader(repo), found).refs(level, [number])[number]


def spoil(rig, snapshot, level, number, member=0):
    ref = ref_of(rig, snapshot, level, number, member)
    rig.memory.flip(pack_name("meta" if level else "data", ref.pack), ref.offset + 20)
    return ref


def without(volume, *extents):
    expected = volume.copy()
    for extent in extents:
        expected.zero(*extent)
    return expected


def salvage(rig, snapshot, target, **options):
    return rig.repo.restore(snapshot, target, salvage=True, budget=own_budget(), **options)


def salvaged(rig, snapshot, kind, tmp_path):
    """The result, and the bytes of a target of some kind."""
    if kind == "stream":
        result = salvage(rig, snapshot, stream := io.BytesIO())
        return result, stream.getvalue()
    path = tmp_path / kind
    if kind == "existing":
        path.write_bytes(b"\xff" * snapshot.size)
    return salvage(rig, snapshot, path, overwrite=kind == "existing"), path.read_bytes()


@pytest.fixture
def volume():
    return SparseVolume.numbered(COUNT)


@pytest.fixture
def snapshot(rig, volume):
    return rig.backup(volume).snapshot


@pytest.mark.parametrize("kind", ["new", "existing", "stream"])
def test_lost_blocks_and_nodes_are_listed_and_hold_zeros(rig, volume, snapshot, kind, tmp_path):
    for level, number in [(0, 3), (0, 4), (0, 299), (1, 1)]:
        spoil(rig, snapshot, level, number)
    lost = (Extent(3 * BLOCK, 2 * BLOCK), Extent(LEAF, LEAF), Extent(299 * BLOCK, BLOCK))
    result, content = salvaged(rig, snapshot, kind, tmp_path)
    assert (result.lost, result.bytes_lost) == ({"disk": lost}, LEAF + 3 * BLOCK)
    assert content == without(volume, *lost).bytes()


@pytest.mark.parametrize("kind", ["new", "stream"])
def test_what_failed_its_check_is_not_left_in_a_block_stored_raw(rig, kind, tmp_path):
    data = noise(2 * BLOCK + 100)
    snapshot = rig.backup(SparseVolume.of(data)).snapshot
    spoil(rig, snapshot, 0, 0)
    spoil(rig, snapshot, 0, 2)
    result, content = salvaged(rig, snapshot, kind, tmp_path)
    assert result.lost == {"disk": (Extent(0, BLOCK), Extent(2 * BLOCK, 100))}
    assert content == bytes(BLOCK) + data[BLOCK : 2 * BLOCK] + bytes(100)


def test_a_sound_snapshot_loses_and_records_nothing(rig, volume, snapshot, tmp_path):
    result, content = salvaged(rig, snapshot, "new", tmp_path)
    assert (result.lost, content) == ({}, volume.bytes())
    assert not rig.memory.names("checks/")


def test_a_blob_is_lost_at_every_place_that_has_it(rig, tmp_path):
    snapshot = rig.backup(SparseVolume(4 * BLOCK, {0: b"a", BLOCK: b"b", 3 * BLOCK: b"a"})).snapshot
    spoil(rig, snapshot, 0, 0)
    result, _ = salvaged(rig, snapshot, "new", tmp_path)
    assert result.lost == {"disk": (Extent(0, BLOCK), Extent(3 * BLOCK, BLOCK))}


def test_a_lost_top_node_loses_the_whole_volume(rig, snapshot, tmp_path):
    spoil(rig, snapshot, 2, 0)
    result, content = salvaged(rig, snapshot, "existing", tmp_path)
    assert result.lost == {"disk": (Extent(0, snapshot.size),)}
    assert content == bytes(snapshot.size)


@pytest.mark.parametrize(("level", "number"), [(0, 5), (1, 0), (1, 2), (2, 0)])
def test_an_existing_range_that_hashes_right_is_not_lost(rig, volume, snapshot, level, number):
    spoil(rig, snapshot, level, number)
    target = volume.copy()
    assert salvage(rig, snapshot, target, overwrite=True).lost == {}
    assert target.changes == []


def test_of_two_lost_nodes_only_the_one_that_differs_is_zeroed(rig, volume, snapshot):
    spoil(rig, snapshot, 1, 0)
    spoil(rig, snapshot, 1, 1)
    target = volume.copy()
    target.write(b"stale", LEAF + BLOCK)
    assert salvage(rig, snapshot, target, overwrite=True).lost == {"disk": (Extent(LEAF, LEAF),)}
    assert target.content() == without(volume, Extent(LEAF, LEAF)).content()


def test_each_member_has_its_own_losses(rig, tmp_path):
    volumes = {name: SparseVolume.numbered(3, name.encode()) for name in "abc"}
    snapshot = rig.backup(PlainSource(volumes, attachments={"vm.xml": b"<vm/>"})).snapshot
    spoil(rig, snapshot, 1, 0, member=0)
    spoil(rig, snapshot, 0, 1, member=2)
    result = salvage(rig, snapshot, tmp_path / "vm")
    assert result.lost == {"a": (Extent(0, 3 * BLOCK),), "c": (Extent(BLOCK, BLOCK),)}
    assert (tmp_path / "vm/b").read_bytes() == volumes["b"].bytes()
    assert (tmp_path / "vm/vm.xml").read_bytes() == b"<vm/>"


def test_the_blobs_and_the_missing_packs_are_recorded(rig, volume, snapshot, tmp_path):
    volume.write(noise(2 * BLOCK), 0)
    with rig.new_objects("data/") as packs:
        later = rig.backup(volume).snapshot
    volume.write(b"newer", BLOCK)
    newest = rig.backup(volume).snapshot
    unread, sound = ref_of(rig, later, 0, 1), ref_of(rig, newest, 0, 8)
    bad = spoil(rig, newest, 0, 7)
    rig.memory.delete(*packs)
    result, _ = salvaged(rig, newest, "new", tmp_path)
    assert result.lost == {"disk": (Extent(0, BLOCK), Extent(7 * BLOCK, BLOCK))}
    damage = read_damage(rig.inside(), pytest.fail)
    assert [ref in damage for ref in (bad, unread, sound)] == [True, True, False]
    assert rig.restored(rig.backup(volume).snapshot) == volume.content()


def test_a_dry_run_lists_lost_nodes_and_changes_nothing(rig, snapshot):
    spoil(rig, snapshot, 1, 1)
    target = SparseVolume.numbered(COUNT, b"other")
    result = salvage(rig, snapshot, target, overwrite=True, dry_run=True)
    assert result.lost == {"disk": (Extent(LEAF, LEAF),)}
    assert (target.changes, rig.memory.names("checks/")) == ([], [])


@pytest.mark.parametrize("area", ["data/", "meta/"])
def test_an_outage_is_not_damage(rig, snapshot, area, tmp_path):
    def fail(name):
        raise StoreError("the store is down")

    rig.store.once("before", "get", area, fail)
    with pytest.raises(StoreError, match="down"):
        salvage(rig, snapshot, tmp_path / "new")
    assert not (tmp_path / "new").exists()
    assert not rig.memory.names("checks/")


def test_a_store_that_takes_no_record_does_not_hide_the_result(rig, snapshot, tmp_path):
    def fail(name):
        raise StoreError("denied")

    spoil(rig, snapshot, 0, 0)
    rig.store.once("before", "put", "checks/", fail)
    result, _ = salvaged(rig, snapshot, "new", tmp_path)
    assert result.lost
    assert "not recorded" in result.warnings[0]


def test_an_image_is_overwritten_with_a_warning_if_the_first_block_is_lost(rig, snapshot, tmp_path):
    (path := tmp_path / "image").write_bytes(b"QFI\xfb")
    spoil(rig, snapshot, 0, 0)
    result = salvage(rig, snapshot, path, overwrite=True)
    assert "first block is lost" in result.warnings[0]
    assert path.read_bytes()[: BLOCK + 6] == bytes(BLOCK) + b"page 1"


def test_a_plain_restore_points_to_salvage_and_repair(rig, snapshot):
    spoil(rig, snapshot, 0, 0)
    with pytest.raises(DamageError, match=r"blockhaul repair.*--salvage"):
        rig.streamed(snapshot)


@pytest.mark.parametrize("area", ["data/", "meta/"])
@pytest.mark.parametrize("how", ["restore", "salvage", "volume"])
def test_a_snapshot_that_is_pruned_meanwhile_is_no_damage(rig, snapshot, how, area, tmp_path):
    packs = rig.memory.names("data/") + rig.memory.names("meta/")
    prune = HandPrune(rig)
    rig.store.once("before", "get", area, lambda _: prune.whole(1, drop=[snapshot], packs=packs))

    def read():
        if how == "volume":
            rig.repo.volume(snapshot).read_into(memoryview(bytearray(10)), 0)
        else:
            rig.repo.restore(snapshot, tmp_path / "new", salvage=how == "salvage")

    with pytest.raises(NoSnapshotError, match="forgotten and pruned while"):
        read()
    assert not (tmp_path / "new").exists()
    assert not rig.memory.names("checks/")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_after_random_damage_every_byte_is_right_or_listed_and_zero(seed, tmp_path):
    rig, draw = Rig(), random.Random(seed)
    volume = SparseVolume.numbered(COUNT)
    for _ in range(5):
        for number in draw.sample(range(COUNT), 20):
            volume.write(draw.randbytes(200), number * BLOCK)
        snapshot = rig.backup(volume).snapshot
    for name in draw.sample(rig.memory.names("data/") + rig.memory.names("meta/"), 4):
        at = draw.randrange(len(rig.memory.objects[name]))
        match draw.randrange(3):
            case 0:
                rig.memory.flip(name, at)
            case 1:
                rig.memory.objects[name] = rig.memory.objects[name][:at]
            case 2:
                rig.memory.delete(name)
    losses = []
    for kind in ("new", "existing", "stream"):
        result, content = salvaged(rig, snapshot, kind, tmp_path)
        losses.append(result.lost)
        assert content == without(volume, *result.lost.get("disk", ())).bytes()
    assert losses[0] == losses[1] == losses[2]

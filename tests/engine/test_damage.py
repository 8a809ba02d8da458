import contextlib
import io

import pytest

from blockhaul import DamageError, Extent, NoSnapshotError, StoreError, WrongSecretError
from blockhaul.repository.compression import Compressor
from tests.support.repairs import HARMS
from tests.support.rig import BLOCK, Rig, new_secret
from tests.support.volumes import SparseVolume, TrackingSource, noise

each_harm = pytest.mark.parametrize(
    "harm", [pytest.param(harm, marks=[pytest.mark.slow] * (harm != "middle")) for harm in HARMS]
)


class Scene:
    """A tracked volume and a bystander, each with one object of every kind."""

    def __init__(self):
        self.rig = rig = Rig()
        text = b"words " * BLOCK
        self.volume = SparseVolume(300 * BLOCK, {0: noise(4 * BLOCK), 200 * BLOCK: text})
        self.source = TrackingSource(self.volume)
        with rig.new_objects() as self.own:
            self.snapshot = rig.backup(self.source).snapshot
        rig.backup(SparseVolume.of(noise(3 * BLOCK, 1)), "bystander")
        self.key = f"keys/{rig.repo.keys()[0].id}"
        rig.repo.add_key(new_secret())

    def harm(self, kind, harm):
        memory = self.rig.memory
        (name,) = [n for n in [*self.own, self.key, "config"] if n.startswith(kind)]
        others = [n for n in memory.names(kind) if n != name] or [self.key]
        HARMS[harm](memory, name, others[0])
        return name

    def check_that_no_restore_is_wrong(self, tmp_path):
        rig, expected = self.rig, self.volume.bytes()
        stream, dirty = io.BytesIO(), SparseVolume(len(expected), {BLOCK: b"dirt"})
        with contextlib.suppress(DamageError, NoSnapshotError):
            rig.repo.restore(self.snapshot, tmp_path / "out")
        assert [path.read_bytes() for path in tmp_path.iterdir()] in ([], [expected])
        with contextlib.suppress(DamageError, NoSnapshotError):
            rig.repo.restore(self.snapshot, stream)
            assert stream.tell() == len(expected)
        assert expected.startswith(stream.getvalue())
        with contextlib.suppress(DamageError, NoSnapshotError):
            rig.repo.restore(self.snapshot, dirty, overwrite=True)
            assert dirty.bytes() == expected
        written = dirty.bytes()
        assert all(
            written[e.offset : e.end] == expected[e.offset : e.end] for e in dirty.changes[1:]
        )

    def check_that_the_next_backups_are_whole(self):
        for name in ("disk", "disk", "clone"):
            snapshot = self.rig.backup(self.source, name).snapshot
            assert self.rig.restored(snapshot) == self.volume.content()
            assert self.rig.repo.verify(snapshot, read_data=True).problems == ()


@pytest.fixture
def scene():
    return Scene()


@each_harm
@pytest.mark.parametrize("kind", ["data/", "meta/"])
def test_damage_to_a_pack_is_found_never_restored_and_not_inherited(scene, tmp_path, kind, harm):
    name = scene.harm(kind, harm)
    scene.check_that_no_restore_is_wrong(tmp_path)
    for _ in range(2):
        with scene.rig.new_objects("checks/damage/") as records:
            result = scene.rig.repo.verify(read_data=True)
        assert any(name in problem for problem in result.problems)
        assert scene.snapshot.id in [each.snapshot for each in result.damaged]
    assert records == []  # what is known is not recorded again
    scene.check_that_the_next_backups_are_whole()


@each_harm
def test_damage_to_a_snapshot_is_found_and_does_not_stop_backups(scene, tmp_path, harm):
    scene.harm("snapshots/", harm)
    scene.check_that_no_restore_is_wrong(tmp_path)
    # Nothing tells a deleted snapshot from one that was never made.
    with pytest.raises(NoSnapshotError if harm == "deleted" else DamageError):
        scene.rig.repo.verify(scene.snapshot)
    damaged = [each.snapshot for each in scene.rig.repo.verify().damaged]
    assert (scene.snapshot.id in damaged) == (harm != "deleted")
    scene.check_that_the_next_backups_are_whole()


@each_harm
@pytest.mark.parametrize("kind", ["index/", "leases/"])
def test_damage_to_what_no_snapshot_needs_costs_no_data(scene, kind, harm):
    scene.harm(kind, harm)
    result = scene.rig.repo.verify(read_data=True)
    assert (result.ok, result.damaged) == (kind == "leases/" or harm == "deleted", ())
    assert scene.rig.restored(scene.snapshot) == scene.volume.content()
    scene.check_that_the_next_backups_are_whole()


@each_harm
@pytest.mark.parametrize("kind", ["config", "keys/"])
def test_damage_to_the_config_or_a_key_keeps_the_repository_shut(scene, kind, harm):
    scene.harm(kind, harm)
    looks_like_another_key = kind == "keys/" and harm in ("swapped", "deleted")
    with pytest.raises(WrongSecretError if looks_like_another_key else DamageError):
        Rig(like=scene.rig)
    if kind == "keys/":
        assert scene.rig.repo.verify().ok == (harm == "deleted")


@each_harm
def test_a_damaged_record_of_damage_is_written_again_by_the_next_verify(scene, harm):
    rig = scene.rig
    scene.harm("data/", "middle")
    rig.repo.verify(read_data=True)
    HARMS[harm](rig.memory, *rig.memory.names("checks/damage/"), *rig.memory.names("leases/")[:1])
    rig.repo.verify(read_data=True)
    assert rig.restored(rig.backup(scene.source).snapshot) == scene.volume.content()


def test_one_bad_block_is_named_and_only_it_is_stored_again(scene):
    rig = scene.rig
    rig.memory.flip(scene.own[0], 2 * BLOCK + 500)
    assert rig.repo.verify().ok
    (affected,) = rig.repo.verify(read_data=True).damaged
    assert affected.extents == (Extent(2 * BLOCK, BLOCK),)
    assert rig.repo.verify().damaged == (affected,)
    result = rig.backup(scene.volume, parent=scene.snapshot, changed=[])
    assert (result.tracking["disk"], result.bytes_new) == ("damage was found in the parent", BLOCK)
    assert rig.restored(result.snapshot) == scene.volume.content()
    again = rig.backup(scene.volume, parent=result.snapshot, changed=[])
    assert again.tracking == {"disk": "used"}
    assert rig.repo.verify(again.snapshot).ok


def test_a_bad_blob_that_is_no_longer_needed_is_reported_once(scene):
    scene.volume.zero(0, BLOCK)
    snapshot = scene.rig.backup(scene.source).snapshot
    scene.harm("data/", "sixth byte")
    results = [scene.rig.repo.verify(snapshot, read_data=True) for _ in range(2)]
    assert [(result.ok, result.damaged) for result in results] == [(False, ()), (True, ())]


def test_damage_elsewhere_does_not_cost_a_volume_its_tracking(scene):
    (other,) = set(scene.rig.memory.names("data/")) - set(scene.own)
    scene.rig.memory.delete(other)
    assert not scene.rig.repo.verify().ok
    assert scene.rig.backup(scene.source).tracking == {"disk": "used"}


def test_a_backup_that_meets_a_damaged_map_reads_everything(scene):
    scene.harm("meta/", "sixth byte")
    scene.volume.write(b"new", 0)
    result = scene.rig.backup(scene.source)
    assert result.tracking == {"disk": "the parent's map is damaged"}
    assert scene.rig.restored(result.snapshot) == scene.volume.content()


def test_two_blobs_that_trade_places_in_a_pack_are_not_restored(rig):
    rig.backup(SparseVolume.of(noise(2 * BLOCK)))
    (pack,), size = rig.memory.names("data/"), BLOCK + 29
    data = rig.memory.objects[pack]
    rig.memory.put(pack, data[size : 2 * size] + data[:size] + data[2 * size :])
    with pytest.raises(DamageError, match="swapped"):
        rig.streamed("disk")


def test_a_block_that_was_sealed_with_the_wrong_content_is_not_restored(rig, monkeypatch):
    real = Compressor.compress
    monkeypatch.setattr(
        Compressor,
        "compress",
        lambda self, data, *level: real(self, b"oops" if data == b"good" else data, *level),
    )
    rig.backup(SparseVolume.of(b"good"))
    with pytest.raises(DamageError, match="does not match its hash"):
        rig.streamed("disk")
    assert not rig.repo.verify(read_data=True).ok


def test_a_clone_does_not_take_a_bad_block_from_its_original(rig):
    volume = SparseVolume.of(noise(40 * BLOCK))
    rig.backup(volume)
    rig.memory.flip(*rig.memory.names("data/"), 30 * BLOCK)
    rig.repo.verify(read_data=True)
    assert rig.backup(volume, "clone").bytes_new == BLOCK
    assert rig.streamed("clone") == volume.bytes()


def test_a_damaged_newest_snapshot_is_not_passed_over_for_an_older_one(rig):
    old = rig.backup(SparseVolume.of(b"old")).snapshot
    rig.backup(SparseVolume.of(b"new"))
    rig.memory.flip(rig.memory.names("snapshots/")[0], 20)
    for spelling in ("disk", "latest", "disk@2200-01-01"):
        with pytest.raises(DamageError, match="unreadable"):
            rig.repo.find(spelling)
    errors = []
    assert (rig.repo.snapshots(on_damage=errors.append), len(errors)) == ([old], 1)


@pytest.mark.parametrize("area", ["data/", "meta/", "snapshots/", "index/"])
def test_a_store_that_cannot_be_asked_is_not_taken_for_damage(scene, area):
    def refuse(_):
        raise StoreError("access denied")

    scene.rig.store.once("before", "get", area, refuse)
    with pytest.raises(StoreError, match="access denied"):
        scene.rig.repo.verify(read_data=True)
    assert scene.rig.memory.names("checks/damage/") == []


def test_the_shares_of_a_verify_together_read_every_pack_once(scene):
    results = [scene.rig.repo.verify(read_data=f"{part}/3") for part in (1, 2, 3)]
    assert sum(result.packs_read for result in results) == results[0].packs == 4


def test_a_rescan_stores_again_what_the_parent_lost_though_nobody_verified(rig):
    volume = SparseVolume.numbered(300)
    rig.backup(volume)
    for name in rig.memory.names("data/"):
        del rig.memory.objects[name]
    result = rig.backup(volume, rescan=True)
    assert "is missing, so it is not reused" in result.warnings[0]
    assert rig.restored(result.snapshot) == volume.content()


def test_a_restore_that_meets_damage_keeps_the_next_backup_off_it(rig):
    volume = SparseVolume.numbered(50)
    rig.backup(volume)
    rig.memory.flip(rig.memory.names("data/")[0], 20)
    with pytest.raises(DamageError):
        rig.restored("disk")
    assert not rig.repo.verify().ok
    assert rig.restored(rig.backup(volume).snapshot) == volume.content()


def test_a_pack_that_was_put_back_verifies_again(rig):
    rig.backup(SparseVolume.numbered(50))
    name = rig.memory.names("data/")[0]
    rig.memory.flip(name, 20)
    assert not rig.repo.verify(read_data=True).ok
    rig.memory.flip(name, 20)
    assert rig.repo.verify().ok


def test_the_loss_of_every_snapshot_is_remarked_on(rig):
    assert rig.repo.verify().warnings == ()
    rig.backup(SparseVolume.numbered(5))
    del rig.memory.objects[rig.memory.names("snapshots/")[0]]
    assert "data but no snapshot" in rig.repo.verify().warnings[0]


def test_a_restore_that_fails_has_not_cut_its_target(rig, tmp_path):
    rig.backup(SparseVolume.numbered(5))
    del rig.memory.objects[rig.memory.names("meta/")[0]]
    (tmp_path / "target").write_bytes(noise(9 * BLOCK))
    with pytest.raises(DamageError):
        rig.repo.restore("disk", tmp_path / "target", overwrite=True)
    assert (tmp_path / "target").read_bytes() == noise(9 * BLOCK)

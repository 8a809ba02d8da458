"""A snapshot under an overlay, and committing that."""

import contextlib
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockhaul import DamageError, NewerFormatError, NoSnapshotError, UsageError, VolumeError
from blockhaul.export import grains
from blockhaul.runtime.buffers import GIB, MIB
from blockhaul.runtime.errors import DeniedError
from tests.export.disks import Heard, by_extents, read, write
from tests.support.rig import BLOCK, Rig, own_budget
from tests.support.volumes import PlainSource, SparseVolume, TrackingSource, noise

CONTENT = noise(6 * BLOCK) + bytes(4 * BLOCK) + noise(BLOCK + 100, 1)


@pytest.fixture
def rig(tmp_path):
    rig = Rig()
    rig.model, rig.overlay = SparseVolume.of(CONTENT), tmp_path / "overlay"
    rig.snapshot = rig.backup(rig.model).snapshot
    rig.disk = lambda name="disk", **options: rig.repo.disk(name, overlay=rig.overlay, **options)
    rig.commit = lambda **options: rig.repo.commit(rig.overlay, budget=own_budget(), **options)
    return rig


def refusal(kind, opener):
    with pytest.raises(kind) as caught, opener:
        pass
    return str(caught.value)


def test_any_changes_last_across_restarts_and_reach_each_commit(rig, monkeypatch):
    rng, size = random.Random(0), len(CONTENT)
    for boot in range(3):
        monkeypatch.setattr(grains, "boot_id", lambda boot=boot: b"%d" % boot)
        with rig.disk() as opened:
            assert (opened.resumed, opened.snapshot) == (boot > 0, rig.snapshot)
            for step in range(15):
                offset = rng.randrange(size) & rng.choice([~0, ~511, ~4095])
                length = min(rng.choice([0, 1, 512, 4096, 9000, BLOCK]), size - offset)
                if step % 3:
                    write(offset, noise(length, step), opened.disk, rig.model)
                else:
                    opened.disk.zero(offset, length)
                    rig.model.zero(offset, length)
                assert read(opened.disk) == by_extents(opened.disk) == rig.model.bytes()
            write(size - 1, b"%d" % boot, opened.disk, rig.model)
        committed = rig.commit().snapshot
        assert committed.parent == rig.snapshot.id
        assert committed.members[0].root == rig.backup(rig.model, "full").snapshot.members[0].root
    assert rig.streamed(rig.snapshot) == CONTENT
    assert rig.repo.verify(read_data=True).ok


def test_whole_grains_are_written_without_asking_the_store(rig):
    with rig.disk() as opened:
        rig.store.log.clear()
        write(4096, noise(8192), opened.disk)
        opened.disk.zero(BLOCK, 4096)
        assert read(opened.disk, 4096, 8192) == noise(8192)
        assert not rig.store.log


def test_writers_within_one_grain_lose_nothing(rig):
    def sector(number):
        write(512 * number, b"%512d" % number, opened.disk)

    with rig.disk() as opened, ThreadPoolExecutor(8) as threads:
        list(threads.map(sector, range(128)))
        assert read(opened.disk, 0, 128 * 512) == b"".join(b"%512d" % n for n in range(128))


def test_a_flush_syncs_the_data_and_then_the_map(rig, monkeypatch):
    def sync(fd):
        synced.append(os.path.basename(os.readlink(f"/proc/self/fd/{fd}")))

    with rig.disk() as opened:
        synced = []
        monkeypatch.setattr(os, "fdatasync", sync)
        write(0, b"new", opened.disk)
        opened.disk.flush()
        assert synced == ["overlay.data", "overlay.map"]


def test_a_commit_to_a_tebibyte_costs_what_was_written(rig):
    volume = SparseVolume(1024 * GIB, {n * 8 * GIB: noise(BLOCK, n) for n in range(128)})
    rig.backup(volume, "huge")
    with rig.disk("huge") as opened:
        write(8 * GIB + 10, b"part of a block", opened.disk, volume)
        write(128 * MIB - BLOCK, noise(2 * BLOCK, 999), opened.disk, volume)  # two pages of the map
        for each in (opened.disk, volume):
            each.zero(16 * GIB, 9 * GIB)
    assert sum(path.stat().st_blocks * 512 for path in rig.overlay.iterdir()) < MIB
    rig.store.log.clear()
    result = rig.commit(name="rescued", tags=["live"])
    assert (result.bytes_read, result.tracking) == (3 * BLOCK, {"disk": "used"})
    assert len(rig.store.requests("get", "data/")) == 1
    assert len(rig.store.log) < 50
    assert (result.snapshot.name, result.snapshot.tags) == ("rescued", ("live",))
    assert rig.restored("rescued") == volume.content()


def test_a_machines_overlays_make_one_snapshot_with_its_other_members(rig, tmp_path):
    volumes = {name: SparseVolume.of(noise(4 * BLOCK, ord(name))) for name in "abc"}
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/file").write_text("kept")
    sources = [PlainSource(volumes, "vm", {"domain.xml": b"<domain/>"}), tmp_path / "tree"]
    before = rig.repo.backup(sources, name="vm", budget=own_budget()).snapshot
    for name in "ac":
        with rig.repo.disk("vm", member=name, overlay=tmp_path / name) as opened:
            write(BLOCK, name.encode(), opened.disk, volumes[name])
    result = rig.repo.commit([tmp_path / "a", tmp_path / "c"], budget=own_budget())
    assert (result.bytes_read, result.warnings) == (2 * BLOCK + len("kept"), ())
    assert result.snapshot.attachments == ("domain.xml",)
    assert result.snapshot.members[3] == before.members[3]
    for name, volume in volumes.items():
        assert rig.restored("vm", name) == volume.content()


def test_members_that_shared_a_name_are_not_mixed_up(rig):
    volumes = [SparseVolume.of(noise(2 * BLOCK, seed)) for seed in (2, 3)]
    sources = [PlainSource(volume, f"source {n}") for n, volume in enumerate(volumes)]
    rig.repo.backup(sources, name="twins", budget=own_budget())
    with rig.disk("twins", member="disk.2") as opened:
        write(0, b"second", opened.disk, volumes[1])
    assert rig.commit().bytes_read == BLOCK
    assert [rig.restored("twins", m) for m in ("disk", "disk.2")] == [v.content() for v in volumes]


def test_a_tracked_source_does_not_take_a_commit_for_its_own_state(rig):
    source = TrackingSource(rig.model)
    rig.backup(source)
    with rig.disk() as opened:
        write(0, b"only in the overlay", opened.disk)
    rig.commit()
    assert rig.backup(source).tracking != {"disk": "used"}
    assert rig.streamed("disk") == CONTENT


def test_a_commit_that_meets_damage_makes_no_snapshot(rig):
    with rig.disk() as opened:
        write(0, noise(4096, 7), opened.disk)
    rig.memory.flip(*rig.memory.names("data/"), 500)
    with pytest.raises(DamageError, match="repair"):
        rig.commit()
    assert rig.ids() == [rig.snapshot.id]


def test_an_overlay_stays_with_its_snapshot(rig):
    with rig.disk() as opened:
        write(0, b"mine", opened.disk, rig.model)
    newer = rig.backup(SparseVolume.of(noise(len(CONTENT), 9))).snapshot
    for spelling in ("disk", rig.snapshot.id[:8]):
        with rig.disk(spelling) as opened:
            assert read(opened.disk) == rig.model.bytes()
    assert rig.snapshot.id in refusal(UsageError, rig.disk(newer))
    assert "is for disk" in refusal(UsageError, rig.disk(restore_to=rig.overlay.parent / "out"))
    assert "another repository" in refusal(UsageError, Rig().repo.disk("disk", overlay=rig.overlay))


def test_a_newer_snapshot_gets_a_new_default_overlay_and_a_word_of_the_old(rig):
    with rig.repo.disk("disk", writable=True) as first:
        write(0, b"mine", first.disk)
    rig.backup(rig.model)
    with rig.repo.disk("disk", writable=True, observer=(heard := Heard())) as second:
        assert read(second.disk) == CONTENT
    assert str(first.overlay) in heard
    with rig.repo.disk(rig.snapshot, writable=True) as again:
        assert read(again.disk, 0, 4) == b"mine"


def test_a_forgotten_base_is_served_with_a_warning_until_it_is_pruned(rig):
    with rig.disk():
        rig.repo.forget(rig.snapshot)
    with rig.disk(observer=(heard := Heard())) as opened:
        assert read(opened.disk) == CONTENT
    assert "blockhaul pin" in heard
    rig.repo.prune(grace=0)
    assert "has been pruned" in refusal(NoSnapshotError, rig.disk())


def test_an_overlay_has_one_user_and_is_private(rig):
    with rig.disk():
        assert "in use" in refusal(VolumeError, rig.disk())
        with pytest.raises(VolumeError, match="in use"):
            rig.commit()
    assert not any(path.stat().st_mode & 0o077 for path in [rig.overlay, *rig.overlay.iterdir()])


@pytest.mark.parametrize(
    ("name", "content", "kind", "words"),
    [
        ("overlay.json", None, UsageError, "is not empty"),
        ("overlay.json", b"{", VolumeError, "is damaged"),
        ("overlay.json", b'{"format": 2}', NewerFormatError, "upgrade"),
        ("overlay.map", None, VolumeError, "No such file"),
        ("overlay.map", b"", VolumeError, "is damaged"),
        ("overlay.data", b"short", VolumeError, "is damaged"),
    ],
)
def test_a_broken_overlay_is_refused_and_left_alone(rig, name, content, kind, words):
    with rig.disk() as opened:
        write(0, b"mine", opened.disk)
    (rig.overlay / name).unlink()
    if content is not None:
        (rig.overlay / name).write_bytes(content)
    before = {path: path.read_bytes() for path in rig.overlay.iterdir()}
    assert words in refusal(kind, rig.disk())
    assert {path: path.read_bytes() for path in rig.overlay.iterdir()} == before


def test_a_start_that_failed_leaves_nothing_in_the_way(rig):
    assert "no snapshot fits" in refusal(NoSnapshotError, rig.disk("absent"))
    assert not rig.overlay.exists()
    rig.overlay.mkdir()
    (rig.overlay / "overlay.map").touch()
    with rig.disk() as opened:
        assert read(opened.disk) == CONTENT


def test_a_commit_is_right_after_an_interrupted_backup_of_that_name(rig):
    volume = SparseVolume.numbered(3 * 128)
    rig.backup(volume, "vm")
    with rig.disk("vm") as opened:
        write(BLOCK, b"mine", opened.disk, volume)

    def fail(name):
        raise DeniedError("the credentials have expired")

    rig.store.once(
        "after", "put", "snapshots/", lambda _: rig.store.once("before", "put", "", fail)
    )
    with pytest.raises(DeniedError):
        rig.backup(SparseVolume.numbered(3 * 128, b"other"), "vm", checkpoint_every=0)
    result = rig.commit()
    assert result.resumed
    assert rig.restored(result.snapshot) == volume.content()


def test_an_overlay_that_is_named_twice_is_committed_once(rig, tmp_path):
    with rig.disk() as opened:
        write(0, b"mine", opened.disk, rig.model)
    (tmp_path / "link").symlink_to(rig.overlay)
    result = rig.repo.commit([rig.overlay, tmp_path / "link"], budget=own_budget())
    assert rig.streamed(result.snapshot) == rig.model.bytes()


def test_a_write_after_the_end_reaches_no_other_file(rig, tmp_path):
    with rig.disk() as opened:
        pass
    with contextlib.ExitStack() as stack:
        for _ in range(16):  # they get the descriptors that the overlay had
            stack.enter_context((tmp_path / "bystander").open("wb"))
        with pytest.raises(VolumeError):
            write(0, noise(4096), opened.disk)
    assert (tmp_path / "bystander").read_bytes() == b""

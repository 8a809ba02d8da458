"""Serving a snapshot while it is restored."""

import contextlib
import random
import threading
import time

import pytest

from blockhaul import DamageError, NoSnapshotError, Repository, UsageError, VolumeError, open_disk
from blockhaul.export import grains, live_restore
from blockhaul.runtime.errors import TransientStoreError
from tests.export.disks import Heard, by_extents, read, write
from tests.support.devices import loop_device
from tests.support.qemu import qemu_img, until
from tests.support.rig import BLOCK, Rig, own_budget
from tests.support.volumes import SparseVolume, noise

CONTENT = noise(6 * BLOCK) + bytes(130 * BLOCK) + noise(2 * BLOCK + 512, 1)


@pytest.fixture
def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(live_restore, "_FIRST_PAUSE", 0.01)
    rig = Rig()
    rig.model, rig.target = SparseVolume.of(CONTENT), tmp_path / "target"
    rig.snapshot = rig.backup(rig.model).snapshot

    def disk(target=rig.target, **options):
        return rig.repo.disk("disk", restore_to=target, budget=own_budget(), **options)

    rig.disk = disk
    return rig


@contextlib.contextmanager
def copy_cut_off(rig, prefix=""):
    """The store fails for the copy, and answers the test's own thread and its read-ahead."""

    def refuse(verb, name):
        is_ours = threading.current_thread().name.startswith(("MainThread", "blockhaul-ahead"))
        if name.startswith(("data/", "meta/")) and name.startswith(prefix) and not is_ours:
            raise TransientStoreError("the link is down")

    rig.store.before = refuse
    yield
    rig.store.before = lambda verb, name: None


def change(disk, model, seed):
    rng = random.Random(seed)
    for step in range(12):
        offset, length = rng.randrange(9 * BLOCK), rng.choice([1, 512, 4096, BLOCK])
        if step % 3:
            write(offset, noise(length, seed + step), disk, model)
        else:
            disk.zero(offset, length)
            model.zero(offset, length)


@pytest.mark.parametrize("old", [None, b"\xff" * 1000, b"\xff" * (len(CONTENT) + 9)], ids=[0, 1, 2])
def test_the_target_ends_as_the_snapshot_with_the_clients_writes(rig, old):
    if old:
        rig.target.write_bytes(old)
    with contextlib.ExitStack() as stack:
        with copy_cut_off(rig):
            opened = stack.enter_context(rig.disk(overwrite=bool(old), observer=(heard := Heard())))
            change(opened.disk, rig.model, 0)
            until(lambda: "will try again" in heard)
            assert not opened.restore.is_done
            assert rig.target.stat().st_size == len(CONTENT)  # even if it is killed now
            assert read(opened.disk) == by_extents(opened.disk) == rig.model.bytes()
        change(opened.disk, rig.model, 1)
        assert opened.restore.wait(60)
        rig.store.log.clear()
        change(opened.disk, rig.model, 2)
        assert read(opened.disk) == rig.model.bytes()
        assert not rig.store.log
    assert rig.target.read_bytes() == rig.model.bytes()
    assert rig.target.stat().st_blocks * 512 < 20 * BLOCK


def test_a_write_that_overtakes_a_download_is_not_overwritten(rig):
    opening, downloaded = threading.Event(), []

    def overtake(name):
        opening.wait(60)
        write(BLOCK, noise(4096, 5), opened.disk, rig.model)
        downloaded.append(name)

    rig.store.once("after", "get", "data/", overtake)
    with rig.disk() as opened:
        opening.set()
        assert opened.restore.wait(60)
    assert downloaded
    assert rig.target.read_bytes() == rig.model.bytes()


def test_a_rerun_goes_on_and_clears_what_a_power_cut_left(rig, monkeypatch):
    with copy_cut_off(rig), rig.disk() as opened:
        write(0, noise(6 * BLOCK, 5), opened.disk, rig.model)
    (opened.overlay / "overlay.seal").unlink()  # only an orderly end leaves one
    with rig.target.open("r+b") as file:  # writes of which the map never heard
        for offset in (50 * BLOCK, 137 * BLOCK):
            file.seek(offset)
            file.write(b"unflushed")
    monkeypatch.setattr(grains, "boot_id", lambda: b"another")
    rig.memory.flip(*rig.memory.names("data/"), 500)  # in a block that it has no need of
    rig.backup(SparseVolume.of(b"a newer snapshot"))
    with rig.disk(overwrite=True) as opened:
        assert opened.resumed
        assert opened.restore.wait(60)
    assert rig.target.read_bytes() == rig.model.bytes()


def test_a_rerun_after_the_end_overwrites_nothing(rig):
    with rig.disk() as opened:
        assert opened.restore.wait(60)
    rig.target.write_bytes(later := noise(len(CONTENT), 8))
    with rig.disk(overwrite=True, observer=(heard := Heard())) as opened:
        assert opened.restore.wait(60)
        assert opened.restore.ended_earlier
        assert read(opened.disk) == later
    assert "to restore it anew" in heard


@pytest.mark.parametrize("kind", ["", pytest.param("qcow2:", marks=pytest.mark.slow)])
def test_a_rerun_never_cuts_a_target_that_has_grown(rig, kind):
    target, size = f"{kind}{rig.target}", 200 * BLOCK
    with copy_cut_off(rig), rig.disk(target):
        pass
    qemu_img("resize", "-f", kind[:-1] or "raw", rig.target, size)
    with open_disk(target, writable=True) as disk:
        write(size - 4, b"tail", disk)
    with rig.disk(target) as opened:
        assert opened.restore.wait(60)
        assert read(opened.disk) == CONTENT
    with pytest.raises(VolumeError, match="has grown"), rig.disk(target):
        pass
    with open_disk(target) as disk:
        assert read(disk, size - 4) == b"tail"


def test_a_rerun_refuses_an_unfinished_target_that_was_put_to_other_use(rig):
    with copy_cut_off(rig), rig.disk() as opened:
        write(0, noise(4096, 5), opened.disk)
    rig.backup(SparseVolume.of(other := noise(len(CONTENT), 8)), "other")
    rig.repo.restore("other", rig.target, overwrite=True)
    for _ in range(2):
        with pytest.raises(VolumeError, match="mix two disks"), rig.disk(overwrite=True):
            pass
    assert rig.target.read_bytes() == other


def test_a_crash_after_a_rerun_is_not_taken_for_a_change_by_others(rig):
    with copy_cut_off(rig):
        with rig.disk():
            pass
        with contextlib.suppress(SystemExit), rig.disk() as opened:
            write(0, noise(4096, 5), opened.disk, rig.model)
            raise SystemExit
    with rig.disk() as opened:
        assert opened.restore.wait(60)
    assert rig.target.read_bytes() == rig.model.bytes()


def test_a_rerun_refuses_another_device_of_the_same_name(rig, tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(b"\1" * len(CONTENT))
    with loop_device(tmp_path / "a") as first, loop_device(tmp_path / "b") as second:
        rig.target.symlink_to(first)
        with copy_cut_off(rig), contextlib.suppress(SystemExit), rig.disk(overwrite=True):
            raise SystemExit
        (other := tmp_path / "other").symlink_to(second)
        other.replace(rig.target)
        with pytest.raises(VolumeError, match="is not the volume"), rig.disk(overwrite=True):
            pass
        other.symlink_to(first)
        other.replace(rig.target)
        with rig.disk() as opened:
            assert opened.restore.wait(60)
    assert [(tmp_path / name).read_bytes() for name in "ab"] == [CONTENT, b"\1" * len(CONTENT)]


@pytest.mark.parametrize("fate", ["removed", "cut", "replaced"])
def test_a_rerun_refuses_a_target_that_is_not_the_one_it_began(rig, fate):
    with copy_cut_off(rig), rig.disk() as opened:
        has_id = '"target_id": null' not in (opened.overlay / "overlay.json").read_text()
    if fate == "replaced" and not has_id:
        pytest.skip("the filesystem does not tell one file from the next")
    if fate != "cut":
        rig.target.unlink()
    if fate != "removed":
        rig.target.write_bytes(b"\1" * (len(CONTENT) - (fate == "cut")))
    with pytest.raises(VolumeError, match="start anew"), rig.disk(overwrite=True):
        pass
    assert not rig.target.exists() or set(rig.target.read_bytes()) == {1}


@pytest.mark.parametrize(("area", "offset"), [("data/", 500), ("meta/", 50)])
def test_the_copy_goes_on_past_damage_and_ends_once_that_is_healed(rig, area, offset):
    [pack] = rig.memory.names(area)
    rig.memory.flip(pack, offset)  # in the first block, or the first leaf
    with rig.disk() as opened:
        assert isinstance(until(lambda: opened.restore.error), DamageError)
        assert not opened.restore.is_done
        assert rig.target.read_bytes()[128 * BLOCK :] == CONTENT[128 * BLOCK :]
        with pytest.raises(DamageError):
            read(opened.disk, 0, 1)
        rig.memory.flip(pack, offset)
        assert opened.restore.wait(60)
    assert rig.target.read_bytes() == CONTENT


def test_a_prune_ends_the_copy_and_the_disk_keeps_what_it_has(rig):
    with contextlib.ExitStack() as stack:
        with copy_cut_off(rig, "data/"):
            opened = stack.enter_context(rig.disk())
            write(0, noise(4096, 5), opened.disk)
            rig.repo.forget(rig.snapshot)
            Repository.open(rig.memory, rig.secret).prune(grace=0)
        assert not opened.restore.wait(60)
        assert isinstance(opened.restore.error, NoSnapshotError)
        assert read(opened.disk, 0, 4096) == noise(4096, 5)


def test_targets_are_refused_as_a_restore_refuses_them(rig, tmp_path):
    rig.target.write_bytes(b"QFI\xfb")
    for target, options, kind, words in [
        (rig.target, {}, VolumeError, "--overwrite"),
        (rig.target, {"overwrite": True}, VolumeError, "is a qcow2 image"),
        (tmp_path, {}, VolumeError, "no file or block device"),
        ("-", {}, UsageError, "no kind of volume"),
        ("ebs:new", {}, UsageError, "cannot be served"),
    ]:
        with pytest.raises(kind, match=words), rig.disk(target, **options):
            pass
    assert rig.target.read_bytes() == b"QFI\xfb"
    with rig.disk(tmp_path / "new") as opened, pytest.raises(VolumeError, match="locked"):
        rig.repo.restore("disk", tmp_path / "new", overwrite=True)
    with pytest.raises(UsageError, match="live restore"):
        rig.repo.commit(opened.overlay)


@pytest.mark.slow
def test_a_qcow2_is_filled_across_a_restart(rig, tmp_path):
    qemu_img("--version")
    with copy_cut_off(rig), rig.disk(f"qcow2:{rig.target}") as opened:
        change(opened.disk, rig.model, 0)
    with rig.disk(f"qcow2:{rig.target}") as opened:
        assert opened.restore.wait(60)
        assert by_extents(opened.disk) == rig.model.bytes()
    qemu_img("convert", "-f", "qcow2", rig.target, tmp_path / "raw")
    assert (tmp_path / "raw").read_bytes() == rig.model.bytes()


def test_while_a_client_waits_for_the_store_the_copy_keeps_to_one_request(rig):
    rig.backup(SparseVolume.numbered(800))  # four requests
    waiting, answered, released, copying = (*(threading.Event() for _ in range(3)), [])

    def hold(verb, name):
        if threading.current_thread().name == "client":
            if name.startswith("data/"):
                waiting.set()
                answered.wait(60)
        elif name.startswith("meta/"):
            waiting.wait(60)
        elif name.startswith("data/"):
            copying.append(name)
            released.wait(60)

    rig.store.before = hold
    with rig.disk() as opened:
        client = threading.Thread(target=read, args=(opened.disk, 0, 1), name="client")
        client.start()
        until(lambda: copying)
        time.sleep(0.15)
        meanwhile = len(copying)
        answered.set()
        client.join()
        until(lambda: len(copying) == 4)
        released.set()
        assert opened.restore.wait(60)
    assert meanwhile == 1


def test_a_client_is_served_while_every_download_of_the_copy_hangs(rig):
    hanging, released = threading.Event(), threading.Event()

    def hang(verb, name):
        if name.startswith("data/") and threading.current_thread() is not threading.main_thread():
            hanging.set()
            released.wait(60)

    rig.store.before = hang
    with rig.disk() as opened:
        assert hanging.wait(60)
        write(10, b"mine", opened.disk, rig.model)
        assert read(opened.disk, 0, 6 * BLOCK) == rig.model.bytes()[: 6 * BLOCK]
        assert not opened.restore.is_done
        released.set()

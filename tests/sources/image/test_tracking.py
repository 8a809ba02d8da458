"""What a bitmap cannot see. Each change is too small for the spot check to be relied on."""

import shutil
import subprocess
import threading

import pytest

from blockhaul import Observer, VolumeError
from blockhaul.runtime.buffers import GIB, KIB, MIB
from blockhaul.volumes.nbd.volume import NbdVolume
from blockhaul.volumes.qemu.image_file import Image
from tests.sources.contract import BLOCK, SPOT_CHECK, Mirrored, Site, tracking
from tests.sources.image.images import Qcow2, content_of, qemu
from tests.support.volumes import SparseVolume, noise

pytestmark = pytest.mark.slow


def filled(disk):
    volume = Mirrored(disk)
    volume.write(noise(5 * MIB), MIB)
    return volume


@pytest.fixture
def volume(tmp_path):
    return filled(Qcow2(tmp_path / "disk.qcow2"))


def backup(site, volume):
    """What the image holds is for qemu-img to say."""
    volume.model = SparseVolume.of(content_of(volume.disk.path))
    return site.backup(volume)


def assert_starts_over(site, volume, reason):
    result = backup(site, volume)
    assert reason in tracking(result)
    assert result.warnings == (f"reading all of disk.qcow2, because {tracking(result)}",)
    assert tracking(backup(site, volume)) == "used"
    assert len(volume.disk.leftovers()) == 2


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ("--remove", None, "not in the image"),
        ("--disable", None, "disabled"),
        ("--remove", "--add", "made anew"),
        (None, "--clear", "cleared"),
    ],
)
def test_a_bitmap_that_was_meddled_with_is_not_used(site, volume, before, after, reason):
    site.backup(volume)
    name, _ = volume.disk.leftovers()
    if before:
        volume.disk.bitmap(before, name)
    volume.write(noise(KIB), 9 * MIB)
    if after:
        volume.disk.bitmap(after, name)
    assert_starts_over(site, volume, reason)


@pytest.mark.parametrize(("action", "reason"), [("--remove", "not in"), ("--enable", "enabled")])
def test_a_ruler_that_was_meddled_with_is_not_used(site, volume, action, reason):
    site.backup(volume)
    volume.disk.bitmap(action, volume.disk.leftovers()[1])
    assert_starts_over(site, volume, reason)


def crash(disk):
    command = ["qemu-io", "-f", "qcow2", "-c", "write 9M 64k", "-c", "flush", "-c", "sigraise 9"]
    assert subprocess.run([*command, disk.path], capture_output=True).returncode == -9


def test_a_bitmap_that_a_crash_left_in_use_is_replaced(site, volume):
    site.backup(volume)
    crash(volume.disk)
    assert_starts_over(site, volume, "inconsistent")


def test_a_rollback_after_a_crash_compares_all_and_can_still_resize(site, volume):
    wanted = site.backup(volume).snapshot
    volume.disk.resize(20 * MIB)
    crash(volume.disk)
    assert tracking(site.repo.restore(wanted, volume.disk.locator, overwrite=True)) != "used"
    assert content_of(volume.disk.path) == volume.model.bytes()


def test_a_recreated_image_is_read_in_full(site, volume):
    site.backup(volume)
    name, ruler = volume.disk.leftovers()
    filled(Qcow2(volume.disk.path)).write(noise(KIB), 2 * MIB)
    for action, each in [("--add", name), ("--add", ruler), ("--disable", ruler)]:
        volume.disk.bitmap(action, each)
    assert_starts_over(site, volume, "made anew")


def test_an_older_copy_put_back_is_read_in_full(site, volume, tmp_path):
    site.backup(volume)
    shutil.copy(volume.disk.path, tmp_path / "copy")
    volume.write(noise(KIB), 2 * MIB)
    site.backup(volume)
    shutil.copy(tmp_path / "copy", volume.disk.path)
    assert_starts_over(site, volume, "not in the image")


def test_a_copy_carries_its_own_changes_with_it(site, volume, tmp_path):
    site.backup(volume)
    volume.write(noise(KIB), 2 * MIB)
    shutil.copy(volume.disk.path, tmp_path / "copy")
    volume.write(noise(KIB), 3 * MIB)
    (tmp_path / "copy").replace(volume.disk.path)
    assert tracking(backup(site, volume)) == "used"


def test_an_image_with_internal_snapshots_is_freed_of_our_bitmaps(site, volume):
    site.backup(volume)
    qemu("img", "snapshot", "-c", "s", volume.disk.path)
    volume.write(noise(KIB), 2 * MIB)
    # This is why no snapshot can be made, applied and deleted unseen between two backups.
    with pytest.raises(AssertionError, match="has active dirty bitmaps"):
        qemu("img", "snapshot", "-a", "s", volume.disk.path)
    assert "has internal snapshots" in tracking(site.backup(volume))
    for action in ("-a", "-d"):
        qemu("img", "snapshot", action, "s", volume.disk.path)
    assert_starts_over(site, volume, "started no bitmap")


@pytest.mark.parametrize("cut", [3 * MIB, 3 * MIB + 512])
@pytest.mark.parametrize("preallocation", ["off", "full"])
def test_a_cut_is_found_under_later_writes_and_stale_bytes(site, volume, cut, preallocation):
    site.backup(volume)
    volume.disk.resize(cut)
    volume.disk.resize(16 * MIB, f"--preallocation={preallocation}")
    for offset in (5 * MIB, 16 * MIB - KIB):
        volume.disk.write(noise(KIB), offset)
    assert tracking(backup(site, volume)) == "used"


def test_a_cut_that_is_smaller_than_a_bit_is_not_missed(site, tmp_path):
    volume = filled(Qcow2(tmp_path / "disk.qcow2", "-o", "cluster_size=512"))
    volume.write(noise(KIB), 16 * MIB - KIB)
    site.backup(volume)
    for size in (16 * MIB - 512, 16 * MIB):
        volume.resize(size)
    assert tracking(site.backup(volume)) == "used"


def test_a_write_to_a_large_cluster_that_was_then_cut_in_two_is_not_missed(site, tmp_path):
    volume = filled(Qcow2(tmp_path / "disk.qcow2", "-o", "cluster_size=2M"))
    site.backup(volume)
    volume.write(noise(KIB), 5 * MIB)
    for size in (4 * MIB + BLOCK, 16 * MIB):
        volume.disk.resize(size)
    assert tracking(backup(site, volume)) == "used"


class TestBackingFiles:
    @pytest.fixture
    def base(self, tmp_path):
        return filled(Qcow2(tmp_path / "base.qcow2")).disk

    @pytest.fixture
    def volume(self, site, base, tmp_path):
        Qcow2(tmp_path / "middle.qcow2", "-b", "base.qcow2", "-F", "qcow2")
        volume = Mirrored(Qcow2(tmp_path / "disk.qcow2", "-b", "middle.qcow2", "-F", "qcow2"))
        volume.write(noise(4 * KIB), 5 * MIB)
        assert backup(site, volume).bytes_read == 5 * MIB
        return volume

    def test_changes_to_the_top_are_tracked_and_a_cut_hides_the_base(self, site, volume, base):
        volume.write(noise(KIB), 2 * MIB)
        volume.zero(3 * MIB, MIB, "discard")
        for size in (4 * MIB + 512, 16 * MIB):
            volume.resize(size)
        assert tracking(site.backup(volume)) == "used"
        assert not base.leftovers()

    def test_a_write_to_the_base_is_not_missed(self, site, volume, base):
        base.write(noise(KIB, 1), 2 * MIB)
        assert_starts_over(site, volume, "backing file")

    @pytest.mark.parametrize(
        "how", [["-u", "-b", "other", "-F", "raw"], ["-u", "-b", ""], ["-b", ""]]
    )
    def test_a_rebase_is_not_missed(self, site, volume, tmp_path, how):
        (tmp_path / "other").write_bytes(noise(MIB))
        qemu("img", "rebase", *how, volume.disk.path)
        assert_starts_over(site, volume, "backing file")

    def test_a_commit_is_not_missed(self, site, volume):
        qemu("img", "commit", volume.disk.path)
        assert_starts_over(site, volume, "backing file")

    def test_a_change_to_the_base_during_a_backup_fails_it(self, site, volume, base):
        site.store.once("before", "put", "leases/", lambda _: base.path.touch())
        with pytest.raises(VolumeError, match="changed while it was read"):
            site.backup(volume)
        site.backup(volume)

    def test_a_rollback_writes_zeros_over_the_base_and_leaves_it_alone(self, site, volume, base):
        volume.zero(MIB, MIB)
        wanted, before = site.backup(volume).snapshot, base.path.read_bytes()
        volume.disk.write(noise(MIB), MIB)
        assert tracking(site.repo.restore(wanted, volume.disk.locator, overwrite=True)) == "used"
        assert content_of(volume.disk.path) == volume.model.bytes()
        assert base.path.read_bytes() == before

    def test_a_base_that_is_no_file_is_never_trusted(self, site, volume):
        qemu(
            "img",
            "rebase",
            "-u",
            "-b",
            'json:{"file":{"driver":"null-co","read-zeroes":true}}',
            "-F",
            "raw",
            volume.disk.path,
        )
        backup(site, volume)
        assert "cannot be seen" in tracking(backup(site, volume))


def test_an_external_data_file_is_never_trusted(site, tmp_path):
    options = f"data_file={tmp_path}/data,data_file_raw=on"
    volume = filled(Qcow2(tmp_path / "disk.qcow2", "-o", options))
    site.backup(volume)
    with open(tmp_path / "data", "r+b") as data:
        data.write(b"behind its back")
    assert "cannot be seen" in tracking(backup(site, volume))


@pytest.mark.parametrize("reason", ["version 2", "read-only"])
def test_an_image_that_can_hold_no_bitmap_is_left_untouched(site, tmp_path, reason):
    compat = "compat=0.10" if reason == "version 2" else "compat=1.1"
    volume = filled(Qcow2(tmp_path / "disk.qcow2", "-o", compat))
    volume.disk.path.chmod(0o444 if reason == "read-only" else 0o644)
    before = volume.disk.path.read_bytes()
    assert site.backup(volume).warnings == ()
    assert reason in tracking(site.backup(volume))
    assert volume.disk.path.read_bytes() == before


def test_an_image_that_another_program_reads_is_still_backed_up(site, servers, volume):
    site.backup(volume)
    volume.write(noise(KIB), 2 * MIB)
    with servers:
        servers.qemu_nbd("-r", "-f", "qcow2", volume.disk.path)
        result = site.backup(volume)
    assert tracking(result) == "used"
    assert "the next backup will read all" in result.warnings[0]
    assert_starts_over(site, volume, "started no bitmap")


@pytest.mark.parametrize("step", ["add_bitmap", "serve", "remove_bitmap"])
def test_a_write_between_our_steps_is_not_lost(site, volume, monkeypatch, step):
    site.backup(volume)
    original = getattr(Image, step)

    def write_first(*arguments):
        volume.write(noise(KIB), 2 * MIB)
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Image, step, write_first)
        result = site.repo.backup(volume.disk.locator)
    is_included = site.repo.verify(result.snapshot, against=volume.disk.locator).ok
    assert (tracking(result), is_included) == ("used", step != "remove_bitmap")
    assert tracking(site.backup(volume)) == "used"


def test_two_repositories_at_the_same_moment_take_turns(site, volume, tmp_path):
    class Waiting(Observer):
        def warning(self, message):
            waits.set()

    other, waits = Site(tmp_path / "other"), threading.Event()
    second = threading.Thread(
        target=other.repo.backup, args=[volume.disk.locator], kwargs={"observer": Waiting()}
    )
    site.store.once("before", "put", "snapshots/", lambda _: (second.start(), waits.wait(60)))
    site.backup(volume)
    second.join()
    assert waits.is_set()
    assert [tracking(each.backup(volume)) for each in (site, other)] == ["used", "used"]


def test_the_bitmaps_of_other_programs_are_left_alone(site, volume):
    volume.disk.bitmap("--add", "blockhaul-like")
    site.backup(volume)
    site.repo.untrack(volume.disk.locator)
    assert volume.disk.leftovers() == ["blockhaul-like"]


def test_an_incremental_of_a_thin_terabyte_reads_its_change(site, tmp_path, monkeypatch):
    disk = Qcow2(tmp_path / "disk.qcow2", size=1024 * GIB)
    disk.write(noise(8 * MIB), 5 * GIB - 4 * MIB)
    site.repo.backup(disk.locator)
    disk.write(noise(2 * BLOCK, 1), 700 * GIB - BLOCK)
    reads, read_into = [], NbdVolume.read_into
    monkeypatch.setattr(
        NbdVolume, "read_into", lambda v, b, at: reads.append(len(b)) or read_into(v, b, at)
    )
    result = site.repo.backup(disk.locator)
    assert (tracking(result), result.bytes_new) == ("used", 2 * BLOCK)
    assert sum(reads) <= 2 * BLOCK + SPOT_CHECK
    assert site.repo.verify(result.snapshot, against=disk.locator).ok

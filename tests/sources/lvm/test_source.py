"""What LVM's users do to a volume between its backups."""

import json
import os
import shutil

import pytest

from blockhaul import BlockhaulError, UntrackedError, VolumeError, open_source
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.volumes.locator import find_sources
from blockhaul.volumes.lvm import thin
from blockhaul.volumes.source import Request
from tests.sources.contract import BLOCK, tracking
from tests.sources.lvm.rig import CHUNK, IN_GUEST, VG, Pool, ThinDisk, lvs, sh
from tests.support.devices import mounted
from tests.support.volumes import noise

pytestmark = IN_GUEST


def base_of(disk):
    (name,) = disk.leftovers()
    return f"{VG}/{name}"


def test_a_volume_that_grew_back_is_saved_with_the_old_data_that_shows_again(site, volume):
    disk = volume.disk
    volume.write(noise(MIB, 1), 14 * MIB)
    site.backup(volume)
    disk.resize(12 * MIB, discard=False)
    assert tracking(site.backup(disk.as_it_reads())) == "used"
    disk.resize(20 * MIB)
    assert disk.read(14 * MIB, MIB) == noise(MIB, 1)
    assert tracking(site.backup(disk.as_it_reads())) == "used"


def test_an_external_origin_shows_through_holes_and_discards(site, pool):
    sh("lvcreate", "-n", "golden", "-L", "4m", VG)
    ThinDisk("golden").write(noise(4 * MIB), 0)
    sh("lvchange", "-an", "-pr", f"{VG}/golden")
    sh("lvcreate", "-s", "-n", "clone", "--thinpool", pool.label, f"{VG}/golden")
    disk = ThinDisk("clone")
    disk.resize(16 * MIB)
    disk.write(bytes(MIB), MIB)
    first = site.backup(wanted := disk.as_it_reads())
    assert first.bytes_read == 4 * MIB
    disk.discard(MIB, MIB)
    assert disk.read(0, 4 * MIB) == noise(4 * MIB)
    assert tracking(site.backup(disk.as_it_reads())) == "used"
    assert tracking(site.repo.restore(first.snapshot, disk.locator, overwrite=True)) == "used"
    assert disk.read() == wanted.model.bytes()


def test_a_base_that_was_recreated_under_its_name_and_thin_id_is_not_used(site, volume):
    site.backup(volume)
    base = base_of(volume.disk)
    thin_id = lvs("thin_id", base)
    volume.write(noise(BLOCK, 1), 3 * MIB)
    sh("lvremove", "-y", base)
    sh("lvcreate", "-s", "-pr", "-n", base, "--addtag", "blockhaul.of=vm-1", volume.disk.label)
    assert lvs("thin_id", base) == thin_id
    result = site.backup(volume)
    assert tracking(result) == "the thin snapshot of the last backup is gone"
    assert base_of(volume.disk) != base


def test_a_base_whose_thin_id_goes_to_another_during_a_backup_is_not_used(
    site, volume, pool, monkeypatch
):
    def replace_base(version):
        sh("lvremove", "-y", base)
        pool.message(f"create_snap {thin_id} {lvs('thin_id', volume.disk.label)[0]}")

    site.backup(volume)
    base = base_of(volume.disk)
    (thin_id,) = lvs("thin_id", base)
    volume.write(noise(BLOCK, 1), 3 * MIB)
    monkeypatch.setattr(thin, "check_version", replace_base)
    try:
        assert tracking(site.backup(volume)) == "the thin snapshot of the last backup is gone"
    finally:
        pool.message(f"delete {thin_id}")


def test_a_base_that_was_made_writable_is_not_used(site, volume):
    site.backup(volume)
    base = base_of(volume.disk)
    sh("lvchange", "-prw", base)
    assert tracking(site.backup(volume)) == f"the thin snapshot {base} has been changed"


def test_a_recreated_volume_is_read_whole_and_its_old_snapshot_goes(site, volume, pool):
    site.backup(volume)
    sh("lvremove", "-y", volume.disk.label)
    disk = pool.create("vm-1")
    disk.write(noise(BLOCK, 1), 0)
    assert "is not the volume that was backed up" in tracking(site.backup(disk.as_it_reads()))
    base = base_of(disk)
    sh("lvremove", "-y", disk.label)
    assert site.repo.untrack(disk.locator) == [base]
    assert not disk.leftovers()


def test_a_volume_that_was_rolled_back_by_a_merge_and_renamed_is_still_tracked(site, volume):
    disk, old = volume.disk, volume.model.copy()
    sh("lvcreate", "-s", "-n", "before", disk.label)
    volume.write(noise(MIB, 1), 3 * MIB // 2)
    site.backup(volume, name="disk")
    sh("lvconvert", "--merge", f"{VG}/before")
    volume.model = old
    assert disk.read() == old.bytes()
    assert tracking(site.backup(volume, name="disk")) == "used"
    sh("lvrename", disk.label, "vm-2")
    volume.disk = ThinDisk("vm-2")
    assert tracking(site.backup(volume, name="disk")) == "used"
    assert len(disk.leftovers()) == 1


def test_an_inactive_volume_is_saved_and_restored_and_stays_inactive(site, volume):
    disk = volume.disk
    sh("vgchange", "-an", VG)
    try:
        snapshot = site.backup(volume).snapshot
        assert tracking(site.repo.restore(snapshot, disk.locator, overwrite=True)) == "used"
        assert sh("dmsetup", "ls") == "No devices found"
    finally:
        sh("vgchange", "-ay", VG)


def test_a_full_pool_is_saved_with_a_warning_unless_lvm_refuses_the_snapshot(
    site, pool, tmp_path, monkeypatch
):
    small = Pool("small", size="1m")
    disk = small.create("tight")
    disk.write(noise(MIB), 0)
    first = site.backup(disk.as_it_reads())
    assert f"{small.label} is 100% full" in first.warnings[0]
    kept = disk.leftovers()
    with pytest.raises(VolumeError, match=f"{small.label} is full"):
        site.repo.restore(first.snapshot, disk.locator, overwrite=True)
    settings = shutil.copytree(os.environ["LVM_SYSTEM_DIR"], tmp_path / "settings")
    (settings / "lvmlocal.conf").write_text("activation { thin_pool_autoextend_threshold = 70 }")
    monkeypatch.setenv("LVM_SYSTEM_DIR", str(settings))
    with pytest.raises(VolumeError, match=f"too full.*grow {small.label} with lvextend"):
        site.repo.backup(disk.locator)
    assert disk.leftovers() == kept
    sh("lvextend", "-L", "16m", small.label)
    disk.write(noise(CHUNK, 1), 0)
    assert tracking(site.backup(disk.as_it_reads())) == "used"


def test_a_snapshot_is_called_frozen_only_if_its_filesystem_was(site, disk, tmp_path):
    make = ("mkfs.ext4", "-q", "-E", "lazy_itable_init=1,lazy_journal_init=1", disk.path)
    sh(*make)
    assert site.repo.backup(disk.locator).snapshot.consistency == "crash"
    with mounted(disk.path, tmp_path / "mount", "-o", "noinit_itable") as folder:
        (folder / "unsynced").write_bytes(noise(8 * KIB))
        assert "needs_recovery" in sh("dumpe2fs", "-h", disk.path)
        snapshot = site.repo.backup(disk.locator).snapshot
        with pytest.raises(VolumeError, match="is mounted, or open"):
            site.repo.restore(snapshot, disk.locator, overwrite=True)
        sh("lvcreate", "-s", "-n", "classic", "-L", "4m", disk.label)
        assert site.repo.backup(disk.locator).snapshot.consistency == "crash"
    assert snapshot.consistency == "frozen"
    site.repo.restore(snapshot, tmp_path / "image")
    assert "needs_recovery" not in sh("dumpe2fs", "-h", tmp_path / "image")
    assert noise(8 * KIB) in (tmp_path / "image").read_bytes()


def test_what_is_no_thin_volume_is_refused_before_the_pre_command(site, pool, tmp_path):
    sh("lvcreate", "-n", "thick", "-L", "4m", VG)
    for name, message in [
        (f"{VG}/thick", f"not a thin volume but a linear one.*/dev/{VG}/thick"),
        (pool.label, "is a thin pool"),
        (f"{VG}/typo", f"there is no logical volume {VG}/typo"),
        ("typo/lv", 'Volume group "typo" not found'),
    ]:
        with pytest.raises(VolumeError, match=message):
            site.repo.backup(f"lvm:{name}", pre_command=f"touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


def test_each_backs_up_the_thin_volumes_side_by_side_and_none_of_ours(site, volume, pool):
    sh("lvcreate", "-n", "vm-thick", "-L", "4m", VG)
    disks = [volume.disk, pool.create("vm-2"), pool.create("vm-3")]
    site.backup(volume)
    done = site.command("backup", "--each", f"lvm:{VG}/*", "--jobs", "3", "--json")
    assert (done.returncode, "because" in done.stderr) == (0, False), done.stderr
    host = os.uname().nodename
    names = {each.name for each in site.repo.snapshots()}
    assert names == {f"{host}:{disk.locator}" for disk in disks}
    assert json.dumps(json.loads(done.stdout)).count('"used"') == 1
    assert len(volume.disk.leftovers()) == 3
    assert find_sources("lvm:my-*/vm-[23]") == [disk.locator for disk in disks[1:]]


def test_only_a_token_of_this_very_volume_is_taken(site, volume, pool):
    other = pool.create("vm-2")
    request = Request("0" * 16, pytest.fail)
    tokens = []
    for disk in (other, volume.disk):
        source = open_source(disk.locator)
        with source.claim(request), source.capture(request) as capture:
            (captured,) = capture.volumes
            for text in [*tokens, "", "lvm1", "rbd1:a:b:c:d:e", captured.token + ":"]:
                with pytest.raises(UntrackedError):
                    captured.changes_since(text)
            tokens.append(captured.token)


def test_the_snapshots_of_jobs_that_were_killed_go_before_another_is_taken(site, volume):
    disk, owner = volume.disk, "0123456789abcdef"
    sh("lvcreate", "-s", "-n", f"blockhaul-{owner}-000000000000", disk.label)  # not tagged: theirs
    (theirs,) = disk.leftovers()
    site.backup(volume)
    kept = disk.leftovers()
    ours = next(name for name in kept if name != theirs).split("-")[1]
    for killed in (ours, "temporary"):
        name = f"blockhaul-{killed}-111111111111"
        sh("lvcreate", "-s", "-Kay", "-n", name, "--addtag", "blockhaul.of=vm-1", disk.label)
    with pytest.raises(BlockhaulError, match="pre-command failed"):
        site.repo.backup(disk.locator, pre_command="false")
    assert disk.leftovers() == kept
    open_source(disk.locator).untrack(None)
    assert disk.leftovers() == [theirs]


def test_a_base_that_another_volume_needs_is_kept_with_a_warning(site, volume):
    site.backup(volume)
    base = base_of(volume.disk)
    sh("lvcreate", "-s", "-n", "clone", "--thinpool", Pool("other", size="4m").label, base)
    result = site.backup(volume)
    assert f"cannot remove {base}; remove {VG}/clone" in result.warnings[0]
    assert (tracking(result), "clone" in lvs("lv_name")) == ("used", True)


def test_a_filesystem_that_the_pre_command_froze_is_explained_and_left_usable(site, disk, tmp_path):
    sh("mkfs.ext4", "-q", disk.path)
    with mounted(disk.path, tmp_path / "mount") as folder:
        hooks = {"pre_command": f"fsfreeze -f {folder}", "post_command": f"fsfreeze -u {folder}"}
        with pytest.raises(VolumeError, match="LVM freezes it by itself"):
            site.repo.backup(disk.locator, **hooks)
        assert not disk.leftovers()
        (folder / "file").write_text("text")
        assert site.repo.backup(disk.locator).snapshot.consistency == "frozen"

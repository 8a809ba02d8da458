import re
import shlex

import pytest

from blockhaul import VolumeError
from blockhaul.runtime.buffers import KIB, MIB
from tests.sources.contract import BLOCK, tracking
from tests.sources.lvm.rig import CHUNK, IN_GUEST, Pool, ThinDisk, lvs, sh
from tests.support.volumes import PlainSource, SparseVolume, noise

pytestmark = IN_GUEST


def saved(site, model):
    return site.repo.backup(PlainSource(model)).snapshot


def test_a_missing_volume_gets_the_command_that_creates_it(site, pool):
    model = SparseVolume(1024 * MIB + 1, {MIB: noise(BLOCK), 1024 * MIB: b"!"})
    snapshot, disk = saved(site, model), ThinDisk("new")
    with pytest.raises(VolumeError, match="there is no logical volume") as refusal:
        site.repo.restore(snapshot, disk.locator)
    sh(*shlex.split(re.search("`(lvcreate.*)`", str(refusal.value))[1]))
    result = site.repo.restore(snapshot, disk.locator, overwrite=True)
    assert (result.bytes_read, result.bytes_written, result.tail_kept) == (0, BLOCK + 1, MIB - 1)
    assert disk.read(0, 2 * MIB) == bytes(MIB) + noise(BLOCK) + bytes(MIB - BLOCK)
    assert disk.read(1024 * MIB) == b"!" + bytes(MIB - 1)


def test_refusals_and_a_dry_run_write_nothing(site, volume):
    disk, snapshot = volume.disk, saved(site, SparseVolume(16 * MIB, {0: noise(BLOCK, 1)}))
    with pytest.raises(VolumeError, match="pass --overwrite"):
        site.repo.restore(snapshot, disk.locator)
    with pytest.raises(VolumeError, match=f"lvextend --size {17 * MIB}b {disk.label}"):
        site.repo.restore(saved(site, SparseVolume(17 * MIB)), disk.locator, overwrite=True)
    trial = site.repo.restore(snapshot, disk.locator, overwrite=True, dry_run=True)
    assert (trial.bytes_written, trial.bytes_zeroed) == (BLOCK, 4 * CHUNK)
    sh("lvchange", "-pr", disk.label)
    with pytest.raises(VolumeError, match="is read-only"):
        site.repo.restore(snapshot, disk.locator, overwrite=True)
    assert disk.read() == volume.model.bytes()


def test_a_volume_that_is_merely_open_is_restored_only_by_force(site, volume):
    disk, snapshot = volume.disk, site.backup(volume).snapshot
    with open(disk.path, "r+b", buffering=0) as user:
        user.write(noise(BLOCK, 1))  # it stays in the page cache
        with pytest.raises(VolumeError, match="--force-in-use"):
            site.repo.restore(snapshot, disk.locator, overwrite=True)
        result = site.repo.restore(snapshot, disk.locator, overwrite=True, force_in_use=True)
    assert (tracking(result), result.bytes_zeroed) == ("used", BLOCK)
    assert disk.read() == volume.model.bytes()


@pytest.mark.parametrize(("discards", "percent"), [("passdown", "12.50"), ("ignore", "50.00")])
def test_zeros_over_old_data_free_it_where_the_pool_lets_them(site, pool, discards, percent):
    disk = Pool("other", "--discards", discards, size="16m").create("dirty")
    disk.write(b"\xff" * 8 * MIB, 0)
    model = SparseVolume(8 * MIB, {0: noise(MIB), 7 * MIB: noise(MIB, 1)})
    site.repo.restore(saved(site, model), disk.locator, overwrite=True)
    assert disk.read(0, 8 * MIB) == model.bytes()
    assert lvs("data_percent", disk.label) == [percent]


def test_a_pool_that_does_not_zero_puts_no_old_data_into_a_restore(site, pool):
    dirty = Pool("dirty", "--zero", "n", "--discards", "nopassdown", size="12m", chunk=384 * KIB)
    disk = dirty.create("earlier")
    disk.write(b"\xff" * 12 * MIB, 0)
    sh("lvremove", "-y", disk.label)
    disk = dirty.create("later")
    model = SparseVolume(16 * MIB, {n * 448 * KIB: noise(BLOCK, n) for n in (1, 2, 3, 9, 36)})
    site.repo.restore(saved(site, model), disk.locator, overwrite=True)
    assert disk.read() == model.bytes()
    site.backup(disk.as_it_reads())
    disk.write(noise(4 * KIB), 8 * MIB)
    assert disk.read(8 * MIB + 4 * KIB, 4) == b"\xff" * 4  # which a backup must save as well
    assert tracking(site.backup(disk.as_it_reads())) == "used"

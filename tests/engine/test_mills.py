"""A backup whose work is spread over processes."""

import random

import psutil
import pytest

from blockhaul import BlockhaulError, Budget
from blockhaul.runtime.buffers import KIB, MIB
from tests.support.rig import Rig
from tests.support.volumes import PAGE, SparseVolume, TrackingSource, noise

pytestmark = pytest.mark.slow

SPREAD = Budget(cpus=3, memory=320 * MIB, processes=2)


def mills():
    children = psutil.Process().children()
    return [
        each for each in children if each.status() != "zombie" and "mills" in str(each.cmdline())
    ]


def mixed(seed):
    """Noise, text, zeros, holes and repeats, with a last block that is short."""
    dice, volume = random.Random(seed), SparseVolume(200 * MIB + 777)
    for _ in range(24):
        size = dice.randint(1, 3 * MIB)
        kinds = [dice.randbytes(size), dice.randbytes(size // 2).hex().encode(), b"\7" * size]
        volume.write(dice.choice([*kinds, bytes(size)]), dice.randrange(volume.size - size))
    volume.write(b"end", volume.size - 3)
    return volume


@pytest.mark.parametrize(
    ("block_size", "level"), [(16 * KIB, "auto"), (256 * KIB, "off"), (4 * MIB, 7)]
)
def test_processes_give_the_same_root_and_counts_as_threads(block_size, level):
    threads, volume = Rig(block_size), mixed(block_size)
    spread = Rig(like=threads)
    expected = threads.backup(volume, compression=level)
    result = spread.backup(volume, compression=level, budget=SPREAD, checkpoint_every=0.05)
    assert result.snapshot.members[0].root == expected.snapshot.members[0].root
    assert (result.bytes_read, result.bytes_zero) == (expected.bytes_read, expected.bytes_zero)
    assert expected.bytes_new <= result.bytes_new <= expected.bytes_new + 2 * block_size
    assert spread.restored("disk") == volume.content()
    assert spread.repo.verify(read_data=True).ok
    assert not mills()


def test_an_incremental_and_a_clone_store_only_what_is_new():
    rig, volume = Rig(), mixed(1)
    rig.backup(TrackingSource(volume), budget=SPREAD)
    volume.write(noise(PAGE, "new") * 5, 64 * PAGE)
    assert rig.backup(TrackingSource(volume), budget=SPREAD, ageing=0).bytes_new == PAGE
    assert rig.backup(volume, "clone", budget=SPREAD).bytes_new == 0
    assert rig.restored("disk") == rig.restored("clone") == volume.content()


def test_more_tiny_blobs_than_a_pack_lists():
    rig, volume = Rig(), SparseVolume.numbered(15_000)
    rig.backup(volume, budget=SPREAD)
    assert len(rig.memory.names("data/")) >= 4
    assert rig.restored("disk") == volume.content()


def test_a_killed_process_fails_the_backup_and_had_no_secret_in_sight(monkeypatch):
    monkeypatch.setenv("BLOCKHAUL_PASSWORD", "secret")
    rig, volume, seen = Rig(), mixed(2), []
    inner = volume.read_into

    def read_into(buffer, offset):
        if offset > 100 * MIB and seen == []:
            seen.append(None)
            for mill in mills():
                seen.append(mill.environ())
                mill.kill()
        inner(buffer, offset)

    volume.read_into = read_into
    with pytest.raises(BlockhaulError, match=r"killed by signal 9.*--processes 1"):
        rig.backup(volume, budget=SPREAD)
    assert len(seen) == 3
    assert "secret" not in str(seen)
    assert (rig.ids(), mills()) == ([], [])


def test_an_interpreter_that_cannot_be_started_is_named(monkeypatch):
    monkeypatch.setattr("sys.executable", "/nowhere/python")
    with pytest.raises(BlockhaulError, match=r"/nowhere/python.*--processes 1"):
        Rig().backup(SparseVolume.numbered(3), budget=SPREAD)

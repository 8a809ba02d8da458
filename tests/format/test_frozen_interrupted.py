"""Work that version 1 left unfinished is taken up. Never write these files again.

A backup of `disk` was killed after a checkpoint, and a prune that drops `old` waits for it. A
verify found a block of `damaged` altered. `served` was forgotten and brought back, and has an
overlay and half a live restore.
"""

import json
import shutil

import pytest

from blockhaul import DamageError, KeyFile, Repository, VolumeError
from blockhaul.export import grains
from tests.format.test_frozen import FROZEN, generation, restored
from tests.support.rig import BLOCK
from tests.support.volumes import SparseVolume, TrackingSource

pytestmark = pytest.mark.slow

LEAF = 128 * BLOCK
WRITTEN, WRITTEN_AT = b"written by a client" * 300, BLOCK - 100


def spread(label):
    return SparseVolume(4 * LEAF, {leaf * LEAF: b"%s %d" % (label, leaf) for leaf in range(4)})


def as_written():
    volume = generation(1)
    volume.write(WRITTEN, WRITTEN_AT)
    return volume


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(grains, "boot_id", lambda: b"a later boot")
    return shutil.copytree(FROZEN / "1-interrupted", tmp_path / "copy")


@pytest.fixture
def repository(folder):
    with Repository.open(folder / "repository", KeyFile(folder / "full.key")) as opened:
        yield opened


def content(repository, name):
    snapshot = repository.find(name)
    return restored(repository, snapshot, snapshot.members[0])


def test_a_backup_goes_on_from_the_checkpoint(repository):
    assert content(repository, "disk") == spread(b"old").content()
    result = repository.backup(TrackingSource(spread(b"new")), name="disk")
    assert result.resumed
    assert 0 < result.bytes_new < 4 * BLOCK
    assert content(repository, "disk") == spread(b"new").content()


def test_the_open_prune_waits_for_the_lease_and_is_then_finished(repository, folder):
    for lease in folder.glob("repository/leases/*/*"):
        lease.touch()
    assert [each.name for each in repository.prune(grace=0).waiting_for] == ["disk"]
    repository.abandon("disk")
    assert not repository.prune(grace=0).waiting_for
    assert [each.name for each in repository.snapshots()] == ["disk", "served", "damaged"]
    assert repository.snapshots(forgotten=True) == []
    assert content(repository, "disk") == spread(b"old").content()
    assert content(repository, "served") == generation(1).content()


def test_the_damage_is_still_known_and_is_healed(repository):
    assert repository.find("damaged").verified.damaged
    with pytest.raises(DamageError):
        content(repository, "damaged")
    assert repository.repair(sources=TrackingSource(generation(2))).ok
    assert content(repository, "damaged") == generation(2).content()


def test_the_overlay_still_holds_its_writes(repository, folder):
    repository.commit(folder / "overlay", name="committed")
    assert content(repository, "committed") == as_written().content()


def test_the_live_restore_goes_on_unless_its_target_was_changed(repository, folder):
    target, record = folder / "target.img", folder / "live/overlay.json"
    moved = {"target": str(target), "target_id": None}  # a checkout has other paths and inodes
    record.write_text(json.dumps(json.loads(record.read_text()) | moved))
    before, options = target.read_bytes(), {"restore_to": target, "overlay": folder / "live"}
    target.write_bytes(bytes(len(before)))
    with pytest.raises(VolumeError, match="changed"), repository.disk("served", **options):
        pass
    target.write_bytes(before)
    with repository.disk("served", **options) as opened:
        assert opened.resumed
        assert opened.restore.wait(60)
    assert target.read_bytes() == as_written().bytes()

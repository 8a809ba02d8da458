import random

import msgspec
import pytest

from blockhaul import Budget
from blockhaul.engine import dedupe
from blockhaul.repository.keyring import Keyring
from tests.engine.test_thaw import ColdRig
from tests.support.prunes import HandPrune
from tests.support.rig import BLOCK, Rig
from tests.support.volumes import SparseVolume, TrackingSource, noise

MIB, GIB = 1 << 20, 1 << 30


def total(requests):
    return requests.put + requests.get + requests.list + requests.delete


def test_an_unchanged_volume_stores_no_pack_and_opens_no_index(rig):
    volume = SparseVolume.numbered(300)
    rig.backup(volume)
    rig.store.log.clear()
    with rig.new_objects() as added:
        rig.backup(volume)
    assert [name.partition("/")[0] for name in added] == ["leases", "snapshots"]
    assert rig.store.requests("list", "index/") == []


def test_a_block_that_recurs_in_a_run_is_stored_once(rig):
    volume = SparseVolume(5000 * BLOCK)
    volume.pages = {n: b"kind %d" % (n % 7) for n in range(5000)}
    result = rig.backup(volume)
    assert result.bytes_new == 7 * BLOCK
    assert rig.repo.verify(against=TrackingSource(volume), read_data=True).ok


def test_a_run_finds_its_own_blocks_after_it_has_indexed_them(rig, monkeypatch):
    monkeypatch.setattr(dedupe, "BLOCKS_PER_INDEX_FILE", 100)
    monkeypatch.setattr("blockhaul.repository.pack_writer._MOST_BLOBS", 50)
    volume = SparseVolume(3000 * BLOCK)
    volume.pages = {n: b"kind %d" % (n % 1000) for n in range(3000)}
    result = rig.backup(volume, budget=Budget(cpus=1))
    assert len(rig.memory.names("index/")) > 1
    assert result.bytes_new == 1000 * BLOCK
    assert rig.repo.verify(against=TrackingSource(volume), read_data=True).ok


def test_blocks_of_another_volume_are_found_at_other_offsets(rig):
    data = noise(100 * BLOCK)
    rig.backup(SparseVolume.of(data), "a")
    result = rig.backup(SparseVolume.of(b"x" * BLOCK + data), "b")
    assert result.bytes_new == BLOCK
    assert rig.streamed("b") == b"x" * BLOCK + data


@pytest.mark.parametrize(
    ("count", "incrementals"),
    [(8192, 0), (16384, 50)],
)
@pytest.mark.slow
def test_a_clone_uploads_next_to_nothing_even_with_a_sample_of_the_index(
    monkeypatch, count, incrementals
):
    # Which blocks fall into the sample depends on the id key.
    keyring = msgspec.structs.replace(Keyring.generate(), id_key=bytes(32))
    monkeypatch.setattr(Keyring, "generate", lambda: keyring)
    rig, dice = Rig(), random.Random(1)
    volume = SparseVolume.numbered(count)
    source = TrackingSource(volume)
    rig.backup(source)
    for day in range(incrementals):
        for number in dice.sample(range(count), 60):
            volume.write(b"day %d of %d" % (day, number), number * BLOCK)
        rig.backup(source)
    hints = 8 * (count + 60 * incrementals)
    for index_memory, share in [(2 * hints, 0.01), (hints // 64, 0.05)]:
        twin = Rig(like=rig)
        result = twin.backup(
            volume, "clone", budget=Budget(cpus=2, memory=256 * MIB, index_memory=index_memory)
        )
        assert result.bytes_new <= share * volume.size
        assert result.snapshot.members[0].root == rig.repo.find("disk").members[0].root
    assert twin.repo.verify("clone").ok


@pytest.mark.parametrize("generation", [0, 1])
@pytest.mark.parametrize("kept", [None, 0, 50 * BLOCK, -1])
def test_a_pack_that_is_missing_or_cut_short_is_not_reused(rig, kept, generation):
    volume = SparseVolume.of(noise(100 * BLOCK))
    rig.backup(volume, "a")
    (pack,) = rig.memory.names("data/")
    if generation:
        pack = HandPrune(rig).shrink(pack)
    content = rig.memory.objects.pop(pack)
    if kept is not None:
        rig.memory.objects[pack] = content[:kept]
    assert rig.backup(volume, "b").bytes_new == volume.size
    assert rig.repo.verify("b", read_data=True).ok


@pytest.mark.slow
def test_a_small_backup_does_not_open_a_large_index(rig):
    rig.backup(SparseVolume.numbered(4000), "large")
    for _ in range(2):
        rig.store.log.clear()
        rig.backup(SparseVolume.of(random.randbytes(4096)), "small")
        assert rig.store.requests("get", "index/") == []


@pytest.mark.slow
def test_scattered_changes_cost_about_the_same_on_a_volume_a_hundred_times_larger():
    costs = []
    for size in (10 * GIB, 1024 * GIB):
        rig, dice = Rig(256 << 10), random.Random(2)
        # Data under every inner node and around every change, as if the volume were full.
        changes = [n << 18 for n in dice.sample(range(size >> 18), 100)]
        volume = SparseVolume(size)
        for offset in [*changes, *range(0, size, size // 1024)]:
            volume.pages[offset // BLOCK] = b"old %d" % offset
        source = TrackingSource(volume)
        rig.backup(source)
        for offset in changes:
            volume.write(b"new", offset)
        result = rig.backup(source)
        assert (result.tracking, result.bytes_new) == ({"disk": "used"}, 100 << 18)
        costs.append((total(result.requests), result.bytes_uploaded))
    assert costs[1][0] <= 2 * costs[0][0]
    assert costs[1][1] <= 2 * costs[0][1]


def test_a_restore_merges_neighbours_and_loads_no_index(rig):
    rig.backup(SparseVolume.of(noise(256 * BLOCK)))
    rig.store.log.clear()
    rig.restored("disk")
    assert len(rig.store.requests("get", "data/")) <= 2
    assert [name for _, name in rig.store.log if name.startswith("index/")] == []


def test_a_diff_reads_only_the_nodes_that_differ(rig):
    volume = SparseVolume(1 << 40, {n << 32: b"old" for n in range(256)})
    old = rig.backup(volume).snapshot
    volume.write(b"new", 7 << 32)
    new = rig.backup(volume).snapshot
    rig.store.log.clear()
    assert rig.repo.diff(old, new).members[0].bytes_changed == BLOCK
    assert len(rig.store.requests("get", "meta/")) <= 8
    assert rig.store.requests("get", "data/") == []


@pytest.mark.slow
def test_a_long_history_of_small_backups_adds_few_requests_to_a_small_one(rig):
    for number in range(120):
        rig.backup(SparseVolume.of(b"%d" % number), f"other {number}")
    rig.store.log.clear()
    rig.backup(SparseVolume.numbered(4 * MIB // BLOCK))
    assert 0 < len(rig.store.requests("get", "index/")) <= 16


@pytest.mark.parametrize("name", ["disk", "another"])
def test_what_was_cut_off_a_cold_pack_is_stored_again(name):
    rig, volume = ColdRig("STANDARD_IA"), SparseVolume.of(noise(600 * BLOCK))
    rig.memory.is_thawed = lambda name: True
    rig.backup(volume)
    pack = max(rig.memory.names("data/"), key=rig.memory.size)
    rig.memory.objects[pack] = rig.memory.objects[pack][: rig.memory.size(pack) // 2]
    result = rig.backup(volume, name, rescan=True)
    assert any(f"{pack} was cut short" in each for each in result.warnings)
    assert rig.memory.data_gets == []
    assert rig.restored(result.snapshot) == volume.content()


def test_a_later_generation_of_a_cold_pack_may_be_shorter():
    rig, volume = ColdRig("STANDARD_IA"), SparseVolume.of(noise(8 * BLOCK))
    rig.backup(volume)
    [pack] = rig.memory.names("data/")
    rig.memory.put(pack.removesuffix("0") + "1", bytes(4 * BLOCK))
    result = rig.backup(volume, rescan=True)
    assert (result.bytes_new, result.warnings) == (0, ())

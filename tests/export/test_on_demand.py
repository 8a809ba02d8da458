"""A snapshot as a read-only disk."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockhaul import (
    DamageError,
    NoSnapshotError,
    NotThawedError,
    Repository,
    StoreError,
    Thawing,
    UsageError,
    VolumeError,
    WriteOnlyError,
)
from blockhaul.export.streams import Streams
from blockhaul.runtime.buffers import GIB, KIB, MIB
from tests.engine.test_thaw import DAY, cold  # noqa: F401
from tests.export.disks import by_extents, read, write
from tests.support.prunes import HandPrune
from tests.support.rig import BLOCK, Rig, new_secret, own_budget
from tests.support.volumes import SparseVolume, noise

CONTENT = noise(5 * BLOCK) + bytes(200 * BLOCK) + noise(BLOCK, 1) * 3 + b"tail"


@pytest.fixture
def rig():
    rig = Rig()
    rig.snapshot = rig.backup(SparseVolume.of(CONTENT)).snapshot
    return rig


def test_any_range_reads_right_from_many_threads(rig):
    rng = random.Random(0)
    starts = [rng.choice([0, 200 * BLOCK]) + rng.randrange(8 * BLOCK) for _ in range(100)]
    ranges = [(start, min(rng.randrange(5 * BLOCK), len(CONTENT) - start)) for start in starts]
    with rig.repo.disk("disk") as opened, ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda each: read(opened.disk, *each), ranges))
        assert found == [CONTENT[start:][:length] for start, length in ranges]
        assert by_extents(opened.disk) == read(opened.disk) == CONTENT
        assert list(opened.disk.extents(1, 205 * BLOCK)) == [(1, 5 * BLOCK - 1), (205 * BLOCK, 1)]
        with pytest.raises(UsageError, match="within"):
            read(opened.disk, len(CONTENT), 1)
        with pytest.raises(VolumeError, match="read-only"):
            write(0, b"x", opened.disk)


@pytest.mark.parametrize("is_pruned", [False, True])
def test_the_first_byte_of_a_tebibyte_takes_at_most_16_requests(is_pruned):
    rig = Rig(256 * KIB, in_order=True)
    volume = SparseVolume(1024 * GIB, {n * 32 * GIB: b"part %d" % n for n in range(32)})
    volume.write(noise(16 * KIB), MIB)
    first = rig.backup(volume).snapshot
    volume.zero(MIB, 16 * KIB)
    rig.backup(volume)
    if is_pruned:  # which moves the block to another generation of its pack
        rig.repo.forget(first)
        assert rig.repo.prune(grace=0, max_unused=0).packs_shrunk
    rig.store.log.clear()
    with Repository.open(rig.store, rig.secret) as repo, repo.disk("disk") as opened:
        assert read(opened.disk, 0, 1) == b"p"
    assert len(rig.store.log) <= 16, rig.store.log
    assert not rig.store.requests("get", "index/")


def test_a_block_is_downloaded_once_for_all_who_want_it(rig):
    together = threading.Barrier(8)

    def sector(number):
        together.wait()
        return read(opened.disk, BLOCK + 512 * number, 512)

    with rig.repo.disk("disk") as opened, ThreadPoolExecutor(8) as threads:
        assert opened.disk.instant_reader(BLOCK, 512) is None
        assert b"".join(threads.map(sector, range(8))) == CONTENT[BLOCK:][:4096]
        assert opened.disk.instant_reader(BLOCK, 512)
    assert len(rig.store.requests("get", "data/")) == 1


def test_the_cache_keeps_what_was_used_last_and_no_more_than_its_size():
    rig = Rig(MIB)
    rig.backup(SparseVolume(20 * MIB, {n * MIB: b"%d" % n for n in range(20)}))
    with rig.repo.disk("disk", cache_size=8 * MIB) as opened:
        for number in [*range(8), 0, *range(8, 12)]:
            read(opened.disk, number * MIB, 1)
        kept = [n for n in range(20) if opened.disk.instant_reader(n * MIB, 1)]
    assert kept == [0, *range(5, 12)]


def test_a_scan_takes_few_requests_downloads_nothing_twice_and_spares_the_cache():
    rig, size = Rig(256 * KIB), 32 * MIB
    volume = SparseVolume(size, {offset: b"%d" % offset for offset in range(0, size, 256 * KIB)})
    rig.backup(volume)
    with rig.repo.disk("disk", cache_size=16 * MIB, budget=own_budget()) as opened:
        for offset in range(0, size, 256 * KIB):
            assert read(opened.disk, offset, 256 * KIB).rstrip(b"\0") == b"%d" % offset
        assert opened.disk.instant_reader(0, 1)
    assert len(rig.store.requests("get", "data/")) <= 20  # of 128 blocks


def test_streams_that_interleave_are_each_read_ahead_within_one_allowance():
    streams, ahead = Streams(8 * MIB, MIB), {0: [], 64 * GIB: []}
    for position in range(0, 64 * MIB, 128 * KIB):
        for start, extents in ahead.items():
            extents += filter(None, [streams.note(start + position, 128 * KIB)])
    for start, extents in ahead.items():
        assert [each.offset for each in extents[1:]] == [each.end for each in extents[:-1]]
        assert 3 * MIB <= extents[-1].end - start - 64 * MIB <= 4 * MIB


def test_scattered_reads_fetch_nothing_ahead():
    streams, rng = Streams(8 * MIB, MIB), random.Random(0)
    assert not any(streams.note(rng.randrange(GIB), 4096) for _ in range(2000))


def test_damage_fails_only_the_reads_that_need_it_until_it_is_healed(rig):
    [pack] = rig.memory.names("data/")
    rig.memory.flip(pack, BLOCK + 500)
    with rig.repo.disk("disk") as opened:
        with pytest.raises(DamageError, match="blockhaul repair"):
            read(opened.disk)
        assert read(opened.disk, 0, BLOCK) == CONTENT[:BLOCK]
        assert read(opened.disk, 2 * BLOCK) == CONTENT[2 * BLOCK :]
        assert len(rig.memory.names("checks/damage/")) == 1
        rig.memory.flip(pack, BLOCK + 500)
        assert read(opened.disk) == CONTENT


def test_a_lost_map_is_an_error_and_never_a_hole(rig):
    with rig.repo.disk("disk") as opened:
        rig.memory.delete(*rig.memory.names("meta/"))
        for use in (read, by_extents):
            with pytest.raises(DamageError):
                use(opened.disk)


def test_the_disk_outlasts_an_outage_of_the_store(rig):
    with rig.repo.disk("disk") as opened:
        rig.store.rate = 1
        with pytest.raises(StoreError):
            read(opened.disk)
        rig.store.rate = 0
        assert read(opened.disk) == CONTENT


def test_blocks_are_found_after_a_prune_has_moved_them(rig):
    with rig.repo.disk("disk") as opened:
        read(opened.disk, 0, 1)
        HandPrune(rig).shrink(*rig.memory.names("data/"), dead=[0])
        assert read(opened.disk, BLOCK) == CONTENT[BLOCK:]


def test_a_snapshot_that_is_pruned_meanwhile_is_not_called_damaged(rig):
    with rig.repo.disk("disk") as opened:
        rig.repo.forget(rig.snapshot)
        rig.repo.prune(grace=0)
        with pytest.raises(NoSnapshotError, match="pruned while it was read"):
            read(opened.disk)
    assert not rig.memory.names("checks/damage/")


def test_archived_data_is_thawed_before_it_is_served(cold):  # noqa: F811
    volume, packs = cold.layered(3)
    with pytest.raises(NotThawedError), cold.repo.disk("disk", thawing=Thawing(wait=False)):
        pass
    with cold.repo.disk("disk") as opened:
        assert read(opened.disk, 0, 2 * BLOCK) == volume.bytes()[: 2 * BLOCK]
        assert cold.memory.asked_names() == sorted(packs)
        cold.memory.clock += 30 * DAY
        with pytest.raises(StoreError, match="--thaw-days"):
            read(opened.disk)


def test_a_commit_thaws_only_the_blocks_that_were_written_in_part(cold, tmp_path):  # noqa: F811
    volume, packs = cold.layered(3)
    with cold.repo.disk("disk", overlay=tmp_path) as opened:
        write(0, noise(BLOCK + 4096, 9), opened.disk, volume)
    cold.memory.clock += 10 * DAY
    cold.memory.asked.clear()
    committed = cold.repo.commit(tmp_path).snapshot
    assert cold.memory.asked_names() == [packs[1]]
    assert cold.restored(committed) == volume.content()


def test_a_key_that_cannot_read_is_refused_at_once(rig):
    rig.repo.add_key(secret := new_secret(), write_only=True)
    with pytest.raises(WriteOnlyError), Repository.open(rig.store, secret).disk("disk"):
        pass


def test_the_identity_follows_the_snapshot_and_the_overlay(rig, tmp_path):
    def identity(**options):
        with rig.repo.disk(rig.snapshot, **options) as opened:
            return opened.disk.identity

    uses = [{}, {"writable": True}, {"overlay": tmp_path / "overlay"}]
    first = [identity(**options) for options in uses]
    assert first == [identity(**options) for options in uses]
    assert len(set(first)) == 3


def test_a_thread_that_cannot_start_leaves_no_read_waiting(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    rig, volume = Rig(), SparseVolume.numbered(600)
    rig.backup(volume)
    with rig.repo.disk("disk") as opened:
        with monkeypatch.context() as patch, contextlib.suppress(RuntimeError):
            patch.setattr(threading.Thread, "start", refuse)
            read(opened.disk)
        assert read(opened.disk, 300 * BLOCK, 1) == volume.bytes()[300 * BLOCK :][:1]
        assert read(opened.disk) == volume.bytes()

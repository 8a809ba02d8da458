import io

import pytest

from blockhaul import Budget, Extent, StoreError, UsageError, VolumeError
from blockhaul.engine import backup_worker
from tests.support.rig import BLOCK, Rig
from tests.support.volumes import SparseVolume, noise

KIB, MIB, TIB = 1 << 10, 1 << 20, 1 << 40
BLOCK_SIZES = [16 * KIB << shift for shift in range(9)]


def mixed(size):
    """Noise, text and zeros."""
    third = size // 3
    return (noise(size - 2 * third) + bytes(third) + b"some words " * third)[:size]


def check_full_then_incremental(rig, tmp_path, size, **options):
    volume = SparseVolume.of(mixed(size))
    first, before = rig.backup(volume, **options).snapshot, volume.bytes()
    volume.write(b"\xff"[:size], max(size - 1, 0))
    second = rig.backup(volume, parent=first, changed=volume.changes[-1:], **options)
    assert second.tracking == {"disk": "used"}
    for snapshot, expected in [(first, before), (second.snapshot, volume.bytes())]:
        rig.repo.restore(snapshot, tmp_path / snapshot.id)
        assert (tmp_path / snapshot.id).read_bytes() == expected
        assert rig.streamed(snapshot) == expected
    assert rig.repo.verify(read_data=True).ok


@pytest.mark.parametrize("block_size", BLOCK_SIZES)
@pytest.mark.parametrize("size", [0, 1, 511, 4097, 1_572_864])
def test_any_size_comes_back_at_any_block_size(tmp_path, size, block_size):
    check_full_then_incremental(Rig(block_size), tmp_path, size)


@pytest.mark.parametrize("compression", ["auto", "off", -7, 1, 9, 19])
@pytest.mark.parametrize("size", [1, 4097, 1_572_864])
def test_any_size_comes_back_with_any_compression(rig, tmp_path, size, compression):
    check_full_then_incremental(rig, tmp_path, size, compression=compression)


@pytest.mark.parametrize("compression", ["auto", "off"])
@pytest.mark.slow
def test_the_largest_blocks_come_back_under_the_smallest_budget(tmp_path, compression):
    options = {"compression": compression, "budget": Budget(cpus=8, memory=128 * MIB)}
    check_full_then_incremental(Rig(4 * MIB), tmp_path, 17 * MIB + 1, **options)


def test_text_is_stored_smaller_unless_compression_is_off():
    volume = SparseVolume.of(b"".join(b"line %d\n" % n for n in range(100_000)))
    assert Rig().backup(volume).bytes_uploaded < volume.size / 3
    assert Rig().backup(volume, compression="off").bytes_uploaded > volume.size


@pytest.mark.parametrize("block_size", [16 * KIB, 256 * KIB, 4 * MIB])
def test_the_holes_of_a_64_tib_volume_are_not_read(block_size):
    rig = Rig(block_size)
    volume = SparseVolume(64 * TIB, {0: b"first", 5 * TIB + 7: b"middle", 64 * TIB - 4: b"last"})
    first, before = rig.backup(volume), volume.content()
    assert first.bytes_read == sum(read.length for read in volume.reads) == 3 * block_size
    assert first.bytes_skipped == 64 * TIB - 3 * block_size
    volume.write(b"new", 40 * TIB)
    volume.zero(TIB, 9 * TIB)
    second = rig.backup(volume, parent=first.snapshot, changed=volume.changes[-2:])
    assert second.tracking == {"disk": "used"}
    assert rig.restored(first.snapshot) == before
    assert rig.restored(second.snapshot) == volume.content()


def test_zeros_are_neither_hashed_nor_stored(rig, monkeypatch):
    hashed, real = [], backup_worker.hash_blob
    monkeypatch.setattr(
        backup_worker, "hash_blob", lambda key, data: hashed.append(len(data)) or real(key, data)
    )
    result = rig.backup(SparseVolume.of(bytes(200 * BLOCK) + b"x" + bytes(100 * BLOCK - 1)))
    assert (result.bytes_zero, result.bytes_new) == (299 * BLOCK, BLOCK)
    assert hashed == [BLOCK]


def test_a_volume_of_zeros_needs_no_pack(rig):
    result = rig.backup(SparseVolume.of(bytes(MIB)))
    assert rig.memory.names("data/") + rig.memory.names("meta/") == []
    assert rig.streamed(result.snapshot) == bytes(MIB)


def test_extents_that_reach_beyond_what_was_asked_do_no_harm(rig):
    volume = SparseVolume.of(noise(3 * BLOCK + 5))
    volume.extents = lambda offset, length: iter([Extent(0, MIB)])
    first = rig.backup(volume).snapshot
    volume.write(b"new", 2 * BLOCK)
    second = rig.backup(volume, parent=first, changed=volume.changes[-1:]).snapshot
    assert rig.streamed(second) == volume.bytes()


def test_an_overwrite_zeroes_holes_and_downloads_only_what_differs(rig):
    volume = SparseVolume(8 * MIB, {0: noise(MIB, 1), 7 * MIB: noise(MIB, 2)})
    snapshot, target = rig.backup(volume).snapshot, volume.copy()
    target.write(b"\xff" * (6 * MIB), MIB)
    target.write(b"dirt", 3 * BLOCK)
    target.zero(7 * MIB, BLOCK)
    dirty = target.content()
    trial = rig.repo.restore(snapshot, target, overwrite=True, dry_run=True)
    assert target.content() == dirty
    result = rig.repo.restore(snapshot, target, overwrite=True)
    assert target.content() == volume.content()
    assert (result.bytes_written, result.bytes_zeroed) == (2 * BLOCK, 6 * MIB)
    assert (trial.bytes_written, trial.bytes_zeroed) == (2 * BLOCK, 6 * MIB)
    assert result.bytes_downloaded < 3 * BLOCK


@pytest.mark.parametrize("old_size", [1, 5 * BLOCK + 3, 20 * BLOCK])
def test_an_overwritten_file_takes_the_size_of_the_volume(rig, tmp_path, old_size):
    volume = SparseVolume(9 * BLOCK + 1, {BLOCK: noise(2 * BLOCK)})
    (tmp_path / "out").write_bytes(b"\xff" * old_size)
    rig.repo.restore(rig.backup(volume).snapshot, tmp_path / "out", overwrite=True)
    assert (tmp_path / "out").read_bytes() == volume.bytes()


def test_a_larger_volume_keeps_its_tail(rig):
    target = SparseVolume.of(b"\xff" * 100)
    result = rig.repo.restore(rig.backup(SparseVolume(10)).snapshot, target, overwrite=True)
    assert (target.bytes(), result.tail_kept) == (bytes(10) + b"\xff" * 90, 90)


def test_a_volume_is_left_alone_if_it_is_too_small_or_not_to_be_overwritten(rig):
    snapshot, target = rig.backup(SparseVolume.of(b"12345")).snapshot, SparseVolume(4)
    with pytest.raises(VolumeError, match="needs 5"):
        rig.repo.restore(snapshot, target, overwrite=True)
    with pytest.raises(UsageError, match="overwrite"):
        rig.repo.restore(snapshot, target)
    assert target.changes == []


def test_a_stream_that_takes_a_little_at_a_time_gets_everything(rig):
    class Slow(io.BytesIO):
        def write(self, data):
            return super().write(data[:1000])

    data, stream = noise(3 * BLOCK), Slow()
    rig.repo.restore(rig.backup(SparseVolume.of(data)).snapshot, stream)
    assert stream.getvalue() == data


def test_a_stream_that_returns_no_count_gets_everything_once(rig):
    class Silent(io.BytesIO):
        def write(self, data):
            assert self.tell() < 3 * BLOCK
            super().write(data)

    data, stream = noise(3 * BLOCK), Silent()
    rig.repo.restore(rig.backup(SparseVolume.of(data)).snapshot, stream)
    assert stream.getvalue() == data


@pytest.mark.parametrize(
    ("offset", "length"), [(0, 0), (5, 1), (BLOCK - 1, 2), (BLOCK, BLOCK), (7, 4 * BLOCK + 2)]
)
def test_a_snapshot_reads_as_a_volume_at_any_offset(rig, offset, length):
    source = SparseVolume(4 * BLOCK + 9, {0: noise(2 * BLOCK), 4 * BLOCK: b"123456789"})
    buffer = bytearray(b"\xff" * length)
    rig.repo.volume(rig.backup(source).snapshot).read_into(memoryview(buffer), offset)
    assert buffer == source.bytes()[offset : offset + length]


def test_a_snapshot_read_as_a_volume_outlives_an_outage(rig):
    source = SparseVolume(256 * BLOCK, {127 * BLOCK: noise(BLOCK)})
    rig.backup(source)
    source.write(b"in another pack", 128 * BLOCK)
    volume, buffer = rig.repo.volume(rig.backup(source).snapshot), bytearray(2 * BLOCK)
    seen = []

    def fail_after_the_top_node(verb, name):
        seen.append(name)
        if len(seen) == 2:
            raise StoreError("the store is down")

    rig.store.before = fail_after_the_top_node
    with pytest.raises(StoreError, match="down"):
        volume.read_into(memoryview(buffer), 127 * BLOCK)
    volume.read_into(memoryview(buffer), 127 * BLOCK)
    assert buffer == source.bytes()[127 * BLOCK : 129 * BLOCK]

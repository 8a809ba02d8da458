import itertools
import random

import pytest

from blockhaul import Extent, UntrackedError, UsageError
from blockhaul.engine.catalog import find_snapshot
from tests.support.rig import BLOCK, Rig
from tests.support.volumes import PlainSource, SparseVolume, TrackingSource, noise

MIB = 1 << 20
# Where the map gains a level.
EDGES = [0, BLOCK, 128 * BLOCK, 128**2 * BLOCK, 128**3 * BLOCK]


def near_an_edge(dice):
    nudge = dice.choice([0, 0, 1, -1, BLOCK, -BLOCK, dice.randint(-5 * BLOCK, 5 * BLOCK)])
    return max(0, dice.choice(EDGES) * dice.choice([1, 1, 2]) + nudge)


def mutate(dice, volume):
    def place():
        return min(dice.choice([near_an_edge(dice), max(0, volume.size - 9)]), volume.size)

    action = dice.choice(["write", "write", "write", "repeat", "write zeros", "zero", "resize"])
    offset = place()
    length = min(dice.choice([1, 600, BLOCK, 3 * BLOCK + 1]), volume.size - offset)
    if action == "resize":
        volume.resize(near_an_edge(dice))
    elif action == "zero":
        volume.zero(offset, dice.choice([length, max(0, place() - offset)]))
    else:
        fill = {"write": dice.randbytes(length), "repeat": b"\x07" * length}
        volume.write(fill.get(action, bytes(length)), offset)


def differing_blocks(old, new):
    def blocks(volume):
        pages = volume.content()[1].items()
        return {n: (page, min(BLOCK, volume.size - n * BLOCK)) for n, page in pages}

    olds, news = blocks(old), blocks(new)
    return sorted(n for n in olds.keys() | news.keys() if olds.get(n) != news.get(n))


def check_history(seed, how, tmp_path):
    dice, rig = random.Random(seed), Rig()
    volume = SparseVolume(near_an_edge(dice))
    source = TrackingSource(volume) if how == "tracked" else PlainSource(volume)
    parent, old = rig.backup(source).snapshot, volume.copy()
    for step in range(10):
        mark = len(volume.changes)
        for _ in range(dice.randint(0, 6)):
            mutate(dice, volume)
        # What was written and then cut off lies past both sizes, where no tracker reports.
        end = max(old.size, volume.size)
        volume.changes[mark:] = [
            Extent(e.offset, min(e.end, end) - e.offset)
            for e in volume.changes[mark:]
            if e.offset < end
        ]
        listed = {"parent": parent, "changed": volume.changes[mark:]} if how == "listed" else {}
        result = rig.backup(source, **listed)
        snapshot = result.snapshot
        assert (result.tracking["disk"] == "used") == (how != "scanned")
        assert result.warnings == ()
        assert snapshot.members[0].root == rig.backup(volume, f"{step}").snapshot.members[0].root
        stored = find_snapshot(rig.inside(), snapshot.id).record.members[0]
        assert stored.blocks == len(volume.content()[1])

        assert rig.restored(snapshot) == volume.content()
        dirty = old.copy()
        dirty.resize(volume.size)
        rig.repo.restore(snapshot, dirty, overwrite=True)
        assert dirty.content() == volume.content()
        if volume.size < 8 * MIB:
            rig.repo.restore(snapshot, tmp_path / snapshot.id)
            assert rig.streamed(snapshot) == (tmp_path / snapshot.id).read_bytes() == volume.bytes()

        (diff,) = rig.repo.diff(parent, snapshot).members
        blocks = [n for e in diff.extents for n in range(e.offset // BLOCK, -(-e.end // BLOCK))]
        assert blocks == differing_blocks(old, volume)
        assert (diff.change == "same") == (old.content() == volume.content())
        parent, old = snapshot, volume.copy()
    assert rig.repo.verify(read_data=True).ok


@pytest.mark.parametrize("how", ["listed", "tracked", "scanned"])
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_an_incremental_equals_a_full_read_whatever_was_done(seed, how, tmp_path):
    check_history(f"{seed} {how}", how, tmp_path)


@pytest.mark.parametrize("write", [False, True])
@pytest.mark.parametrize(("old_size", "new_size"), list(itertools.permutations(EDGES, 2)))
def test_a_resize_keeps_what_was_there_whatever_the_depth_of_the_map(
    rig, old_size, new_size, write
):
    volume = SparseVolume(old_size, {edge - 1: b"x" for edge in EDGES if 0 < edge <= old_size})
    parent = rig.backup(volume).snapshot
    volume.resize(new_size)
    if write and new_size:
        volume.write(b"y", new_size - 1)
    result = rig.backup(
        volume, parent=parent, changed=[Extent(new_size - 1, 1)] if write and new_size else []
    )
    assert result.tracking == {"disk": "used"}
    assert rig.restored(result.snapshot) == volume.content()


def test_changes_under_more_nodes_than_are_written_at_once_all_arrive(rig):
    step = 128**2 * BLOCK
    volume = SparseVolume(140 * step, {n * step: b"old %d" % n for n in range(140)})
    source = TrackingSource(volume)
    rig.backup(source)
    volume.resize(300 * step)
    for n in range(1, 300):
        volume.write(b"new %d" % n, n * step + n % 3 * 128 * BLOCK)
    result = rig.backup(source)
    assert result.tracking == {"disk": "used"}
    assert rig.restored(result.snapshot) == volume.content()


def test_a_trim_uploads_no_data_and_restores_as_zeros(rig):
    volume = SparseVolume.numbered(512)
    source = TrackingSource(volume)
    rig.backup(source)
    volume.zero(64 * BLOCK, 384 * BLOCK)
    with rig.new_objects("data/") as packs:
        result = rig.backup(source)
    assert (packs, result.tracking) == ([], {"disk": "used"})
    assert rig.restored(result.snapshot) == volume.content()


def test_what_a_shrink_cut_off_stays_zero_when_the_volume_grows_again(rig):
    volume = SparseVolume.numbered(8 * MIB // BLOCK)
    history = [(rig.backup(volume).snapshot, volume.content())]
    for size in (12 * MIB, 6 * MIB, 12 * MIB):
        volume.resize(size)
        changed = [Extent(11 * MIB, 4)] if len(history) == 1 else []
        if changed:
            volume.write(b"late", 11 * MIB)
        result = rig.backup(volume, parent=history[-1][0], changed=changed)
        assert result.tracking == {"disk": "used"}
        history.append((result.snapshot, volume.content()))
    for snapshot, content in history:
        assert rig.restored(snapshot) == content
    assert rig.streamed("disk")[6 * MIB :] == bytes(6 * MIB)


def test_a_tracker_that_lists_everything_costs_reads_and_no_uploads(rig):
    volume = SparseVolume.numbered(256)
    source = TrackingSource(volume)
    source.report = lambda changes: [Extent(0, volume.size)]
    rig.backup(source)
    volume.write(b"new", 9 * BLOCK)
    result = rig.backup(source)
    assert (result.bytes_read, result.bytes_new) == (volume.size, BLOCK)


def test_a_tracked_backup_reads_its_changes_and_a_few_spots(rig):
    volume = SparseVolume.numbered(1000)
    source = TrackingSource(volume)
    rig.backup(source)
    volume.write(b"new", 9 * BLOCK)
    assert BLOCK < rig.backup(source).bytes_read <= 9 * BLOCK


def lose_the_bitmap(changes):
    yield from changes[:1]
    raise UntrackedError("the bitmap was lost")


@pytest.mark.parametrize(
    ("report", "reason"),
    [
        (lose_the_bitmap, "the bitmap was lost"),
        (lambda changes: [Extent(0, 1 << 40)], "past the volume's"),
        (lambda changes: [Extent(-BLOCK, 2 * BLOCK)], "negative"),
        (lambda changes: [Extent(10 * BLOCK, -BLOCK)], "negative"),
        (None, "does not track"),
    ],
)
def test_tracking_that_is_lost_or_senseless_means_a_full_read_and_a_warning(rig, report, reason):
    volume = SparseVolume.numbered(200)
    source = TrackingSource(volume)
    rig.backup(source)
    volume.write(b"new", 9 * BLOCK)
    source.report = report
    result = rig.backup(source if report else PlainSource(volume))
    assert reason in result.tracking["disk"]
    assert [warning for warning in result.warnings if reason in warning]
    assert rig.restored(result.snapshot) == volume.content()


@pytest.mark.parametrize(
    ("options", "reason"), [({"rescan": True}, "rescan"), ({"block_size": 2 * BLOCK}, "block size")]
)
def test_a_rescan_or_another_block_size_reads_everything(rig, options, reason):
    volume = SparseVolume.numbered(200)
    source = TrackingSource(volume)
    rig.backup(source)
    volume.pages[77] = b"behind the tracker's back"
    result = rig.backup(source, **options)
    assert reason in result.tracking["disk"]
    assert rig.restored(result.snapshot) == volume.content()


@pytest.mark.parametrize("lie", ["rewritten", "wiped", "filled"])
def test_the_spot_check_catches_a_change_list_that_hides_a_lot(rig, lie):
    if lie == "filled":
        old, new = SparseVolume(300 * BLOCK), SparseVolume.numbered(300)
    else:  # so thin that a block chosen blindly is a hole
        old = SparseVolume(1 << 44, {n << 40: b"old" for n in range(16)})
        new = SparseVolume(1 << 44, {n << 40: b"new" for n in range(16) if lie == "rewritten"})
    result = rig.backup(new, parent=rig.backup(old).snapshot, changed=[])
    assert "has changed, though it was said not to" in result.tracking["disk"]
    assert "said not to" in result.warnings[0]
    assert rig.restored(result.snapshot) == new.content()


def test_comparing_with_the_source_reads_what_it_calls_holes(rig):
    volume = SparseVolume.numbered(3)
    volume.holes_are_certain = False
    volume.extents = lambda offset, length: iter([Extent(0, BLOCK)])
    rig.backup(volume)
    result = rig.repo.verify(against=PlainSource(volume))
    assert not result.ok
    assert result.differing[0].extents == (Extent(BLOCK, 2 * BLOCK),)


@pytest.mark.parametrize("extent", [(-1, 1), (0, -1), (0.5, 1), ("0", 1), (True, 1)])
def test_a_malformed_change_list_is_refused(rig, extent):
    parent = rig.backup(SparseVolume(9)).snapshot
    with pytest.raises(UsageError, match="changed extent 1"):
        rig.backup(SparseVolume(9), parent=parent, changed=[extent])


def test_a_change_list_needs_its_parent(rig):
    with pytest.raises(UsageError, match="needs --parent"):
        rig.backup(SparseVolume(9), changed=[])


def test_a_diff_across_block_sizes_covers_the_change_and_says_it_is_rough(rig):
    old = rig.backup(SparseVolume(MIB, {0: noise(10)})).snapshot
    new = rig.backup(SparseVolume(MIB, {8 * BLOCK: noise(10)}), block_size=2 * BLOCK).snapshot
    (diff,) = rig.repo.diff(old, new).members
    assert (diff.exact, diff.extents) == (False, (Extent(0, BLOCK), Extent(8 * BLOCK, 2 * BLOCK)))


@pytest.mark.parametrize("stale", [b"", b"stale"])
def test_a_shrink_and_regrowth_that_the_tracker_misses_is_always_caught(rig, stale):
    volume = SparseVolume.numbered(3000)
    volume.resize(4000 * BLOCK)
    parent = rig.backup(volume).snapshot
    volume.resize((3998 if stale else 2998) * BLOCK)
    volume.resize(4000 * BLOCK)
    volume.write(stale, 3998 * BLOCK)
    changed = [Extent(number * BLOCK, BLOCK) for number in (2999, 3999)]
    result = rig.backup(volume, parent=parent, changed=changed)
    assert rig.restored(result.snapshot) == volume.content()

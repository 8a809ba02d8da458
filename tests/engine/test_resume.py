"""Checkpoints, and going on from them after a crash."""

import contextlib
import itertools
import random
import threading

import pytest

from blockhaul import (
    Budget,
    Capture,
    CapturedVolume,
    Extent,
    StoreError,
    UntrackedError,
    VolumeError,
)
from blockhaul.engine.catalog import find_snapshot
from blockhaul.engine.runs import coarsened
from blockhaul.repository import leases
from tests.support.rig import BLOCK, Rig
from tests.support.volumes import PlainSource, SparseVolume, TrackingSource, noise

LEAF = 128 * BLOCK
ALWAYS = {"checkpoint_every": 0}


def spread(leaves, label=b"old"):
    """Two blocks in each leaf."""
    offsets = [leaf * LEAF + block * BLOCK for leaf in range(leaves) for block in (0, 70)]
    return SparseVolume(leaves * LEAF, {offset: b"%s %d" % (label, offset) for offset in offsets})


def crash(rig, source, after, name="disk", **options):
    """Nothing lands after that many checkpoints. Returns whether the backup got so far."""
    commits = itertools.count(1)
    is_dead = False

    def before(verb, object_name):
        if is_dead:
            raise StoreError("killed")

    def landed(verb, object_name):
        nonlocal is_dead
        if verb == "put" and object_name.startswith("snapshots/"):
            is_dead = next(commits) == after

    rig.store.before, rig.store.after = before, landed
    with contextlib.suppress(StoreError):
        rig.backup(source, name, **ALWAYS, **options)
    rig.store.before = rig.store.after = lambda verb, object_name: None
    return is_dead


class ComparingSource(PlainSource):
    """As EBS does, it reports what differs now, and not all that was written in between.

    With `keeps_failed`, the state of a backup that failed stays, as a user's snapshot would.
    """

    def __init__(self, volumes, *, keeps_failed):
        super().__init__(volumes)
        self.keeps_failed = keeps_failed
        self.states = {}
        self.tokens = map(str, itertools.count())

    @contextlib.contextmanager
    def capture(self, request):
        self.parent_tokens = request.parent_tokens()
        if not self.keeps_failed:
            self.states = {t: self.states[t] for t in self.parent_tokens if t in self.states}
        yield Capture([self.captured(*item) for item in self.volumes.items()])

    def captured(self, name, volume):
        def changes_since(token):
            if token not in self.states:
                raise UntrackedError("that state is gone")
            old, new = self.states[token].content()[1], volume.content()[1]
            return [
                Extent(n * BLOCK, 1) for n in old.keys() | new.keys() if old.get(n) != new.get(n)
            ]

        self.states[token := next(self.tokens)] = volume.copy()
        return CapturedVolume(name, volume, token=token, changes_since=changes_since)


def test_checkpoints_leave_no_trace_in_the_snapshot(rig):
    volume = spread(6)
    result = rig.backup(volume, **ALWAYS)
    assert len(rig.memory.names("snapshots/")) == 6
    assert (rig.ids(), result.snapshot.parent, result.resumed) == (
        [result.snapshot.id],
        None,
        False,
    )
    assert rig.restored("disk") == volume.content()
    assert result.snapshot.members[0].root == rig.backup(volume, "b").snapshot.members[0].root


def test_a_short_backup_makes_no_checkpoint(rig):
    rig.backup(spread(6))
    assert len(rig.memory.names("snapshots/")) == 1


def test_a_resume_uploads_only_the_rest_though_a_prune_ran_and_the_index_is_lost(rig):
    volume = spread(10)
    assert crash(rig, volume, after=9)
    rig.repo.prune(max_unused=0)
    for name in rig.memory.names("index/"):
        rig.memory.delete(name)
    assert rig.ids() == []
    result = rig.backup(volume)
    assert (result.resumed, result.bytes_new, result.snapshot.parent) == (True, 2 * BLOCK, None)
    assert rig.restored("disk") == volume.content()


@pytest.mark.slow
def test_a_resume_of_an_unchanged_snapshot_reads_only_the_rest(rig):
    source = TrackingSource(spread(100))
    assert crash(rig, source, after=90)
    result = rig.backup(source)
    assert 20 * BLOCK <= result.bytes_read <= (20 + 8) * BLOCK
    assert rig.restored("disk") == source.volumes["disk"].content()


def test_a_second_crash_keeps_what_the_first_run_stored(rig):
    volume = spread(10)
    assert crash(rig, volume, after=9)
    assert crash(rig, volume, after=1)
    rig.repo.prune(max_unused=0)
    assert rig.backup(volume).bytes_new == 2 * BLOCK


def test_a_block_that_changed_back_since_the_checkpoint_is_read_again(rig):
    volume = spread(40)
    source = ComparingSource(volume, keeps_failed=False)
    first = rig.backup(source).snapshot
    before = volume.copy()
    for leaf in (3, 20, 30):
        volume.write(b"new", leaf * LEAF)
    assert crash(rig, source, after=2)
    volume.pages = before.pages
    result = rig.backup(source)
    assert source.parent_tokens == ["0"]
    assert (result.tracking["disk"], result.snapshot.parent) == ("used", first.id)
    assert result.snapshot.members[0].root == first.members[0].root


def test_given_changes_count_from_the_parent_and_not_from_the_checkpoint(rig):
    volume = spread(40)
    first = rig.backup(volume).snapshot
    volume.changes.clear()
    for leaf in range(10):
        volume.write(b"new %d" % leaf, leaf * LEAF)
    assert crash(rig, volume, after=9, parent=first, changed=volume.changes)
    result = rig.backup(volume, parent=first, changed=volume.changes)
    assert (result.resumed, result.tracking["disk"], result.bytes_new) == (True, "used", BLOCK)
    assert rig.restored("disk") == volume.content()


def test_members_still_to_come_outlive_a_prune_of_the_parent_in_mid_backup(rig):
    volumes = {"a": spread(3, b"a"), "b": spread(3, b"b")}
    source = TrackingSource(volumes)
    first = rig.backup(source).snapshot
    rig.repo.forget(first)
    for leaf in range(3):
        volumes["a"].write(b"new %d" % leaf, leaf * LEAF)
    rig.store.once("after", "put", "snapshots/", lambda _: rig.repo.prune(grace=0, max_unused=0))
    result = rig.backup(source, **ALWAYS)
    assert not any(name.endswith(first.id) for name in rig.memory.names("snapshots/"))
    assert (result.tracking, result.bytes_new) == ({"a": "used", "b": "used"}, 3 * BLOCK)
    for name, volume in volumes.items():
        assert rig.restored("disk", name) == volume.content()


def test_a_capture_that_was_not_held_makes_no_checkpoint(rig):
    def confirm():
        raise VolumeError("the hold was lost")

    class Slipping(PlainSource):
        @contextlib.contextmanager
        def capture(self, request):
            yield Capture([CapturedVolume("disk", spread(3))], confirm=confirm)

    with pytest.raises(VolumeError, match="hold was lost"):
        rig.backup(Slipping({}), **ALWAYS)
    assert not rig.backup(spread(3)).resumed


@pytest.mark.slow
def test_packs_stored_since_the_last_checkpoint_are_found_through_the_index():
    rig = Rig(block_size=256 << 10)
    volume = SparseVolume.of(noise(100 << 20))

    def die(name):
        raise StoreError("killed")

    rig.store.once("after", "put", "index/", die)
    with pytest.raises(StoreError, match="killed"):
        rig.backup(volume, budget=Budget(cpus=1, memory=128 << 20))
    assert 0 < rig.backup(volume).bytes_new <= volume.size - (24 << 20)


def test_a_backup_shows_that_it_is_alive_while_its_source_stalls(rig, monkeypatch):
    monkeypatch.setattr(leases, "BEAT_INTERVAL", 0.01)
    beaten = threading.Event()
    rig.store.after = lambda verb, name: name.startswith("leases/") and "." in name and beaten.set()
    rig.store.once("before", "put", "data/", lambda _: beaten.wait(30))
    snapshot = rig.backup(spread(1)).snapshot
    assert f"leases/0/{snapshot.id}.1" in rig.memory.objects


def test_coarsening_closes_the_narrowest_gaps():
    runs = [range(1), range(2, 3), range(10, 11), range(13, 14), range(30, 31)]
    assert coarsened(runs, 3) == [range(3), range(10, 14), range(30, 31)]
    assert coarsened(runs, 5) == runs


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_any_history_of_changes_and_crashes_ends_in_an_exact_snapshot(rig, seed):
    rng = random.Random(seed)
    sizes = [3 * LEAF + 100, 6 * LEAF, 128 * LEAF, 131 * LEAF + 7]
    volumes = {name: SparseVolume(rng.choice(sizes)) for name in "ab"[: rng.randint(1, 2)]}
    source = ComparingSource(volumes, keeps_failed=seed % 2) if seed % 3 else PlainSource(volumes)
    for step in range(7):
        for volume in volumes.values():
            if rng.random() < 0.3:
                volume.resize(rng.choice(sizes))
            for _ in range(rng.randint(0, 9)):
                leaf, block = rng.choice([0, 1, 2, 3, 5, 127, 128, 130]), rng.choice([0, 1, 127])
                if (offset := leaf * LEAF + block * BLOCK) < volume.size:
                    volume.write(rng.choice([b"\0\0", b"aa", rng.randbytes(2)]), offset)
        if step < 6 and rng.random() < 0.6:
            crash(rig, source, after=rng.randint(1, 4))
            continue
        snapshot = rig.backup(source, checkpoint_every=rng.choice([0, None])).snapshot
        for member in find_snapshot(rig.inside(), snapshot.id).record.members:
            assert rig.restored(snapshot, member.name) == volumes[member.name].content()
            assert member.blocks == len(volumes[member.name].content()[1])

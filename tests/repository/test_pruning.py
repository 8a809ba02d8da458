"""The backup's and the reader's side of the pruning protocol, against hand-written prunes."""

import msgspec
import pytest

from blockhaul import BlockhaulError, Budget, DamageError, NoSnapshotError, RetryPolicy, StoreError
from blockhaul.engine.catalog import find_snapshot
from blockhaul.repository.prunes import look, record_name
from blockhaul.repository.repo import open_repo
from blockhaul.runtime.errors import TransientStoreError
from blockhaul.runtime.job import Job
from tests.support.prunes import HandPrune
from tests.support.rig import BLOCK, NO_RETRIES, Rig
from tests.support.volumes import PlainSource, SparseVolume, noise


@pytest.fixture(params=[False, True], ids=["unordered", "ordered"])
def rig(request):
    return Rig(retry=RetryPolicy(), page_size=1, in_order=request.param)


@pytest.fixture
def prune(rig):
    return HandPrune(rig)


@pytest.fixture
def volume():
    return SparseVolume.of(noise(20 * BLOCK))


def packs(rig):
    return rig.memory.names("data/") + rig.memory.names("meta/")


def lose_reply(_):
    raise TransientStoreError("the reply was lost")


def test_a_backup_takes_a_lease_first_commits_last_and_deletes_nothing(rig, prune, volume):
    prune.whole(1)
    prune.plan(2)
    snapshot = rig.backup(volume).snapshot
    puts = rig.store.requests("put")
    assert puts[0] == f"leases/2/{snapshot.id}"
    assert puts[-1].endswith(f"-2-{snapshot.id}")
    assert rig.store.requests("put", "index/2/")
    assert rig.store.log[-1] == ("list", "prunes/")
    assert rig.store.requests("delete") == []


def test_a_plan_between_the_first_look_and_the_lease_makes_the_backup_start_over(
    rig, prune, volume
):
    rig.store.once("before", "put", "leases/", lambda _: prune.plan(1))
    snapshot = rig.backup(volume).snapshot
    (abandoned,) = rig.memory.names("leases/0/")
    assert rig.memory.names("leases/1/") == [f"leases/1/{snapshot.id}"]
    assert any(name.endswith(abandoned[-32:]) for name in rig.memory.names("snapshots/"))
    assert rig.ids() == [snapshot.id]


@pytest.mark.parametrize("explicit", [False, True])
def test_a_parent_that_the_open_plan_drops_is_not_built_on(rig, prune, volume, explicit):
    old = rig.backup(volume).snapshot
    doomed = packs(rig)
    prune.plan(1, drop=[old], packs=doomed)
    result = rig.backup(volume, **({"parent": old, "changed": []} if explicit else {}))
    prune.verdict(1)
    prune.sweep([old], doomed)
    assert result.snapshot.parent is None
    assert rig.streamed("disk") == volume.bytes()


def test_a_backup_between_verdict_and_sweep_builds_on_what_stays(rig, prune, volume):
    kept = rig.backup(volume).snapshot
    volume.write(noise(5 * BLOCK, 1), 0)
    with rig.new_objects(("data/", "meta/")) as doomed:
        dropped = rig.backup(volume).snapshot
    prune.plan(1, drop=[dropped], packs=doomed)
    prune.verdict(1, stay=[kept])
    snapshot = rig.backup(volume).snapshot
    assert rig.ids() == [kept.id, snapshot.id]
    prune.sweep([dropped], doomed)
    assert snapshot.parent == kept.id
    assert rig.streamed(snapshot) == volume.bytes()


def test_a_parent_whose_forgetting_was_undone_is_built_on_once_the_prune_is_done(
    rig, prune, volume
):
    old = rig.backup(volume).snapshot
    prune.plan(1, drop=[old], packs=packs(rig))
    prune.verdict(1, stay=[old])
    prune.done(1)
    result = rig.backup(volume)
    assert (result.snapshot.parent, result.bytes_new) == (old.id, 0)


def test_a_verdict_that_a_listing_misses_is_known_from_its_done(rig, prune, volume):
    """A listing need not show what is written while it runs."""
    old = rig.backup(volume).snapshot
    prune.plan(1, drop=[old], packs=packs(rig))
    prune.verdict(1)
    prune.done(1)
    real = rig.memory.list_page

    def without_the_verdict(prefix, token):
        page = real(prefix, token)
        return page._replace(objects=[o for o in page.objects if "verdict" not in o.name])

    rig.memory.list_page = without_the_verdict
    assert rig.ids() == []
    assert rig.backup(volume).snapshot.parent is None


def test_a_lost_verdict_lets_snapshots_be_read_and_not_built_on(rig, prune, volume):
    old = rig.backup(volume).snapshot
    prune.whole(1)
    prune.plan(2)
    rig.memory.delete(record_name(1, "verdict"))
    rig.memory.delete(record_name(1, "done"))
    assert rig.streamed(old) == volume.bytes()
    result = rig.backup(volume)
    assert (result.snapshot.parent, result.bytes_new) == (None, volume.size)
    assert "verdict is missing" in result.warnings[0]


def test_a_fenced_backup_fails_and_its_source_does_not_move_on(rig, prune, volume):
    source = PlainSource(volume)
    rig.store.once("before", "put", "data/", lambda _: prune.fence(*rig.memory.names("leases/")))
    with pytest.raises(BlockhaulError, match="took this backup for dead"):
        rig.backup(source)
    assert (rig.ids(), source.commits) == ([], 0)


def test_a_backup_that_commits_after_its_fence_was_swept_never_counts(rig, prune, volume):
    rig.store.once("before", "put", "snapshots/", lambda _: prune.whole(1, packs=packs(rig)))
    with pytest.raises(BlockhaulError, match="took this backup for dead"):
        rig.backup(volume)
    (zombie,) = rig.memory.names("snapshots/")
    assert (rig.ids(), rig.repo.stats().snapshots, rig.repo.verify().ok) == ([], 0, True)
    for spelling in ("disk", "latest", zombie[-32:]):
        with pytest.raises(NoSnapshotError):
            rig.repo.find(spelling)
    assert rig.backup(volume).snapshot.parent is None
    assert rig.streamed("disk") == volume.bytes()


def test_a_parent_that_stops_counting_before_the_second_look_is_given_up(rig, prune, volume):
    rig.backup(volume)
    prune.plan(1)
    doomed = packs(rig)
    rig.store.once("before", "put", "leases/", lambda _: prune.verdict(1))
    assert rig.backup(volume).snapshot.parent is None
    assert set(doomed) < set(packs(rig))


def test_a_commit_whose_reply_is_lost_still_succeeds(rig, volume):
    rig.store.once("after", "put", "snapshots/", lose_reply)
    snapshot = rig.backup(volume).snapshot
    assert len(rig.store.requests("put", "snapshots/")) == 2
    assert rig.ids() == [snapshot.id]


def test_a_commit_that_lands_again_after_it_was_pruned_is_no_success(rig, prune, volume):
    def prune_it(name):
        rig.memory.delete(name)
        prune.whole(1, packs=packs(rig))
        lose_reply(name)

    rig.store.once("after", "put", "snapshots/", prune_it)
    with pytest.raises(BlockhaulError, match="took this backup for dead"):
        rig.backup(volume)
    assert rig.ids() == []


def test_a_backup_that_a_plan_waited_for_counts(rig, prune, volume):
    rig.store.once("before", "put", "data/", lambda _: prune.plan(1))
    rig.store.once(
        "after", "put", "snapshots/", lambda _: prune.verdict(1, stay=rig.repo.snapshots())
    )
    snapshot = rig.backup(volume).snapshot
    assert rig.ids() == [snapshot.id]


@pytest.mark.parametrize(
    ("steps", "reused"),
    [
        ("", True),
        ("plan", True),
        ("plan verdict", True),
        ("plan verdict done", False),
        ("plan verdict done next", False),
    ],
)
def test_an_index_file_serves_only_until_the_next_prune_is_done(rig, prune, volume, steps, reused):
    rig.backup(volume, "a")
    for step in steps.split():
        prune.plan(2) if step == "next" else getattr(prune, step)(1)
    assert rig.backup(volume, "b").bytes_new == (0 if reused else volume.size)


def test_no_block_is_taken_from_a_pack_of_the_open_plan(rig, prune, volume):
    old = rig.backup(volume, "a").snapshot
    prune.plan(1, drop=[old], packs=rig.memory.names("data/"))
    assert rig.backup(volume, "b").bytes_new == volume.size


@pytest.mark.parametrize("late", [False, True])
def test_a_clone_takes_neither_nodes_nor_a_dropped_snapshots_blocks(rig, prune, volume, late):
    rig.backup(volume, "a")
    volume.write(noise(5 * BLOCK, 1), 15 * BLOCK)
    with rig.new_objects(("data/", "index/")) as added:
        dropped = rig.backup(volume, "a").snapshot
    doomed = added + rig.memory.names("meta/")
    rig.memory.delete(doomed.pop(1))  # only its map leads to the newer blocks

    def plan(_=None):
        prune.plan(1, drop=[dropped], packs=doomed)

    rig.store.once("before", "list", "index/", plan) if late else plan()
    assert rig.backup(volume, "b").bytes_new == 5 * BLOCK
    prune.sweep([dropped], doomed)
    assert rig.streamed("b") == volume.bytes()


def test_a_checkpoint_is_neither_listed_nor_restored(rig, volume):
    repo = rig.inside()
    stored = find_snapshot(repo, rig.backup(volume).snapshot.id)
    rig.memory.delete(stored.key.object_name)
    repo.write_record(stored.key.object_name, msgspec.structs.replace(stored.record, partial=True))
    assert rig.ids() == []


def test_equal_nodes_are_followed_each_to_its_own_blocks(rig, prune, volume):
    first = rig.backup(volume, "a").snapshot
    (lost,) = rig.memory.names("data/")
    prune.whole(1, stay=[first])
    second = rig.backup(volume, "b").snapshot
    rig.memory.delete(lost)
    assert first.members[0].root == second.members[0].root
    assert [each.snapshot for each in rig.repo.verify().damaged] == [first.id]
    assert rig.streamed(second) == volume.bytes()


@pytest.fixture
def half_dead(rig, prune, volume):
    """The pack whose first five blobs no snapshot needs."""
    old = rig.backup(volume).snapshot
    (pack,) = rig.memory.names("data/")
    volume.zero(0, 5 * BLOCK)
    prune.whole(1, stay=[rig.backup(volume).snapshot], drop=[old])
    return pack


def test_shrunk_packs_are_read_verified_and_built_on(rig, prune, volume, half_dead):
    prune.shrink(half_dead, dead=range(5))
    for pack in rig.memory.names("meta/"):
        prune.shrink(pack)
    assert rig.streamed("disk") == volume.bytes()
    assert rig.backup(volume).bytes_new == 0
    assert rig.restored("disk") == volume.content()
    assert rig.repo.verify(read_data=True).ok


@pytest.mark.parametrize("request_number", [1, 2])
def test_a_reader_sleeps_through_two_shrinks(rig, prune, volume, half_dead, request_number):
    first, gets = prune.shrink(half_dead, dead=[0]), []

    def shrink_twice(verb, name):
        gets.extend([name] * ((verb, name) == ("get", first)))
        if len(gets) == request_number and first in rig.memory.objects:
            prune.shrink(prune.shrink(first, dead=[1]), dead=[2, 3])

    rig.store.before = shrink_twice
    assert rig.streamed("disk") == volume.bytes()
    assert first not in rig.memory.objects


def test_a_reader_does_not_believe_one_empty_listing(rig, prune, volume, half_dead):
    name = prune.shrink(half_dead, dead=[0])
    content = rig.memory.objects.pop(name)
    rig.store.once("after", "list", "data/", lambda _: rig.memory.put(name, content))
    assert rig.streamed("disk") == volume.bytes()


def test_a_reader_finds_a_healed_generation_behind_a_bad_one(rig, prune, volume, half_dead):
    content = rig.memory.objects[half_dead]
    prune.shrink(half_dead, dead=[0])
    rig.memory.put(half_dead, content)
    rig.memory.flip(half_dead, 9 * BLOCK)
    assert rig.streamed("disk") == volume.bytes()


def test_a_blob_that_a_shrink_wrongly_dropped_is_damage(rig, prune, half_dead):
    prune.shrink(half_dead, dead=[7])
    with pytest.raises(DamageError, match="no longer holds blob 7"):
        rig.streamed("disk")
    assert "lacks blobs" in rig.repo.verify().problems[0]


def test_a_pack_that_is_listed_and_never_found_is_not_called_damage(rig, half_dead):
    content, real = rig.memory.objects[half_dead], rig.memory.objects
    rig.store.before = lambda verb, name: (
        real.pop(half_dead, None) if verb == "get" else real.update({half_dead: content})
    )
    with pytest.raises(StoreError, match="keeps listing"):
        rig.streamed("disk")


def test_a_snapshot_that_is_pruned_during_a_verify_is_no_damage(rig, prune, volume):
    old = rig.backup(volume).snapshot
    (pack,) = rig.memory.names("data/")
    volume.zero(0, 5 * BLOCK)
    new = rig.backup(volume).snapshot

    def prune_the_old_one(_):
        prune.whole(1, stay=[new], drop=[old])
        prune.shrink(pack, dead=range(5))

    rig.store.once("before", "list", "data/", prune_the_old_one)
    result = rig.repo.verify(read_data=True)
    assert (result.problems, result.snapshots) == ((), 1)
    assert rig.memory.names("checks/damage/") == []


def test_dead_blobs_that_go_during_a_verify_are_no_damage(rig, prune, half_dead):
    rig.store.once("after", "get", "data/", lambda _: prune.shrink(half_dead, dead=range(5)))
    assert rig.repo.verify(read_data=True).problems == ()


def test_a_look_reads_only_the_newest_records(rig, prune):
    for number in range(1, 12):
        prune.whole(number)
    prune.plan(12)
    assert look(open_repo(rig.store, NO_RETRIES, Job(), lambda: rig.secret)).number == 12
    assert rig.store.requests("get", "prunes/") == [
        record_name(12, "plan"),
        record_name(11, "verdict"),
    ]
    if rig.memory.lists_in_order:
        assert len(rig.store.requests("list", "prunes/")) == 4  # a page for each record


@pytest.mark.slow
def test_a_restore_from_many_shrunk_packs_lists_them_together():
    rig, volume = Rig(), SparseVolume(200 * BLOCK)
    for number in range(100):
        volume.write(b"pack %d" % number, number * BLOCK)
        rig.backup(volume, ageing=0)
    prune = HandPrune(rig)
    for pack in rig.memory.names("data/"):
        prune.shrink(pack)
    rig.store.log.clear()
    budget = Budget(cpus=1, memory=128 << 20)
    rig.repo.restore("disk", restored := SparseVolume(volume.size), overwrite=True, budget=budget)
    assert restored.content() == volume.content()
    assert "data/" in rig.store.requests("list")
    assert len(rig.store.requests("get", "data/")) + len(rig.store.requests("list", "data/")) < 400

"""What a prune frees, leaves and refuses. tests/simulation has its races with other jobs."""

import pytest

from blockhaul import BlockhaulError, DamageError, Repository, StoreError, UsageError
from blockhaul.cli.commands.prune import prune_lines
from blockhaul.engine.prune import plan, supersede_records
from blockhaul.repository.prunes import record_name
from blockhaul.runtime.errors import DeniedError, StoreFullError
from tests.support.prunes import HandPrune
from tests.support.repairs import BLOB, is_sound, known_damage, one_pack, repair
from tests.support.rig import BLOCK, Rig, new_secret
from tests.support.volumes import SparseVolume, noise

NOW = {"grace": 0}
ALL = {"grace": 0, "max_unused": 0}
MINUTE, DAY = 60, 86400


@pytest.fixture
def volume():
    return SparseVolume.of(noise(40 * BLOCK))


@pytest.fixture
def old(rig, volume):
    """A forgotten snapshot, a quarter of whose pack the newer one does not need."""
    snapshot = rig.backup(volume).snapshot
    volume.write(noise(10 * BLOCK, 1), 5 * BLOCK)
    rig.backup(volume)
    rig.repo.forget(snapshot)
    return snapshot


@pytest.fixture
def other(rig):
    """A forgotten snapshot that shares nothing."""
    snapshot = rig.backup(SparseVolume.of(noise(64 * BLOCK, 2)), "other").snapshot
    rig.repo.forget(snapshot)
    return snapshot


def blocks_stored(rig):
    return rig.memory.size("data/") // BLOCK


def deny(*prefixes):
    def hook(verb, name):
        if verb == "delete" and name.startswith(prefixes):
            raise DeniedError("denied")

    return hook


def leave_a_lease(rig, volume):
    def die(verb, name):
        if verb == "put" and name.startswith("snapshots/"):
            raise StoreError("killed")

    rig.store.before = die
    with pytest.raises(StoreError):
        rig.backup(volume, "killed")
    rig.store.before = lambda verb, name: None


def test_a_prune_deletes_dead_packs_shrinks_others_and_says_what_it_freed(rig, volume, old, other):
    before = rig.memory.size(("data/", "meta/"))
    result = rig.repo.prune(**NOW)
    assert (result.snapshots_removed, result.packs_shrunk, blocks_stored(rig)) == (2, 1, 40)
    assert result.bytes_freed == before - rig.memory.size(("data/", "meta/"))
    assert rig.memory.names(("leases/", "marks/", "probes/", "index/0/")) == []
    assert rig.streamed("disk") == volume.bytes()
    assert rig.repo.verify(read_data=True).ok


def test_a_dry_run_foretells_the_prune_and_changes_nothing(rig, old, other):
    before = dict(rig.memory.objects)
    told = rig.repo.prune(dry_run=True, **NOW)
    assert rig.memory.objects == before
    done = rig.repo.prune(**NOW)
    for field in ("snapshots_removed", "packs_deleted", "packs_shrunk", "bytes_used"):
        assert getattr(told, field) == getattr(done, field)
    assert told.bytes_freed == pytest.approx(done.bytes_freed, rel=0.01)


@pytest.mark.parametrize(("max_unused", "blocks"), [(30, 50), (20, 40)])
def test_packs_are_rewritten_only_past_the_allowed_waste(rig, old, max_unused, blocks):
    result = rig.repo.prune(max_unused=max_unused, **NOW)
    assert (blocks_stored(rig), result.bytes_unused // BLOCK) == (blocks, blocks - 40)


@pytest.mark.parametrize("skew", [-30 * DAY, 30 * DAY])
def test_the_grace_period_goes_by_the_stores_clock(rig, volume, skew):
    rig.memory.skew = skew
    rig.repo.forget(rig.backup(volume).snapshot)
    rig.memory.skew += 3 * DAY - MINUTE
    result = rig.repo.prune()
    assert (result.snapshots_in_grace, result.bytes_in_grace // BLOCK) == (1, 40)
    assert blocks_stored(rig) == 40
    rig.memory.skew += 2 * MINUTE
    assert (rig.repo.prune().snapshots_removed, blocks_stored(rig)) == (1, 0)


def test_a_prune_leaves_a_live_backup_to_the_next_which_fences_it_once_it_is_silent(rig, other):
    leave_a_lease(rig, SparseVolume.of(noise(BLOCK, 3)))
    (lease,) = [name for name in rig.memory.names("leases/") if other.id not in name]
    rig.memory.skew += 30 * MINUTE
    rig.memory.put(f"{lease}.1", b"a beat")
    rig.memory.skew += 30 * MINUTE
    result = rig.repo.prune(**NOW)
    assert ([each.name for each in result.waiting_for], blocks_stored(rig)) == (["killed"], 65)
    rig.memory.skew += 11 * MINUTE
    result = rig.repo.prune(**NOW)
    assert (result.waiting_for, result.backups_fenced, blocks_stored(rig)) == ((), 1, 0)
    assert rig.memory.names(("leases/", "snapshots/")) == []


def test_a_prune_that_is_told_to_wait_does(rig, volume, monkeypatch):
    def pass_time(job, seconds):
        rig.memory.skew += 15 * MINUTE

    monkeypatch.setattr("blockhaul.runtime.job.Job.sleep", pass_time)
    leave_a_lease(rig, volume)
    result = rig.repo.prune(wait=True)
    assert (result.backups_fenced, blocks_stored(rig), rig.memory.skew) == (1, 0, 45 * MINUTE)
    assert "waiting for the backup of killed" in result.warnings[0]


def test_the_merged_index_finds_what_lives_and_not_what_died(rig, volume, old):
    first = rig.streamed("disk")
    rig.repo.prune(max_unused=100, **NOW)
    rig.repo.prune(**ALL)
    assert len(rig.memory.names("index/")) == 1
    assert rig.backup(SparseVolume.of(first), "clone").bytes_new == 0
    assert rig.backup(SparseVolume.of(noise(40 * BLOCK)), "revived").bytes_new == 10 * BLOCK


@pytest.mark.parametrize("area", ["snapshots/", "meta/"])
@pytest.mark.parametrize("fault", ["flipped", "outage"])
def test_nothing_is_deleted_while_a_snapshot_or_map_is_unreadable(rig, volume, other, area, fault):
    with rig.new_objects(area) as added:
        rig.backup(volume)

    def fail(verb, name):
        if (verb, name) == ("get", added[0]):
            raise StoreError("down")

    rig.memory.flip(added[0], 40) if fault == "flipped" else setattr(rig.store, "before", fail)
    before = dict(rig.memory.objects)
    with pytest.raises(DamageError if fault == "flipped" else StoreError, match=r"deletes no|down"):
        rig.repo.prune(**ALL)
    assert rig.memory.objects == before


def test_forgetting_an_unreadable_snapshot_lets_the_prune_go_on(rig, volume):
    snapshot = rig.backup(volume).snapshot
    rig.memory.flip(*rig.memory.names("snapshots/"), 40)
    rig.repo.forget(snapshot)
    rig.repo.prune(**NOW)
    assert rig.memory.names(("data/", "meta/", "snapshots/")) == []


@pytest.mark.parametrize("prefix", ["data/", "marks/", "snapshots/", "leases/"])
def test_a_listing_that_fails_deletes_nothing(rig, old, prefix):
    def fail(verb, name):
        if verb == "list" and name.startswith(prefix):
            raise StoreError("there are more keys, and no way to reach them")

    rig.store.before = fail
    with pytest.raises(StoreError, match="more keys"):
        rig.repo.prune(**ALL)
    assert rig.store.requests("delete", ("data/", "meta/", "snapshots/")) == []


def test_a_blob_that_reads_back_wrong_is_not_copied_over_its_pack(rig, volume, old):
    pack = max(rig.memory.names("data/"), key=lambda name: len(rig.memory.objects[name]))
    rig.memory.flip(pack, 100)
    result = rig.repo.prune(**NOW)
    (deferred,) = result.deferred
    assert (deferred.objects, "damaged" in deferred.reason) == (1, True)
    assert result.damaged_packs == (pack.removesuffix(".0"),)
    assert pack in rig.memory.objects
    assert rig.backup(volume).bytes_new == BLOCK
    assert rig.streamed("disk") == volume.bytes()


def test_a_write_only_key_prunes(rig, volume, old):
    rig.repo.add_key(secret := new_secret(), write_only=True)
    assert Repository.open(rig.store, secret).prune(**NOW).packs_shrunk == 1
    assert rig.streamed("disk") == volume.bytes()


def test_denied_deletes_are_deferred_and_nothing_is_rewritten(rig, volume, old, other):
    rig.store.before = deny("")
    result = rig.repo.prune(**NOW)
    assert (result.bytes_freed, result.packs_shrunk, blocks_stored(rig)) == (0, 0, 114)
    assert result.deferred[0].bytes // BLOCK == 64
    assert len(rig.ids()) == 1
    rig.store.before = deny()
    assert (rig.repo.prune(**NOW).deferred, blocks_stored(rig)) == ((), 40)


def test_a_pack_that_cannot_be_deleted_yet_is_shrunk_only_once(rig, old):
    rig.store.before = deny("data/")
    assert [rig.repo.prune(**NOW).packs_shrunk for _ in range(2)] == [1, 0]
    rig.store.before = deny()
    rig.repo.prune(**NOW)
    assert blocks_stored(rig) == 40


def test_a_store_with_no_byte_free_is_forgotten_from_and_pruned(rig, volume, old):
    big = rig.backup(SparseVolume.of(noise(64 * BLOCK, 2)), "other").snapshot
    rig.memory.quota = rig.memory.size()
    rig.repo.forget(big)
    rig.memory.quota = rig.memory.size()
    rig.repo.prune(**NOW)
    assert blocks_stored(rig) == 40
    assert rig.streamed("disk") == volume.bytes()


def test_the_reserve_spares_the_index_and_comes_back(rig, volume, old, other):
    rig.memory.quota = rig.memory.size()
    assert rig.repo.prune(**NOW).warnings == ()
    assert len(rig.memory.names("reserve/")) == 1


def test_a_shrink_with_no_room_is_deferred(rig, volume, old):
    rig.memory.quota = rig.memory.size()
    (deferred,) = rig.repo.prune(**NOW).deferred
    assert "no room" in deferred.reason
    assert rig.streamed("disk") == volume.bytes()


def test_a_store_far_over_its_quota_is_freed_on_the_users_word(rig, volume, old, other):
    rig.memory.quota = rig.memory.size() - 40 * BLOCK
    with pytest.raises(StoreFullError, match=r"about 1 MiB.*--exclusive"):
        rig.repo.prune(**NOW)
    assert rig.repo.prune(exclusive=True, **NOW).snapshots_removed == 2
    assert blocks_stored(rig) <= 50
    assert rig.streamed("disk") == volume.bytes()


def test_without_put_if_absent_a_prune_needs_the_users_word(rig, volume, old):
    real = rig.memory.put
    rig.memory.put = lambda name, data, if_absent=False: real(name, data)
    leave_a_lease(rig, SparseVolume.of(noise(BLOCK, 3)))
    with pytest.raises(BlockhaulError, match="ignores put-if-absent"):
        rig.repo.prune(**NOW)
    assert rig.memory.names("prunes/") == []
    assert (rig.repo.prune(exclusive=True, **NOW).backups_fenced, blocks_stored(rig)) == (1, 40)
    assert rig.streamed("disk") == volume.bytes()


def test_what_does_not_fit_in_one_plan_is_left_to_the_next(rig, old, other, monkeypatch):
    monkeypatch.setattr(plan, "MOST_PACKS", 2)
    assert "run it again" in rig.repo.prune(**ALL).warnings[0]
    assert (rig.repo.prune(**ALL).warnings, blocks_stored(rig)) == ((), 40)


@pytest.mark.parametrize("step", ["plan", "verdict"])
def test_unreadable_records_stop_prunes_until_they_are_superseded(rig, volume, old, step):
    rig.repo.prune()
    rig.memory.flip(record_name(1, step), 20)
    if step == "plan":
        rig.memory.delete(record_name(1, "done"))
    with pytest.raises(DamageError, match="blockhaul repair"):
        rig.repo.prune(**NOW)
    supersede_records(rig.inside())
    assert (rig.repo.prune(**NOW).snapshots_removed, blocks_stored(rig)) == (1, 40)
    assert rig.streamed("disk") == volume.bytes()


def test_maps_are_read_once_however_many_snapshots_share_them():
    def downloaded_of_maps(snapshots):
        rig, volume = Rig(), SparseVolume.numbered(300)
        for _ in range(snapshots):
            rig.backup(volume, parent=rig.ids()[-1] if rig.ids() else None)
        rig.store.log.clear()
        rig.repo.prune()
        return len(rig.store.requests("get", "meta/"))

    assert downloaded_of_maps(8) == downloaded_of_maps(1) == 2


@pytest.mark.parametrize("option", ["max_unused", "grace", "dead_after"])
def test_a_negative_option_is_refused(rig, option):
    with pytest.raises(UsageError, match="0 or more"):
        rig.repo.prune(**{option: -1})


def healed_and_harmed_again(rig):
    """Each of a pack's two generations has the only good copy of a blob."""
    volume, first = one_pack(rig)
    rig.memory.flip(first, 100)
    rig.repo.verify(read_data=True)
    assert repair(rig, None, volume).ok
    rig.memory.flip(first[:-1] + "1", BLOB + 100)
    return first


@pytest.mark.parametrize(("on_record", "write_only"), [(True, False), (True, True), (False, False)])
def test_an_older_generation_stays_while_the_newest_is_damaged(rig, on_record, write_only):
    first, pruner = healed_and_harmed_again(rig), rig.repo
    if write_only:
        rig.repo.add_key(secret := new_secret(), write_only=True)
        pruner = Repository.open(rig.store, secret)
    if on_record:
        rig.repo.verify(read_data=True)
        assert pruner.prune(dry_run=True).bytes_freed == 0
    assert pruner.prune().damaged_packs == (first.removesuffix(".0"),)
    assert repair(rig).blobs_healed == 1
    assert (pruner.prune().damaged_packs, len(rig.memory.names("data/"))) == ((), 1)
    assert is_sound(rig)


def test_a_shrink_does_not_give_way_to_a_damaged_generation(rig, old):
    pack = max(rig.memory.names("data/"), key=rig.memory.size)

    def be_first(verb, name):
        if (verb, name) == ("put", pack[:-1] + "1"):
            sound = rig.memory.objects[pack]
            rig.memory.flip(HandPrune(rig).shrink(pack), 100)
            rig.memory.put(pack, sound)

    rig.store.before = be_first
    assert rig.repo.prune(**NOW).damaged_packs
    assert pack in rig.memory.objects


def test_a_blob_that_is_misread_once_is_no_damage(rig, old, monkeypatch):
    def misread(*_):
        raise DamageError("a bit flipped on the way")

    monkeypatch.setattr("blockhaul.engine.prune.shrink.decrypt_blob", misread)
    result = rig.repo.prune(**NOW)
    assert (result.packs_shrunk, result.damaged_packs, bool(known_damage(rig))) == (0, (), False)


@pytest.mark.parametrize("area", ["snapshots/", "meta/"])
def test_a_damaged_snapshot_in_its_grace_period_is_named(rig, volume, other, area):
    with rig.new_objects(area) as added:
        damaged = rig.backup(volume).snapshot
    rig.repo.forget(damaged)
    rig.memory.flip(added[0], 40)
    with pytest.raises(DamageError, match=rf"{damaged.id} is damaged.*forgotten already.*grace 0"):
        rig.repo.prune()
    assert rig.repo.prune(**NOW).snapshots_removed == 2


def test_a_dry_run_defers_young_cold_packs_as_the_prune_does(rig, volume):
    rig.memory.objects.clear()
    options = {"block_size": BLOCK, "storage_class": "DEEP_ARCHIVE"}
    rig.repo = Repository.create(rig.store, rig.secret, **options)
    rig.repo.forget(rig.backup(volume).snapshot)
    told, done = rig.repo.prune(dry_run=True, **NOW), rig.repo.prune(**NOW)
    assert (told.bytes_freed, told.deferred) == (done.bytes_freed, done.deferred)
    assert told.deferred[0].bytes // BLOCK == 40


def test_nothing_is_rewritten_where_only_records_can_be_deleted(rig, old, other):
    rig.store.before = deny("data/", "meta/")
    result = rig.repo.prune(**NOW)
    assert (result.packs_shrunk, result.bytes_unused // BLOCK) == (0, 10)


def test_a_prune_that_grows_the_store_says_so(rig, old):
    rig.store.before = deny("data/")
    assert "the store grew by" in "".join(prune_lines(rig.repo.prune(**NOW), dry_run=False))


def test_a_dead_after_that_would_fence_live_backups_is_warned_of(rig):
    assert "give 10m or more" in rig.repo.prune(dead_after=9 * MINUTE).warnings[0]
    assert rig.repo.prune(dead_after=10 * MINUTE).warnings == ()
    assert rig.repo.prune(dead_after=0, exclusive=True).warnings == ()


def test_a_pack_that_is_listed_twice_is_planned_once(rig, volume, old, monkeypatch):
    def twice(prefix, token, list_page=rig.memory.list_page):
        page = list_page(prefix, token)
        return page._replace(objects=page.objects * 2) if prefix == "data/" else page

    monkeypatch.setattr(rig.memory, "list_page", twice)
    rig.repo.prune(**ALL)
    assert blocks_stored(rig) == 40
    assert rig.restored("latest") == volume.content()

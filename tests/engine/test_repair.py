import pytest

from blockhaul import Extent, Repository, StoreError, WriteOnlyError
from blockhaul.repository.index_files import list_index
from blockhaul.repository.prunes import record_name
from blockhaul.runtime.errors import DeniedError
from tests.engine.test_thaw import NO_WAIT, ColdRig
from tests.support.repairs import (
    BLOB,
    HARMS,
    Scene,
    contents,
    copy_of,
    is_sound,
    known_damage,
    one_pack,
    repair,
)
from tests.support.rig import BLOCK, Rig, new_secret, own_budget
from tests.support.volumes import PlainSource, SparseVolume

WRITES = ("put", "delete")


@pytest.fixture(scope="module")
def scene():
    return Scene()


TABLE = [
    (kind, harm, donor)
    for column, kind in enumerate(("data/", "meta/", "snapshots/", "index/"))
    for row, harm in enumerate(HARMS)
    for turn, donor in enumerate(("copy", "mirror", "source", "clone"))
    # Each harm meets each donor, and so does each kind of pack, but not in every combination.
    if kind in ("snapshots/", "index/") or harm == "deleted" or (column + row + turn) % 2
    # Nothing tells of a deleted snapshot, and only a copy knows what an unreadable one held.
    if kind != "snapshots/" or (harm != "deleted" and donor in ("copy", "mirror"))
    if kind != "index/" or donor == "clone"
]


@pytest.mark.parametrize(("kind", "harm", "donor"), TABLE)
@pytest.mark.slow
def test_each_harm_to_each_kind_of_object_is_healed_from_each_donor(scene, kind, harm, donor):
    rig = scene.harmed(kind, harm)
    assert rig.repo.verify(read_data=True).ok == ((kind, harm) == ("index/", "deleted"))
    if donor == "clone":
        rig.backup(scene.first, "clone")
    copy = {"copy": scene.copy, "mirror": scene.rig}.get(donor)
    result = repair(rig, copy, *[scene.first] * (donor == "source"))
    assert (result.problems, result.damaged) == ((), ())
    assert contents(rig)[:3] == scene.expected
    first = rig.repo.snapshots()[0]
    assert (first.tags, first.attachments) == (("gold",), ("domain.xml",))
    assert is_sound(rig)
    rig.repo.prune(grace=0, max_unused=0)
    assert contents(rig)[:3] == scene.expected
    assert is_sound(rig)
    assert rig.restored(rig.backup(scene.volume).snapshot) == scene.volume.content()


@pytest.mark.parametrize("kind", ["data/", "meta/"])
@pytest.mark.parametrize("harm", ["last byte", "a byte short", "doubled"])
@pytest.mark.slow
def test_a_pack_with_a_damaged_table_is_healed_with_no_donor(scene, kind, harm):
    rig = scene.harmed(kind, harm)
    result = repair(rig)
    assert (result.ok, result.packs_rewritten, result.rebuilt) == (True, 1, ())
    assert rig.ids() == scene.rig.ids()
    assert is_sound(rig)


@pytest.mark.slow
def test_the_blobs_of_a_shrunk_pack_are_found_without_its_table(rig):
    volume = SparseVolume.numbered(300)
    old = rig.backup(volume).snapshot
    for number in (0, 5, 6, 200):
        volume.zero(number * BLOCK, BLOCK)
    volume.zero(20 * BLOCK, 150 * BLOCK)
    rig.backup(volume)
    rig.repo.forget(old)
    rig.repo.prune(grace=0, max_unused=0)
    shrunk = [name for name in rig.memory.objects if name.endswith(".1")]
    assert {name[:4] for name in shrunk} == {"data", "meta"}
    for name in shrunk:
        rig.memory.flip(name, -10)
    assert repair(rig).ok
    assert rig.restored("disk") == volume.content()


def test_a_healed_block_is_used_again_and_its_record_is_gone(rig):
    volume, pack = one_pack(rig)
    rig.memory.flip(pack, BLOB + 99)
    rig.repo.verify(read_data=True)
    source = PlainSource(volume)
    volume.reads.clear()
    result = repair(rig, None, source)
    assert [each.extents for each in result.found] == [(Extent(BLOCK, BLOCK),)]
    assert (result.blobs_healed, volume.reads) == (1, [Extent(BLOCK, BLOCK)])
    assert rig.memory.names("checks/damage/") == []
    assert rig.backup(volume).bytes_new == 0
    old, new = (rig.memory.objects[name] for name in rig.memory.names(pack[:-1]))
    assert new[:BLOB] == old[:BLOB]
    assert new[BLOB + 1 :][:12] not in old  # the nonce


def test_a_source_is_opened_only_if_needed_and_keeps_its_tracking(rig):
    class Watched(PlainSource):
        def capture(self, request):
            owners.append(request.owner)
            return super().capture(request)

    owners, (volume, pack) = [], one_pack(rig)
    assert repair(rig, None, Watched(volume)).ok
    assert owners == []
    rig.memory.delete(pack)
    assert repair(rig, None, Watched(volume)).ok
    assert owners == [None]


def test_what_a_source_still_has_is_healed_and_the_rest_stays_known(rig):
    volume, pack = one_pack(rig)
    saved, changed = rig.repo.find("disk"), volume.copy()
    changed.write(b"changed", 2 * BLOCK)
    rig.memory.delete(pack)
    result = repair(rig, None, changed)
    assert (result.ok, result.blobs_healed, result.blocks_indexed) == (False, 3, 3)
    assert [each.extents for each in result.damaged] == [(Extent(2 * BLOCK, BLOCK),)]
    assert rig.repo.verify().damaged == result.damaged
    assert repair(rig, None, changed).packs_rewritten == 0
    assert rig.backup(volume, parent=saved, changed=[]).bytes_new == BLOCK
    assert repair(rig).ok  # from the snapshot that was just made
    assert rig.restored(saved) == volume.content()


def test_a_copy_and_a_source_each_give_what_the_other_lacks(rig):
    volume, pack = one_pack(rig)
    copy, changed = copy_of(rig), volume.copy()
    changed.write(b"changed", 0)
    copy.memory.flip(*copy.memory.names("data/"), 3 * BLOB + 99)
    rig.memory.delete(pack)
    assert repair(rig, copy, changed).ok
    assert rig.restored("disk") == volume.content()


def test_a_block_is_taken_from_any_snapshot_of_the_copy_that_has_it(rig):
    volume, pack = one_pack(rig)
    copy = Rig(block_size=4 * BLOCK)
    volume.write(b"changed", 0)
    later = rig.backup(volume).snapshot
    copy.backup(volume)
    rig.memory.delete(pack)
    result = repair(rig, copy)
    assert [each.extents for each in result.damaged] == [(Extent(0, BLOCK),)]
    assert rig.restored(later) == volume.content()


def test_a_bad_blob_that_no_donor_has_is_carried_along(rig):
    volume, pack = one_pack(rig)
    for blob in (0, 1):
        rig.memory.flip(pack, blob * BLOB + 99)
    volume.write(b"changed", 0)
    rig.repo.verify(read_data=True)
    assert repair(rig, None, volume).blobs_healed == 1
    assert rig.memory.objects[pack[:-1] + "1"][:BLOB] == rig.memory.objects[pack][:BLOB]


def test_blobs_that_a_rebuilt_pack_may_lack_are_never_reused(rig):
    volume, pack = one_pack(rig)
    first, cut = rig.repo.find("disk"), volume.copy()
    cut.zero(3 * BLOCK, BLOCK)
    rig.backup(cut)
    hidden = {name: rig.memory.objects.pop(name) for name in rig.memory.names("snapshots/")[1:]}
    rig.memory.delete(pack)
    assert repair(rig, None, cut).ok
    rig.memory.objects.update(hidden)  # as a backup that commits only now
    snapshot = rig.backup(volume, parent=first, changed=[]).snapshot
    assert rig.restored(snapshot) == volume.content()


def test_a_pack_that_was_put_back_is_cleared_without_being_rewritten(rig):
    volume, pack = one_pack(rig)
    content = rig.memory.objects.pop(pack)
    rig.repo.verify()
    rig.memory.put(pack, content)
    assert repair(rig).packs_rewritten == 0
    assert (rig.memory.names("checks/damage/"), rig.backup(volume).bytes_new) == ([], 0)


@pytest.mark.parametrize("kind", ["data/", "meta/", "snapshots/"])
@pytest.mark.slow
def test_a_dry_run_writes_nothing_and_foretells_the_outcome(scene, kind):
    rig = scene.harmed(kind, "halved")
    alone, helped = repair(rig, dry_run=True), repair(rig, scene.copy, dry_run=True)
    assert [each for each in rig.store.log if each[0] in WRITES] == []
    assert alone.damaged == repair(Rig(like=rig)).damaged != ()
    done = repair(rig, scene.copy)
    assert helped.ok
    assert (helped.blobs_healed, len(helped.rebuilt)) == (done.blobs_healed, len(done.rebuilt))


def test_the_index_is_rebuilt_so_that_a_clone_is_not_stored_again(rig):
    volume, _ = one_pack(rig, 200)
    rig.memory.delete(*rig.memory.names("index/"))
    rig.repo.prune()
    assert [repair(rig).blocks_indexed for _ in range(2)] == [200, 200]
    assert [(file.number, file.count) for file, _ in list_index(rig.inside())] == [(1, 200)]
    assert rig.backup(volume, "clone").bytes_new == 0


def test_a_write_only_key_rebuilds_the_index_and_heals_nothing(rig):
    volume, pack = one_pack(rig)
    rig.repo.add_key(secret := new_secret(), write_only=True)
    agent = Repository.open(rig.store, secret)
    assert agent.repair().blocks_indexed == 4
    rig.memory.flip(pack, -1)
    result = agent.repair()
    assert (result.ok, result.packs_rewritten, result.blocks_indexed) == (False, 0, 0)
    with pytest.raises(WriteOnlyError):
        agent.repair(sources=PlainSource(volume))


def test_credentials_that_cannot_delete_still_heal_and_clear(rig):
    def deny(verb, name):
        if verb == "delete":
            raise DeniedError("no deletes")

    volume, pack = one_pack(rig)
    rig.memory.flip(pack, 99)
    rig.repo.verify(read_data=True)
    rig.store.before = deny
    assert repair(rig, None, volume).ok
    assert not known_damage(rig)


def test_an_unreadable_record_of_damage_is_replaced(rig):
    volume, pack = one_pack(rig)
    rig.memory.delete(pack)
    rig.repo.verify()
    rig.memory.flip(*rig.memory.names("checks/damage/"), 20)
    assert repair(rig, None, volume).ok
    assert is_sound(rig)


def test_an_unreadable_verdict_is_superseded_and_no_backup_builds_on_what_comes_back(rig):
    volume, _ = one_pack(rig)
    (record,), old = rig.memory.names("snapshots/"), rig.repo.find("disk")
    content = rig.memory.objects[record]
    rig.repo.forget(old)
    rig.repo.prune(grace=0)
    rig.memory.put(record, content)  # a commit that was sent twice
    rig.memory.flip(record_name(1, "verdict"), 20)
    assert any("verdict" in each for each in Rig(like=rig).repo.verify().problems)
    assert [each.snapshot for each in repair(rig).damaged] == [old.id]
    assert rig.restored(rig.backup(volume, parent=old, changed=[]).snapshot) == volume.content()
    rig.repo.forget(old)
    assert is_sound(rig)
    assert rig.repo.prune(grace=0).snapshots_removed == 1


def test_a_copy_that_cannot_be_asked_fails_the_repair(scene):
    def refuse(_):
        raise StoreError("access denied")

    rig, copy = scene.harmed("data/", "deleted"), Rig(like=scene.copy)
    copy.store.once("before", "get", "data/", refuse)
    with pytest.raises(StoreError, match="access denied"):
        repair(rig, copy)
    assert known_damage(rig)


def test_only_the_damaged_pack_of_an_archive_is_thawed_and_not_in_a_dry_run():
    rig = ColdRig()
    volume, pack = one_pack(rig)
    rig.backup(SparseVolume.of(b"other"), "other")
    rig.memory.delay = 0
    rig.memory.objects[pack] = rig.memory.objects[pack][: 2 * BLOB + 5]
    assert not repair(rig, None, volume, dry_run=True).ok
    assert rig.memory.asked == []
    result = repair(rig, None, volume, thawing=NO_WAIT)
    assert (result.ok, result.blobs_healed, rig.memory.asked_names()) == (True, 2, [pack])
    assert rig.restored("disk") == volume.content()


@pytest.mark.parametrize("kind", ["data/", "meta/", "snapshots/"])
@pytest.mark.slow
def test_an_archived_copy_is_thawed_for_what_it_gives(scene, kind):
    rig, copy = scene.harmed(kind, "emptied"), ColdRig()
    copy.memory.delay = 0
    scene.rig.repo.copy(copy.repo, budget=own_budget())
    assert repair(rig, copy, thawing=NO_WAIT).ok
    assert contents(rig) == scene.expected
    assert 0 < len(copy.memory.asked) < len(copy.memory.names("data/"))

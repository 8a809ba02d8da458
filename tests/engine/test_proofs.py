"""What a verify records, and how it treats archived data."""

import pytest

from blockhaul import DamageError, StoreError
from blockhaul.engine.catalog import find_snapshot
from blockhaul.engine.verify_packs import BlobChecker
from blockhaul.repository.blobs import hash_blob
from blockhaul.repository.proofs import last_verified
from blockhaul.runtime.errors import DeniedError
from tests.engine.test_thaw import NO_WAIT, ColdRig
from tests.support.repairs import one_pack, repair
from tests.support.rig import BLOCK
from tests.support.volumes import SparseVolume, noise

PROOFS = "checks/proofs/"


def verified(rig, wanted="disk"):
    repo = rig.inside()
    return last_verified(repo)(find_snapshot(repo, wanted))


def test_a_snapshot_shows_when_and_how_deeply_it_was_verified(rig):
    one_pack(rig)
    rig.backup(SparseVolume.of(b"other"), "other")
    assert verified(rig) is None
    rig.repo.verify("disk", read_data="99%")
    assert (verified(rig).depth, verified(rig, "other")) == ("structure", None)
    rig.repo.verify(read_data=True)
    deep = verified(rig)
    rig.repo.verify()
    assert verified(rig).time > verified(rig).data_time == deep.time
    assert verified(rig).depth == "data"


@pytest.mark.slow
def test_the_parts_of_a_verify_cover_everything_across_prunes_and_new_backups(rig, monkeypatch):
    volume, read, proofs = SparseVolume.of(noise(30 * BLOCK)), set(), []
    monkeypatch.setattr(BlobChecker, "check", lambda _, ref, *rest: read.add(ref.id))
    for number in range(12):
        volume.write(noise(2 * BLOCK, number + 1), number * BLOCK)
        kept = rig.backup(volume).snapshot
    key = rig.inside().keyring.hash_key("block")
    blocks = {hash_blob(key, volume.bytes()[n * BLOCK :][:BLOCK]) for n in range(30)}
    for part in (3, 1, 1, 2):
        rig.repo.verify(read_data=f"{part}/3")
        proofs.append(verified(rig, kept.id))
        rig.repo.forget([each for each in rig.ids() if each != kept.id])
        rig.repo.prune(grace=0, max_unused=0)
        volume.write(b"after %d" % len(proofs), 0)
        rig.backup(volume)
    assert any(name.endswith(".1") for name in rig.memory.names("data/"))
    assert [each.data_time for each in proofs] == [None, None, None, proofs[0].time]
    assert blocks <= read


def test_a_snapshot_that_was_made_between_the_parts_needs_all_of_them_again(rig):
    volume, _ = one_pack(rig)
    rig.repo.verify(read_data="1/2")
    rig.backup(volume, "later")
    rig.repo.verify(read_data="2/2")
    rig.repo.verify(read_data="1/3")
    assert [verified(rig, name).depth for name in ("disk", "later")] == ["data", "structure"]
    rig.repo.verify(read_data="1/2")
    assert verified(rig, "later").depth == "data"


def test_damage_shows_until_it_is_healed(rig):
    volume, pack = one_pack(rig)
    rig.repo.verify(read_data=True)
    rig.memory.flip(pack, 99)
    with pytest.raises(DamageError):
        rig.restored("disk")
    assert (verified(rig).suspect, verified(rig).damaged) == (True, False)
    rig.repo.verify()
    assert (verified(rig).suspect, verified(rig).damaged) == (False, True)
    repair(rig, None, volume)
    assert (verified(rig).suspect, verified(rig).damaged) == (False, False)


def test_a_long_verify_does_not_overrule_a_later_one_that_found_damage(rig):
    _, pack = one_pack(rig)
    rig.store.once("before", "put", PROOFS, lambda _: (rig.memory.delete(pack), rig.repo.verify()))
    assert rig.repo.verify().ok
    assert verified(rig).damaged


@pytest.mark.slow
def test_a_listing_reads_few_proofs_and_a_prune_keeps_only_those(rig):
    names = [f"disk{n}" for n in range(5)]
    for name in names:
        rig.backup(SparseVolume.of(name.encode()), name)
    rig.repo.verify(read_data=True)
    for _ in range(30):
        rig.repo.verify("disk0")
    repo = rig.inside()
    last_verified(repo)
    assert repo.job.requests.get - rig.inside().job.requests.get <= 8
    before = [verified(rig, name) for name in names[:4]]
    rig.repo.forget(rig.repo.find("disk4"))
    rig.repo.prune(grace=0)
    assert len(rig.memory.names(PROOFS)) == 1
    assert [verified(rig, name) for name in names[:4]] == before
    assert all(each.depth == "data" for each in before)


def test_an_unreadable_proof_hides_the_older_ones_until_the_next_verify(rig):
    one_pack(rig)
    rig.repo.verify(read_data=True)
    rig.repo.verify()
    rig.memory.flip(rig.memory.names(PROOFS)[0], 20)
    assert verified(rig) is None
    assert rig.repo.verify().ok
    assert (verified(rig).depth, rig.repo.verify().warnings) == ("structure", ())


@pytest.mark.parametrize("refusal", [DeniedError, StoreError])
def test_a_store_that_refuses_the_proof_earns_a_warning(rig, refusal):
    def refuse(_):
        raise refusal("read only")

    one_pack(rig)
    rig.store.once("before", "put", PROOFS, refuse)
    result = rig.repo.verify()
    assert result.ok
    assert "not recorded" in result.warnings[0]


@pytest.mark.parametrize("wanted", [None, "disk"])
@pytest.mark.parametrize("blocks", [4, 20])
@pytest.mark.parametrize("harm", [None, "cut", "deleted"])
def test_a_verify_of_an_archive_goes_by_the_listing(wanted, blocks, harm):
    rig = ColdRig()
    _, pack = one_pack(rig, blocks)
    rig.backup(SparseVolume.of(b"other"), "other")
    if harm:
        content = rig.memory.objects.pop(pack)
        rig.memory.objects.update({pack: content[:-1]} if harm == "cut" else {})
    for _ in range(2):  # the second time, it is a suspect
        assert [each.name for each in rig.repo.verify(wanted).damaged] == ["disk"] * bool(harm)
    assert (rig.memory.data_gets, rig.memory.asked) == ([], [])


def test_reading_an_archive_thaws_the_share_and_what_it_finds_stays_known():
    rig = ColdRig()
    _, pack = one_pack(rig)
    rig.backup(SparseVolume.of(b"other"), "other")
    rig.memory.delay = 0
    assert rig.repo.verify(read_data="50%", thawing=NO_WAIT).ok
    assert len(rig.memory.asked) == 1
    rig.memory.flip(pack, 99)
    damaged = rig.repo.verify(read_data=True, thawing=NO_WAIT).damaged
    rig.memory.data_gets.clear()
    assert rig.repo.verify().damaged == damaged != ()
    assert rig.memory.data_gets == []

"""Repositories in an archive class, on a store that takes hours to thaw by a clock of its own."""

import io
from collections import Counter

import pytest

from blockhaul import NotThawedError, Repository, StoreError, Thawing, UsageError, VolumeError
from blockhaul.runtime.errors import ObjectMissingError
from blockhaul.runtime.job import Job, Observer
from blockhaul.stores.base import ArchivedError
from tests.support.prunes import HandPrune
from tests.support.rig import BLOCK, NO_RETRIES, Rig, new_secret, own_budget
from tests.support.stores import FaultyStore, MemoryStore
from tests.support.volumes import PlainSource, SparseVolume, TrackingSource, noise

HOUR, DAY = 3600, 86400
NO_WAIT = Thawing(wait=False)


class Archive(MemoryStore):
    def __init__(self):
        super().__init__()
        self.clock, self.delay, self.looks = 0, 4 * HOUR, 0
        self.asked = []  # names, days and tiers
        self.data_gets = []
        self._readable = {}  # from and until

    def thaw(self, name, days, tier):
        is_ready, (start, end) = self.is_thawed(name), self._readable.get(name, (0, 0))
        if end <= self.clock or (is_ready and end < self.clock + days * DAY):
            self.asked.append((name, days, tier))
            start = self.clock + self.delay * (not is_ready)
            self._readable[name] = start, start + days * DAY
        return self.is_thawed(name)

    def is_thawed(self, name):
        if name not in self.objects:
            raise ObjectMissingError(f"{name} is missing")
        self.looks += 1
        start, end = self._readable.get(name, (0, 0))
        return start <= self.clock < end

    def asked_names(self):
        return sorted(name for name, _, _ in self.asked)

    def _object(self, name):
        if name.startswith("data/"):
            self.data_gets.append(name)
            if not self.is_thawed(name):
                raise ArchivedError(f"{name} is frozen")
        return super()._object(name)


class ColdRig(Rig):
    def __init__(self, storage_class="GLACIER"):
        self.memory, self.secret = Archive(), new_secret()
        self.store = FaultyStore(self.memory)
        options = {"block_size": BLOCK, "storage_class": storage_class, "retry": NO_RETRIES}
        self.repo = Repository.create(self.store, self.secret, **options)
        self.while_asleep = lambda: None

    def layered(self, count):
        """A volume with a block from each of `count` packs, which are returned in order."""
        volume, packs = SparseVolume(count * BLOCK), []
        for number in range(count):
            volume.write(noise(BLOCK, number), number * BLOCK)
            with self.new_objects("data/") as added:
                self.backup(volume, ageing=0)
            packs += added
        return volume, packs

    def restore(self, target, **options):
        return self.repo.restore("disk", target, budget=own_budget(), **options)


@pytest.fixture
def cold(monkeypatch):
    rig = ColdRig()

    def sleep(job, seconds):
        assert rig.memory.clock < 40 * DAY
        rig.memory.clock += seconds
        rig.while_asleep()

    monkeypatch.setattr(Job, "sleep", sleep)
    return rig


def test_a_restore_asks_once_says_what_it_takes_and_polls_little(cold, tmp_path):
    cold.backup(SparseVolume.of(b"not needed"), "other")
    volume, packs = cold.layered(12)
    seen = []
    cold.while_asleep = lambda: seen.extend(tmp_path.iterdir())
    notes, observer = [], Observer()
    observer.note = notes.append
    result = cold.restore(tmp_path / "new", observer=observer)
    assert ((tmp_path / "new").read_bytes(), seen) == (volume.bytes(), [])
    assert cold.memory.asked == [(name, 3, "standard") for name, *_ in cold.memory.asked]
    assert cold.memory.asked_names() == sorted(packs)
    assert 4 * HOUR <= cold.memory.clock <= 4.25 * HOUR
    assert cold.memory.looks < 160
    thaw = result.thaw
    assert (thaw.packs_frozen, thaw.seconds, result.bytes_written) == (12, 5 * HOUR, volume.size)
    assert thaw.bytes_frozen == sum(len(cold.memory.objects[name]) for name in packs)
    assert 0 < thaw.cost < 0.01
    assert "12 packs of GLACIER for 3 days: up to 5 h" in notes[0]
    assert "it is safe to stop" in notes[1]
    assert result.warnings == ()


def test_an_existing_target_thaws_only_what_differs_and_is_untouched_till_then(cold):
    volume, packs = cold.layered(4)
    target = volume.copy()
    target.write(b"wrong", 2 * BLOCK)
    seen = set()
    cold.while_asleep = lambda: seen.add(len(target.changes))
    assert cold.restore(target, overwrite=True).bytes_written == BLOCK
    assert (cold.memory.asked_names(), seen) == ([packs[2]], {1})
    assert target.content() == volume.content()


def test_without_waiting_a_restore_says_when_to_come_back_and_never_asks_twice(cold, tmp_path):
    volume, packs = cold.layered(2)
    for _ in range(2):
        with pytest.raises(NotThawedError, match="2 of the 2 packs needed; run this again at"):
            cold.restore(f"{tmp_path}/vm/", thawing=NO_WAIT)
        assert list(tmp_path.iterdir()) == []
        cold.memory.clock += 3 * HOUR
    assert cold.restore(f"{tmp_path}/vm/", thawing=NO_WAIT).thaw.packs_frozen == 0
    assert (tmp_path / "vm/disk").read_bytes() == volume.bytes()
    assert cold.memory.asked_names() == sorted(packs)


def test_a_dry_run_gives_the_same_figures_and_asks_for_nothing(cold):
    volume, _ = cold.layered(3)
    thawing, stream = Thawing(tier="bulk", days=9), io.BytesIO()
    dry = cold.restore(stream, dry_run=True, thawing=thawing)
    assert (cold.memory.asked, cold.memory.data_gets, dry.bytes_written) == ([], [], volume.size)
    assert cold.restore(stream, thawing=thawing).thaw == dry.thaw
    assert {request[1:] for request in cold.memory.asked} == {(9, "bulk")}
    assert stream.getvalue() == volume.bytes()


def test_a_refusal_comes_before_any_request(cold, tmp_path):
    cold.layered(1)
    (tmp_path / "old").write_bytes(b"precious")
    with pytest.raises(VolumeError, match="--overwrite"):
        cold.restore(tmp_path / "old")
    assert cold.memory.asked == []


def test_the_check_for_an_image_file_thaws_the_block_that_it_needs(cold, tmp_path):
    cold.layered(2)
    (tmp_path / "image").write_bytes(b"QFI\xfb")
    with pytest.raises(VolumeError, match="is a qcow2 image"):
        cold.restore(tmp_path / "image", overwrite=True)
    assert (tmp_path / "image").read_bytes() == b"QFI\xfb"


def test_a_copy_that_expires_in_mid_restore_is_explained_and_no_damage(cold, tmp_path):
    volume, _ = cold.layered(2)

    def expire(name, offset, buffer):
        cold.memory.clock += 10 * DAY * name.startswith("data/")
        return Archive.get_into(cold.memory, name, offset, buffer)

    cold.memory.get_into = expire
    with pytest.raises(StoreError, match=r"has expired.*--thaw-days"):
        cold.restore(tmp_path / "new")
    assert (list(tmp_path.iterdir()), cold.memory.names("checks/")) == ([], [])
    del cold.memory.get_into
    assert cold.streamed("disk") == volume.bytes()


def test_a_thawed_pack_that_would_expire_during_the_wait_is_kept(cold):
    cold.layered(1)
    cold.streamed("disk")
    cold.memory.clock += 3 * DAY - HOUR
    volume, _ = cold.layered(2)
    assert cold.streamed("disk") == volume.bytes()


def test_a_pack_that_is_replaced_during_the_wait_is_thawed_in_its_new_place(cold):
    volume, [pack] = cold.layered(1)

    def shrink():
        cold.while_asleep = lambda: None
        cold.memory.clock += 4 * HOUR
        HandPrune(cold).shrink(pack)

    cold.while_asleep = shrink
    assert cold.streamed("disk") == volume.bytes()
    assert cold.memory.asked_names() == [pack, pack[:-1] + "1"]


def test_a_salvage_thaws_what_is_left(cold):
    volume, packs = cold.layered(2)
    cold.memory.delete(packs[0])
    result = cold.restore(stream := io.BytesIO(), salvage=True)
    assert result.lost == {"disk": ((0, BLOCK),)}
    assert stream.getvalue() == bytes(BLOCK) + volume.bytes()[BLOCK:]


def test_a_volume_says_that_its_data_is_frozen(cold):
    cold.layered(1)
    with pytest.raises(StoreError, match=r"frozen.*restore the snapshot"):
        cold.repo.volume("disk").read_into(memoryview(bytearray(9)), 0)
    assert cold.memory.asked == []


def test_packs_that_a_lifecycle_rule_archived_are_explained():
    rig = ColdRig(None)
    rig.layered(1)
    with pytest.raises(StoreError, match="lifecycle rule"):
        rig.streamed("disk")


def test_a_tier_or_days_that_cannot_be_had_are_refused():
    with pytest.raises(UsageError, match="standard or bulk"):
        ColdRig("DEEP_ARCHIVE").restore(io.BytesIO(), thawing=Thawing(tier="expedited"))
    with pytest.raises(UsageError, match="no thaw tier"):
        Thawing(tier="fast")
    with pytest.raises(UsageError, match="1 to 365"):
        Thawing(days=0)


def test_a_copy_thaws_for_all_snapshots_in_one_wait_and_only_what_it_reads(cold, rig):
    volume, packs = cold.layered(4)
    cold.repo.copy(rig.repo, cold.ids()[0], budget=own_budget())
    cold.memory.clock, cold.memory.asked = 10 * DAY, []
    dry = cold.repo.copy(rig.repo, dry_run=True, budget=own_budget())
    assert (dry.thaw.packs_frozen, cold.memory.asked) == (3, [])
    assert cold.repo.copy(rig.repo, budget=own_budget()).thaw == dry.thaw
    assert cold.memory.asked_names() == sorted(packs[1:])
    assert cold.memory.clock < 10 * DAY + 5 * HOUR
    assert rig.restored("disk") == volume.content()


def test_a_copy_thaws_more_if_its_base_turns_out_to_be_damaged(cold, rig):
    volume, _ = cold.layered(2)
    cold.repo.copy(rig.repo, cold.ids()[0], budget=own_budget())
    cold.memory.clock += 10 * DAY
    rig.memory.delete(*rig.memory.names("meta/"))
    assert cold.repo.copy(rig.repo, budget=own_budget()).ok
    assert rig.restored("disk") == volume.content()


@pytest.mark.slow
@pytest.mark.parametrize("storage_class", ["STANDARD_IA", "DEEP_ARCHIVE"])
def test_only_a_read_of_data_opens_a_cold_pack(storage_class, rig):
    cold, volume = ColdRig(storage_class), SparseVolume.of(noise(600 * BLOCK))
    gets = Counter()

    def step(name, action):
        action()
        gets[name] = len(cold.memory.data_gets) - gets.total()

    rig.backup(volume, "copied")
    step("full", lambda: cold.backup(TrackingSource(volume)))
    volume.write(noise(400 * BLOCK, 1), 0)
    step("incremental", lambda: cold.backup(TrackingSource(volume)))
    step("clone", lambda: cold.backup(PlainSource(volume.copy(), "clone"), "clone"))
    step("rescan", lambda: cold.backup(TrackingSource(volume), rescan=True))
    step("snapshots", cold.repo.snapshots)
    step("diff", lambda: cold.repo.diff(*cold.ids()[:2]))
    step("stats", cold.repo.stats)
    step("verify", cold.repo.verify)
    step("against", lambda: cold.repo.verify("disk", against=PlainSource(volume)))
    step("forget", lambda: cold.repo.forget(cold.ids()[0]))
    cold.memory.skew = 400 * DAY
    step("prune", lambda: cold.repo.prune(grace=0, max_unused=0))
    step("copy to it", lambda: rig.repo.copy(cold.repo, budget=own_budget()))
    assert (+gets, cold.memory.asked) == ({}, [])

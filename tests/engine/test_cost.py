"""Costs, against figures worked out by hand and against what jobs really do."""

import random
import time
from collections import Counter

import pytest

from blockhaul import Repository, UsageError
from blockhaul.repository.map_reader import MapReader, NodeReader
from blockhaul.repository.snapshots import read_counting, snapshot_keys
from tests.support.repairs import BLOB
from tests.support.rig import BLOCK, NO_RETRIES, Rig, new_secret, own_budget
from tests.support.stores import FaultyStore, MemoryStore
from tests.support.volumes import PlainSource, SparseVolume, TrackingSource, noise

DAY = 86400
# A byte for a month costs 3 if hot and 1 if cold, so that prices can be checked in the head.
TABLE = f"""
date = 2030-01-02
currency = "EUR"
egress-per-gb = {7 << 30}
[classes.STANDARD]
gb-month = {3 << 30}
put-per-1000 = 5000
get-per-1000 = 1000
[classes.STANDARD_IA]
gb-month = {1 << 30}
month-per-1000 = 11000
put-per-1000 = 20000
get-per-1000 = 2000
retrieval-per-gb = {4 << 30}
minimum-days = 30
minimum-kb = 128
[classes.GLACIER]
gb-month = {1 << 30}
put-per-1000 = 20000
get-per-1000 = 2000
minimum-days = 90
overhead-kb = 32
hot-overhead-kb = 8
thaw.bulk = {{ per-gb = {2 << 30}, per-1000 = 9000 }}
"""


class TieredRig(Rig):
    def __init__(self, storage_class):
        self.memory, self.secret = MemoryStore(), new_secret()
        self.store = FaultyStore(self.memory)
        options = {"block_size": BLOCK, "storage_class": storage_class, "retry": NO_RETRIES}
        self.repo = Repository.create(self.store, self.secret, **options)


@pytest.fixture
def table(tmp_path):
    (tmp_path / "prices.toml").write_text(TABLE)
    return tmp_path / "prices.toml"


def history(rig):
    """Ten blocks, then two of them changed, then another. Returns the sizes of each one's packs."""
    volume, sizes = SparseVolume(10 * BLOCK), []
    for seed, (first, count) in enumerate([(0, 10), (0, 2), (9, 1)]):
        volume.write(noise(count * BLOCK, seed), first * BLOCK)
        with rig.new_objects("data/") as packs:
            rig.backup(volume, ageing=0)
        sizes += map(rig.memory.size, packs)
    return sizes


def blocks(sizes):
    """The rest is a map of less than a block."""
    return [size // BLOB for size in sizes]


def test_a_month_is_the_price_of_every_stored_byte(rig, table):
    history(rig)
    cost, size = rig.repo.cost(prices=table), rig.memory.size()
    [hot] = cost.classes
    assert (hot.objects, hot.bytes_stored, hot.bytes_billed) == (
        len(rig.memory.objects),
        size,
        size,
    )
    assert (cost.month, hot.committed, cost.currency, cost.complete) == (3 * size, 0, "EUR", True)
    assert rig.repo.cost().month == pytest.approx(size / 2**30 * 0.023)


def test_small_and_young_packs_are_billed_at_their_minimums(table):
    rig = TieredRig("STANDARD_IA")
    large, *_ = sizes = history(rig)
    for name in rig.memory.names("data/"):
        rig.memory.times[name] = time.time() - (31 if rig.memory.size(name) == large else 20) * DAY
    hot, cold = rig.repo.cost(prices=table).classes
    assert (hot.bytes_stored, cold.bytes_stored) == (rig.memory.size() - sum(sizes), sum(sizes))
    assert (cold.objects, cold.bytes_billed, cold.bytes_young) == (3, large + 262144, 262144)
    assert cold.month == pytest.approx(large + 262144 + 3 * 11)
    assert cold.committed == pytest.approx(262144 * 10 / 30, rel=0.001)


def test_an_archived_pack_has_overheads_in_both_classes_and_is_never_read(table):
    rig = TieredRig("GLACIER")
    data = sum(history(rig))
    cost = rig.repo.cost(prices=table)
    assert cost.month == (data + 3 * 32768) + 3 * (rig.memory.size() - data + 3 * 8192)
    assert cost.restores[0].thawing == {"bulk": pytest.approx(2 * data + 3 * 9 + 3 * data / 10)}
    assert rig.store.requests("get", "data/") == []


def test_a_class_that_the_table_lacks_is_refused(table):
    with pytest.raises(UsageError, match=r"no \[classes.DEEP_ARCHIVE\]"):
        TieredRig("DEEP_ARCHIVE").repo.cost(prices=table)


def test_what_a_snapshot_alone_holds_is_what_forgetting_it_frees(rig, table):
    history(rig)
    first, *_ = snapshots = rig.repo.cost(prices=table).snapshots
    assert blocks(each.bytes_added for each in snapshots) == [10, 2, 1]
    assert blocks(each.bytes_alone for each in snapshots) == [2, 0, 1]
    assert first.month == 3 * first.bytes_alone
    rig.repo.forget(first.id)
    assert rig.repo.prune().bytes_in_grace == first.bytes_alone
    assert blocks(each.bytes_alone for each in rig.repo.cost().snapshots) == [1, 1]


def blobs_of(rig):
    repo = rig.inside()
    for snapshot in read_counting(repo, snapshot_keys(repo), pytest.fail):
        maps = [MapReader(NodeReader(repo), member) for member in snapshot.record.members]
        yield {r for m in maps for level in range(m.top_level + 1) for _, r in m.walk(level)}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_added_and_alone_agree_with_sets_of_blobs(rig, seed):
    rng = random.Random(seed)
    volumes = [SparseVolume(count * BLOCK) for count in (1, 100, 300, 40_000)]
    for _ in range(8):
        for volume in rng.choices(volumes, k=rng.randrange(4)):
            place = rng.choice([0, 1, 128, 129, 16_384]) * BLOCK % volume.size
            volume.write(b"%d" % rng.randrange(6), place)  # so that blocks and nodes come again
        members = {f"m{n}": volume for n, volume in enumerate(volumes) if n and rng.random() < 0.7}
        rig.backup(PlainSource(members | {"m0": volumes[0]}), rng.choice("ab"))
    sets, expected = list(blobs_of(rig)), []
    for n, own in enumerate(sets):
        parts = own.difference(*sets[:n]), own.difference(*sets[:n], *sets[n + 1 :])
        expected.append(tuple(sum(ref.length for ref in part) for part in parts))
    assert [(each.bytes_added, each.bytes_alone) for each in rig.repo.cost().snapshots] == expected


def test_a_backup_is_priced_by_the_recent_incrementals(table):
    rig = TieredRig("STANDARD_IA")
    history(rig)
    cost = rig.repo.cost(prices=table)
    [backup], added = cost.backups, sum(each.bytes_added for each in cost.snapshots[1:]) / 2
    assert (backup.based_on, backup.bytes_added, backup.requests) == (2, round(added), 10)
    assert backup.price == 20 + 9 * 5
    assert backup.month == pytest.approx(131072 + 3 * (added - 1.5 * BLOB))
    assert backup.committed == 131072


def test_the_requests_of_a_backup_are_close_to_those_of_a_real_one(rig):
    volume = SparseVolume(10 * BLOCK)
    for seed in range(2):
        volume.write(noise(BLOCK, seed), seed * BLOCK)
        real = rig.backup(volume).requests
    assert rig.repo.cost().backups[0].requests == pytest.approx(real.put + real.list, abs=2)


def test_a_snapshot_whose_parent_is_gone_is_not_taken_for_an_incremental(rig):
    history(rig)
    first, second, _ = rig.ids()
    rig.repo.forget(first)
    [backup] = rig.repo.cost().backups
    assert (backup.based_on, backup.bytes_added // BLOB) == (1, 1)
    rig.repo.forget(second)
    [backup] = rig.repo.cost().backups
    assert (backup.based_on, backup.bytes_added // BLOB) == (0, 10)


def test_a_restore_is_priced_by_the_requests_that_a_real_one_makes(table):
    rig = TieredRig("STANDARD_IA")
    packs = history(rig)
    [restore] = rig.repo.cost(prices=table).restores
    rig.store.log.clear()
    real = rig.repo.restore("disk", SparseVolume(10 * BLOCK), overwrite=True, budget=own_budget())
    assert [len(rig.store.requests("get", area)) for area in ("data/", "meta/")] == [3, 1]
    assert (restore.requests, restore.packs, restore.bytes_packs) == (4, 3, sum(packs))
    assert restore.bytes_downloaded == pytest.approx(real.bytes_downloaded, rel=0.01)
    assert (restore.requests_price, restore.retrieval) == (3 * 2 + 1, 4 * 10 * BLOB)
    assert (restore.price, restore.egress) == (7 + 40 * BLOB, 7 * restore.bytes_downloaded)


def test_empty_repositories_and_volumes_have_costs(rig):
    assert rig.repo.cost().snapshots == ()
    rig.backup(SparseVolume(0))
    cost = rig.repo.cost()
    assert (cost.backups[0].bytes_added, cost.restores[0].requests) == (0, 0)


def test_a_write_only_key_is_enough(rig):
    history(rig)
    rig.repo.add_key(secret := new_secret(), write_only=True)
    assert Repository.open(rig.store, secret).cost() == rig.repo.cost()


@pytest.mark.parametrize("area", ["snapshots/", "meta/"])
def test_damage_leaves_the_rest_and_says_so(rig, area):
    with rig.new_objects(area) as names:
        rig.backup(SparseVolume.of(noise(BLOCK, 9)), "harmed")
    history(rig)
    rig.memory.flip(*names, 40)
    cost = rig.repo.cost()
    assert not cost.complete
    assert blocks(each.bytes_added for each in cost.snapshots[-3:]) == [10, 2, 1]


def test_a_snapshot_that_is_pruned_meanwhile_is_no_damage(rig):
    other = rig.backup(SparseVolume.of(noise(BLOCK, 9)), "other").snapshot
    history(rig)
    pruner = Repository.open(rig.memory, rig.secret)
    rig.store.once(
        "before", "get", "meta/", lambda _: (pruner.forget(other), pruner.prune(grace=0))
    )
    cost = rig.repo.cost()
    assert (cost.complete, [each.id for each in cost.snapshots]) == (True, rig.ids())


@pytest.mark.slow
@pytest.mark.parametrize("count", [10, 100])
def test_a_node_is_read_three_times_at_most_however_many_snapshots_share_it(count, monkeypatch):
    rig = Rig(page_size=1000)
    volume = SparseVolume(100 * 128 * BLOCK, {n * 128 * BLOCK: b"%d" % n for n in range(100)})
    for n in range(count):
        volume.write(b"changed %d" % n, n * 128 * BLOCK)
        rig.backup(TrackingSource(volume), ageing=0)
    reads, real = Counter(), NodeReader.read

    def read(self, level, refs):
        reads.update(refs := list(refs))
        return real(self, level, refs)

    monkeypatch.setattr(NodeReader, "read", read)
    rig.store.log.clear()
    rig.repo.cost()
    assert len(reads) == 101 + 2 * (count - 1)
    assert max(reads.values()) <= 3  # two passes, and the restore
    assert len(rig.store.log) <= 6 * count + 12

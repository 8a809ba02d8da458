import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockhaul import Budget, CancelledError, Observer, RetryPolicy, StoreError, VolumeError
from tests.support.rig import BLOCK, Rig
from tests.support.volumes import PlainSource, SparseVolume, TrackingSource, noise


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert [t.name for t in threading.enumerate() if t.name.startswith("blockhaul")] == []


@pytest.fixture
def small_packs(monkeypatch):
    monkeypatch.setattr("blockhaul.repository.pack_writer._MOST_BLOBS", 8)


def fail_from(store, when, point, *, for_good):
    numbers = itertools.count()

    def hook(verb, name):
        number = next(numbers)
        if number == point or (for_good and number > point):
            raise StoreError("the store is down")

    setattr(store, when, hook)


@pytest.mark.usefixtures("small_packs")
@pytest.mark.parametrize(("when", "for_good"), [("before", True), ("after", False)])
@pytest.mark.slow
def test_a_failure_at_any_request_leaves_only_whole_snapshots(when, for_good):
    base, volume = Rig(), SparseVolume(300 * BLOCK, {0: noise(3 * BLOCK)})
    source = TrackingSource(volume)
    old, before = base.backup(source).snapshot, volume.content()
    volume.write(noise(20 * BLOCK, 1), 120 * BLOCK)
    requests = Rig(like=base)
    requests.backup(source)
    assert len(requests.store.log) > 12
    for point in range(len(requests.store.log)):
        rig, source = Rig(like=base), TrackingSource(volume)
        fail_from(rig.store, when, point, for_good=for_good)
        with pytest.raises(StoreError, match="the store is down"):
            rig.backup(source)
        assert source.commits == 0
        rig = Rig(like=rig)
        assert rig.restored(old) == before
        rig.backup(source)
        for snapshot in rig.ids()[1:]:
            assert rig.restored(snapshot) == volume.content()
        assert rig.repo.verify(read_data=True).ok


@pytest.mark.usefixtures("small_packs")
def test_a_failure_at_any_request_of_a_restore_leaves_no_file(rig, tmp_path):
    rig.backup(SparseVolume.of(noise(30 * BLOCK)))
    rig.store.log.clear()
    rig.streamed("disk")
    for point in range(len(rig.store.log)):
        fail_from(rig.store, "before", point, for_good=False)
        with pytest.raises(StoreError, match="the store is down"):
            rig.repo.restore("disk", tmp_path / "out")
        assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("small_packs")
def test_lost_requests_and_replies_cost_only_retries(monkeypatch):
    monkeypatch.setattr("blockhaul.runtime.job.Job.sleep", lambda job, seconds: None)
    rig, volume = Rig(retry=RetryPolicy(), page_size=2), SparseVolume.numbered(100)
    rig.store.rate = 0.3
    for day in range(4):
        volume.write(b"day %d" % day, day * BLOCK)
        assert rig.restored(rig.backup(volume).snapshot) == volume.content()
    assert (len(rig.ids()), rig.repo.verify(read_data=True).ok) == (4, True)


@pytest.mark.usefixtures("small_packs")
@pytest.mark.parametrize("cpus", [1, 4])
@pytest.mark.parametrize("bad", [0, 2100, 4199])
def test_a_read_error_ends_the_backup_with_that_error(rig, bad, cpus):
    volume = SparseVolume.numbered(4200)
    real = volume.read_into

    def read_into(buffer, offset):
        if offset <= bad * BLOCK < offset + len(buffer):
            raise VolumeError("bad sector")
        real(buffer, offset)

    volume.read_into = read_into
    with pytest.raises(VolumeError, match="bad sector"):
        rig.backup(volume, budget=Budget(cpus=cpus, memory=128 << 20))
    assert rig.ids() == []
    assert len(rig.memory.names("snapshots/")) == 1  # its fence, which spares prunes a wait


@pytest.mark.usefixtures("small_packs")
def test_a_full_store_stops_workers_that_wait_for_a_buffer(rig):
    def refuse(verb, name):
        if name.startswith("data/"):
            raise StoreError("no space left")

    rig.store.before = refuse
    volume = SparseVolume.numbered(20_000)
    with pytest.raises(StoreError, match="no space left"):
        rig.backup(volume, budget=Budget(cpus=4, memory=256 << 20))
    assert sum(read.length for read in volume.reads) < volume.size / 2


def test_a_map_whose_upload_fails_last_of_all_is_not_committed(rig):
    def fail_late(_):
        indexed.wait(60)
        raise StoreError("the store is down")

    indexed = threading.Event()
    rig.store.once("after", "put", "index/", lambda _: indexed.set())
    rig.store.once("before", "put", "meta/", fail_late)
    with pytest.raises(StoreError, match="the store is down"):
        rig.backup(SparseVolume.of(b"data"))
    assert rig.ids() == []


def test_a_write_error_ends_a_restore_and_warns_of_the_target(rig):
    class Listener(Observer):
        def warning(self, message):
            warnings.append(message)

    def refuse(data, offset):
        raise VolumeError("disk full")

    warnings, target = [], SparseVolume(600 * BLOCK)
    rig.backup(SparseVolume.numbered(600))
    target.write = refuse
    with pytest.raises(VolumeError, match="disk full"):
        rig.repo.restore("disk", target, overwrite=True, observer=Listener())
    assert "partly restored" in warnings[0]


@pytest.mark.parametrize("error", [CancelledError, KeyboardInterrupt])
def test_a_cancelled_backup_makes_no_snapshot(rig, error):
    class Canceller(Observer):
        def progress(self, progress):
            if progress.done:
                raise error("stop")

    source = PlainSource(SparseVolume.numbered(300))
    with pytest.raises(error, match="stop"):
        rig.backup(source, observer=Canceller())
    assert (rig.ids(), source.commits) == ([], 0)


@pytest.mark.slow
def test_eight_backups_run_into_one_repository_at_once(rig):
    volumes = [SparseVolume.numbered(150) for _ in range(8)]
    for number, volume in enumerate(volumes):
        volume.write(noise(BLOCK, number), number * BLOCK)
    meet = threading.Barrier(8, timeout=60).wait
    rig.store.before = lambda verb, name: name.startswith("snapshots/") and verb == "put" and meet()
    with ThreadPoolExecutor(8) as pool:
        for _ in range(2):
            results = list(pool.map(rig.backup, volumes, "aaaabbcd"))
    assert len(rig.ids()) == 16
    for result, volume in zip(results, volumes, strict=True):
        assert rig.restored(result.snapshot) == volume.content()
    assert rig.repo.verify(read_data=True).ok

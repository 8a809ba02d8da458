import pytest

from benchmarks import diagnosis
from blockhaul import Budget, Diagnosis, Limits, StoreError
from blockhaul.engine.doctor import store as store_part
from blockhaul.engine.doctor.cpu import CpuReport
from blockhaul.engine.doctor.source import SourceReport, measure_source
from blockhaul.engine.doctor.store import Features, StoreReport
from blockhaul.engine.doctor.verdict import judge
from blockhaul.runtime.errors import DeniedError
from blockhaul.runtime.job import Job
from tests.protection.site import Site
from tests.support.programs import require
from tests.support.rig import BLOCK, Rig, own_budget
from tests.support.volumes import PlainSource, SparseVolume, noise


@pytest.fixture
def rig():
    return Rig(in_order=True)


def doctor(rig, source=None, **options):
    return rig.repo.doctor(source, **{"duration": 0.03, "budget": own_budget(), **options})


def deny(rig, denied):
    def hook(verb, name):
        if verb == denied:
            raise DeniedError("denied")

    rig.store.before = hook


def test_it_finds_what_a_store_supports_and_leaves_nothing_in_it(rig):
    before, rig.memory.skew = dict(rig.memory.objects), 600
    found = doctor(rig)
    assert isinstance(found, Diagnosis)
    assert rig.memory.objects == before
    assert found.store.features == Features(True, True, True, True, False, False)
    assert found.store.clock_skew == pytest.approx(600, abs=30)
    assert "clock" in found.verdict.advice[-1]
    assert (found.source, found.verdict.full_backup_seconds) == (None, None)
    assert not found.cpu.own_data


def test_it_finds_what_a_store_lacks(monkeypatch):
    rig = Rig()
    put, get_into = rig.memory.put, rig.memory.get_into
    monkeypatch.setattr(rig.memory, "put", lambda name, data, if_absent: put(name, data))
    monkeypatch.setattr(rig.memory, "get_into", lambda name, _, out: get_into(name, 0, out))
    assert doctor(rig).store.features == Features(False, False, False, True, False, False)


def test_it_samples_the_data_of_a_huge_sparse_source_and_only_looks(rig):
    class Watched(PlainSource):
        def capture(self, request):
            owners.append(request.owner)
            return super().capture(request)

    owners, data = [], noise(BLOCK // 2) + bytes(BLOCK // 2)
    volume = SparseVolume(1 << 50, [(1 << 49, data)])
    found = doctor(rig, Watched(volume), duration=0.1)
    assert (found.source.data_size, found.source.bytes_read, owners) == (BLOCK, BLOCK, [None])
    assert found.cpu.own_data
    assert found.cpu.stored_share == pytest.approx(0.5, abs=0.05)


def test_a_source_with_no_data_takes_no_time(rig):
    found = doctor(rig, PlainSource(SparseVolume(1 << 30)))
    assert (found.source.read_rate, found.verdict.full_backup_seconds) == (None, 0)


def test_little_is_uploaded_where_it_cannot_be_deleted(rig):
    deny(rig, "delete")
    found = store_part.measure_store(rig.repo._repo, 60)
    assert found.features.delete is False
    assert found.bytes_left == rig.memory.size("probes/") <= store_part.MOST_BYTES_LEFT + 1024


def test_what_may_not_be_tested_is_unknown(rig):
    rig.backup(SparseVolume.of(noise(8 * BLOCK)))
    deny(rig, "put")
    found = doctor(rig)
    assert (found.store.features.put_if_absent, found.store.features.delete) == (None, None)
    assert found.verdict.rates["store"] is None
    assert found.store.download_rate
    assert "uploads were not measured" in found.verdict.advice[-1]


def test_probes_are_removed_after_a_failure(rig):
    def landed(verb, name):
        if verb == "put" and name[-4:].isdigit():
            raise StoreError("broken")

    rig.store.after = landed
    with pytest.raises(StoreError, match="broken"):
        doctor(rig)
    assert rig.store.requests("put", "probes/")
    assert not rig.memory.names("probes/")


@pytest.mark.parametrize("rate", [125_000, 12_500_000, 10**10])
def test_a_link_of_any_speed_is_measured_within_bounds(rate):
    sizes = []

    def transfer(size):
        sizes.append(size)
        return 0.02 + size / rate

    found = store_part._rate(transfer, 3, store_part.MOST_BYTES)
    assert sum(sizes) <= min(3 * rate, store_part.MOST_BYTES)
    assert found == pytest.approx(rate, rel=0.1) or sum(sizes) > store_part.MOST_BYTES / 2


@pytest.mark.parametrize(
    ("stored_share", "zero_share", "bottleneck", "seconds"),
    [(1, 0, "store", 100), (0.1, 0, "cpu", 20), (0.1, 0.75, "source", 10)],
)
def test_rates_allow_for_compression_and_zeros(stored_share, zero_share, bottleneck, seconds):
    verdict = judge(
        Budget(cpus=1),
        SourceReport("disk", 9999, 1000, 500, 100, zero_share, False, 0),
        CpuReport(50, 1, stored_share, 1, {"compress": 0.5}, True),
        StoreReport("store", 0, 10, 10, 0, 0, 0, Features(), 0),
    )
    assert (verdict.bottleneck, verdict.full_backup_seconds) == (bottleneck, pytest.approx(seconds))


@pytest.mark.parametrize(("cpus", "bottleneck"), [(0.5, "cpu"), (1, "store")])
def test_uploads_that_take_all_of_the_cpu_are_not_blamed_on_the_store(cpus, bottleneck):
    store = StoreReport("store", 0, 10, 10, 0, 0, 0, Features(), cores_used=0.49)
    cpu = CpuReport(50, 1, 1, cpus, {"compress": 0.5}, True)
    verdict = judge(Budget(cpus=cpus), None, cpu, store)
    assert verdict.bottleneck == bottleneck
    assert verdict.rates["cpu"] == pytest.approx(cpus / (cpus / 50 + 0.49 / 10))


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(Job, "pace", lambda *_: None)
    monkeypatch.setattr(Job, "next_portion", lambda job, resource, most, *_: most)


@pytest.mark.parametrize(
    ("limits", "rate"),
    [({"read": 4096}, 4096), ({"iops": 1}, 256 << 10), ({"read": 100_000, "iops": 1}, 8192)],
)
def test_no_more_is_read_than_the_limits_allow_in_the_time(limits, rate, no_waiting):
    job = Job(Budget(cpus=2, limits=Limits(**limits)))
    report, _ = measure_source(job, PlainSource(SparseVolume.numbered(4096)), BLOCK, 15)
    assert (report.bytes_read, report.read_rate) == (15 * rate, rate)


def test_no_more_is_moved_than_the_limits_allow_in_the_time(rig, no_waiting):
    rig.backup(SparseVolume.of(noise(16 * BLOCK)))
    job = Job(Budget(limits=Limits(upload=1024, download=2048)))
    found = store_part.measure_store(rig.inside().for_job(job), 3)
    assert found.bytes_uploaded <= 3 * 1024
    assert 0 < round(found.upload_rate) <= 1024
    assert 0 < round(found.download_rate) <= 2048


@pytest.mark.parametrize(("limit", "is_held"), [(2000, True), (10**6, False)])
@pytest.mark.parametrize("part", ["read", "upload"])
def test_waiting_for_a_limit_does_not_count_against_the_cpu(part, limit, is_held):
    verdict = judge(
        Budget(cpus=1, limits=Limits(**{part: limit})),
        SourceReport("disk", 9999, 1000, 500, 1990, 0, False, 0.1 * (part == "read")),
        CpuReport(10**6, 1, 1, 1, {"compress": 0.5}, True),
        StoreReport("store", 0, 1990, 10, 0, 0, 0, Features(), 0.1 * (part == "upload")),
    )
    assert (verdict.rates["cpu"] == pytest.approx(10**6)) == is_held


@pytest.mark.slow
def test_a_locked_bucket_keeps_no_probe(minio, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    site = Site(minio, monkeypatch, capsys, lock=True)
    site.init("1h")
    site.backup()
    found = site.ok("doctor", "disk", "--duration", "200ms")
    assert set(found["store"]["features"].values()) == {True}
    assert (site.names("probes/"), site.markers()) == ([], [])
    site.act_as("restore")
    done = site.run("doctor", "--duration", "200ms")
    assert done.status == 0
    assert "uploads were not measured" in done.out


@pytest.mark.slow
def test_a_cold_repository_is_measured_without_thawing(moto, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    site = Site(moto, monkeypatch, capsys)
    site.ok("init", "--storage-class", "DEEP_ARCHIVE")
    site.backup()
    assert site.ok("doctor", "--duration", "200ms")["store"]["download_rate"]


@pytest.mark.slow
def test_it_names_whichever_part_is_really_slowed(tmp_path):
    require("minio", "nbdkit", "taskset")
    with diagnosis.scene(tmp_path) as scene:
        named = [scene.diagnose(part, "1s")["bottleneck"] for part in diagnosis.PARTS]
    assert named == list(diagnosis.PARTS)

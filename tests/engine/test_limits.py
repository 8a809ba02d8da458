"""Every byte, operation and CPU second of a job is put to its limit, in small enough parts."""

import functools
import io
import os
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockhaul import Budget, Limits, Observer, Repository
from blockhaul.runtime import cpu_clock
from blockhaul.runtime.buffers import KIB, MIB
from tests.support.rig import Rig, new_secret
from tests.support.volumes import PlainSource, SparseVolume, noise

DATA = noise(3 * MIB)


class Ledger:
    """A budget whose limits never wait, and note what was asked of them."""

    def __init__(self, cpus=2, processes=None, **rates):
        self.budget = Budget(
            cpus=cpus, memory=256 * MIB, limits=Limits(**rates), processes=processes
        )
        self.taken, self.takers = defaultdict(list), set()
        for name, pacer in self.budget.limits.pacers.items():
            pacer.take = functools.partial(self._note, name)

    def _note(self, name, amount, job, rate, check):
        self.taken[name].append(amount(rate()))
        self.takers.add(job)
        return rate()


@pytest.fixture(params=["directory", pytest.param("s3", marks=pytest.mark.slow)])
def repository(request, tmp_path):
    location = request.getfixturevalue("s3_location") if request.param == "s3" else tmp_path / "r"
    (tmp_path / "disk").write_bytes(DATA)
    with Repository.create(location, new_secret()) as repository:
        repository.keys()  # the first job is charged for the opening
        yield repository


def test_uploads_and_downloads_are_paid_for_in_parts(repository, tmp_path):
    ledger = Ledger(upload=MIB, download=MIB)
    saved = repository.backup(tmp_path / "disk", budget=ledger.budget)
    assert saved.bytes_uploaded <= sum(ledger.taken["upload"]) < saved.bytes_uploaded + 20 * KIB
    assert max(ledger.taken["upload"]) <= 64 * KIB
    ledger.taken.clear()
    restored = repository.restore("latest", stream := io.BytesIO(), budget=ledger.budget)
    assert stream.getvalue() == DATA
    assert sum(ledger.taken["download"]) == pytest.approx(restored.bytes_downloaded, rel=0.01)
    assert max(ledger.taken["download"]) == 128 * KIB


def test_a_cached_file_is_read_within_the_limit_too(repository, tmp_path):
    ledger = Ledger(read=MIB)
    repository.backup(tmp_path / "disk", budget=ledger.budget)
    assert ledger.taken == {"read": [64 * KIB] * 48}
    assert repository.verify(against=tmp_path / "disk", budget=ledger.budget).ok
    assert sum(ledger.taken["read"]) == 2 * len(DATA)


def test_operations_are_counted_as_a_cloud_disk_does():
    rig, ledger = Rig(), Ledger(iops=20)
    volume = SparseVolume(64 * MIB, {0: DATA, 8 * MIB: b"a", 16 * MIB: b"b"})
    rig.backup(volume, budget=ledger.budget)
    assert sum(ledger.taken["iops"]) == 12 + 2
    assert max(read.length for read in volume.reads) == 512 * KIB
    ledger.taken.clear()
    target = SparseVolume(volume.size)
    rig.repo.restore("disk", target, overwrite=True, budget=ledger.budget)
    assert target.content() == volume.content()
    operations = [-(-each.length // (256 * KIB)) for each in target.changes + target.reads]
    assert sum(ledger.taken["iops"]) == sum(operations) >= 14


def test_a_limit_set_while_a_job_runs_holds_from_then_on():
    class Setter(Observer):
        def progress(self, progress):
            if progress.done:
                ledger.budget.limits.read = MIB

    rig, ledger = Rig(), Ledger(cpus=1)
    volume = SparseVolume.numbered(2048)
    inner = volume.read_into
    volume.read_into = lambda buffer, offset: (
        time.sleep(0.11 * (not offset)),
        inner(buffer, offset),
    )
    rig.backup(volume, budget=ledger.budget, observer=Setter())
    assert 16 * MIB <= sum(ledger.taken["read"]) < volume.size


def test_the_jobs_of_each_draw_on_the_same_limit(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.img").write_bytes(noise(MIB, name))
    ledger = Ledger(read=MIB)
    Rig().repo.backup_each(f"{tmp_path}/*.img", jobs=2, budget=ledger.budget)
    assert (sum(ledger.taken["read"]), len(ledger.takers)) == (3 * MIB, 3)


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_the_cpu_time_of_threads_and_children_is_paid_for(monkeypatch, processes):
    monkeypatch.setattr(cpu_clock, "clock", cpu_clock._ThreadClock(time.thread_time))
    monkeypatch.setattr("blockhaul.runtime.job.core_count", lambda: 8)
    rig, ledger = Rig(256 * KIB), Ledger(cpus=1.5, processes=processes)
    volume = SparseVolume.of(noise(4 * MIB).hex().encode())
    before = sum(os.times()[:4])
    rig.backup(volume, budget=ledger.budget, compression=16)
    assert 0.5 < sum(ledger.taken["cpus"]) / (sum(os.times()[:4]) - before) < 1.05


def test_jobs_past_a_budgets_shares_wait_their_turn():
    budget, rig = Budget(shared_by=2), Rig()
    began, waiting, release = threading.Semaphore(0), threading.Semaphore(0), threading.Event()

    class Held(Observer):
        def note(self, message):
            waiting.release()

        def progress(self, progress):
            if not vars(self):
                self.has_begun = True
                began.release()
            release.wait()

    def back_up(name):
        source = PlainSource(SparseVolume.of(b"data"))
        return rig.repo.backup(source, name=name, budget=budget, observer=Held())

    with ThreadPoolExecutor(5) as threads:
        results = threads.map(back_up, "abcde")
        try:
            assert all(each.acquire(timeout=60) for each in [began] * 2 + [waiting] * 3)
            assert budget.jobs_running == 2
            assert not began.acquire(timeout=0.05)
        finally:
            release.set()
        assert len(list(results)) == 5
    assert budget.jobs_running == 1

import errno
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockhaul import Meter, Metrics, Observer, RetryPolicy, Trace
from blockhaul.runtime.errors import StoreError, ThrottledError
from blockhaul.runtime.job import Job
from blockhaul.runtime.observing import metrics as metrics_module
from blockhaul.runtime.observing import textfile
from tests.observing.reading import Exposed, read_trace
from tests.support.rig import BLOCK, Rig, own_budget
from tests.support.volumes import SparseVolume

SIZE = 40 * BLOCK


def volume(seed=0):
    return SparseVolume.of(random.Random(seed).randbytes(SIZE))


def raising(error):
    def action(*_):
        raise error

    return action


def record(path, name, event="success"):
    metrics = Metrics()
    with metrics.textfile(path, warn=pytest.fail):
        metrics.backup(name, "start")
        metrics.counted({"read": 10})
        metrics.backup(name, event)


def test_the_metrics_of_many_jobs_add_up_to_their_results():
    rig, metrics = Rig(), Metrics()
    results = [rig.backup(volume(seed), f"disk{seed}", observer=metrics) for seed in range(2)]
    seen = Exposed(metrics)
    uploaded, puts = sum(r.bytes_uploaded for r in results), sum(r.requests.put for r in results)
    assert seen.total("bytes_total", kind="read") == 2 * SIZE
    assert seen.total("bytes_total", kind="uploaded") == uploaded
    assert seen.total("stage_bytes_total", stage="put") == uploaded
    assert seen.total("store_requests_total", verb="put", outcome="ok") == puts
    assert seen.total("store_request_duration_seconds_bucket", verb="put", le="+Inf") == puts
    for stage in ("read", "hash", "compress", "seal"):
        assert seen.total("stage_bytes_total", stage=stage) == 2 * SIZE
    assert seen.total("stage_cpu_seconds_total", stage="hash") > 0
    assert seen.names == {"disk0", "disk1"}


def test_a_restore_has_stages():
    rig, metrics = Rig(), Metrics()
    rig.backup(volume())
    rig.repo.restore(
        "disk", SparseVolume(SIZE), overwrite=True, budget=own_budget(), observer=metrics
    )
    seen = Exposed(metrics)
    got, opened, written = (
        seen.total("stage_bytes_total", stage=stage) for stage in ("get", "open", "write")
    )
    assert got > opened > written == SIZE


def test_a_copy_counts_its_bytes_once_and_is_no_backup_of_the_name():
    rig, metrics = Rig(), Metrics()
    rig.backup(volume())
    rig.repo.copy(Rig().repo, observer=metrics)
    assert Exposed(metrics).total("bytes_total", kind="new") == SIZE
    assert Exposed(metrics).names == set()


def test_time_that_is_not_cpu_time_is_waiting():
    metrics = Metrics()
    Job(observer=metrics).spend({"hash": 3.0, "upload": 2.0}, cpu={"hash": 2.5})
    seen = Exposed(metrics)
    assert seen.total("stage_wait_seconds_total", stage="hash") == 0.5
    assert seen.total("stage_wait_seconds_total", stage="upload") == 2


def test_a_throttled_request_is_counted_with_its_retry():
    rig, metrics = Rig(retry=RetryPolicy()), Metrics()
    rig.store.once("before", "put", "data/", raising(ThrottledError("slow down")))
    rig.backup(volume(), observer=metrics)
    seen = Exposed(metrics)
    assert seen.total("store_requests_total", verb="put", outcome="throttled") == 1
    assert seen.total("store_retries_total", verb="put", reason="throttled") == 1
    assert seen.total("store_requests_total", outcome="failed") == 0
    assert seen.total("stage_wait_seconds_total", stage="backoff") > 0


def test_a_name_that_has_only_failed_has_a_last_success_of_zero():
    rig, metrics = Rig(), Metrics()
    rig.store.once("before", "put", "snapshots/", raising(StoreError("no")))
    with pytest.raises(StoreError):
        rig.backup(volume(), observer=metrics)
    assert Exposed(metrics).last("failure") > Exposed(metrics).last("success") == 0
    rig.backup(volume(), observer=metrics)
    assert Exposed(metrics).last("success") > Exposed(metrics).last("failure")


def test_a_meter_that_raises_fails_neither_the_backup_nor_another_meter():
    broken, metrics, observer = Meter(), Metrics(), Observer()
    broken.requested = raising(ValueError("oops"))
    observer.meters = (broken, metrics)
    result = Rig().backup(volume(), observer=observer)
    assert "oops" in result.warnings[0]
    assert Exposed(metrics).last("success") > 0


@pytest.mark.parametrize("name", ['a"b\\n\\', "x\ny 1", 'é {a="b"},} # c\r', "\u2028 \x85"])
def test_a_name_stays_text_through_later_runs(tmp_path, name):
    record(tmp_path / "b.prom", name)
    record(tmp_path / "b.prom", "other")
    record(tmp_path / "b.prom", name, "failure")
    seen = Exposed(tmp_path / "b.prom")
    assert seen.names == {name, "other"}
    assert seen.last("failure", name=name) > seen.last("success", name=name) > 0


def test_jobs_that_share_a_file_lose_nothing(tmp_path):
    names = {f"disk{number}" for number in range(8)}
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: record(tmp_path / "b.prom", name), names))
    seen = Exposed(tmp_path / "b.prom")
    assert (seen.names, seen.total("bytes_total", kind="read")) == (names, 80)
    assert sorted(os.listdir(tmp_path)) == [".b.prom.lock", "b.prom"]


def test_the_file_is_written_during_a_job_and_counts_nothing_twice(tmp_path):
    metrics, path = Metrics(), tmp_path / "b.prom"
    with metrics.textfile(path, every=0.01):
        metrics.counted({"read": 10})
        metrics.backup("db", "start")
        while not Exposed(path).names:
            time.sleep(0.01)
        assert Exposed(path).last("alive") > Exposed(path).last("start") > 0
    assert Exposed(path).total("bytes_total", kind="read") == 10


def test_a_damaged_line_a_bom_and_crlf_lose_no_other_name(tmp_path):
    path = tmp_path / "b.prom"
    record(path, "db")
    damage = b'blockhaul_bytes_total{kind="re\n\xff\xfe\nblockhaul_bytes_total{kind="x"} NaN\n'
    path.write_bytes(b"\xef\xbb\xbf" + (path.read_bytes() + damage).replace(b"\n", b"\r\n"))
    record(path, "web")
    assert (Exposed(path).names, Exposed(path).total("bytes_total")) == ({"db", "web"}, 20)


def test_a_success_dated_in_the_future_gives_way_to_the_next(tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(time, "time", lambda: 9e9)
        record(tmp_path / "b.prom", "db")
    record(tmp_path / "b.prom", "db")
    assert Exposed(tmp_path / "b.prom").last("success") <= time.time()


def test_names_past_the_limit_are_counted_and_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(metrics_module, "MAX_NAMES", 2)
    monkeypatch.setattr(textfile, "MAX_NAMES", 2)
    metrics = Metrics()
    for name in "abc":
        metrics.backup(name, "start")
        record(tmp_path / "b.prom", name)
    for seen in Exposed(metrics), Exposed(tmp_path / "b.prom"):
        assert (seen.names, seen.total("names_dropped_total")) == ({"a", "b"}, 1)


def test_a_full_disk_warns_once_and_leaves_the_old_file(tmp_path, monkeypatch):
    path, warnings = tmp_path / "b.prom", []
    record(path, "db")
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raising(OSError(errno.ENOSPC, "No space left")))
    with Metrics().textfile(path, warn=warnings.append):
        pass
    assert ["No space left" in warning for warning in warnings] == [True]
    assert path.read_bytes() == before


def test_an_interrupt_is_on_disk_before_the_job_has_cleaned_up(tmp_path):
    metrics = Metrics()
    with metrics.textfile(tmp_path / "b.prom"), Trace(tmp_path / "t.json") as trace:
        job = Job(meters=[metrics, trace])
        with job.backing_up("db"):
            job.spend({"hash": 0.001})
            job.fail(KeyboardInterrupt())
            assert Exposed(tmp_path / "b.prom").last("failure", name="db") > 0
            assert "hash" in {event["name"] for event in read_trace(tmp_path / "t.json")}


def test_a_trace_stops_at_its_limit_and_is_still_whole(tmp_path):
    warnings = []
    with Trace(tmp_path / "t.json", limit=300_000, warn=warnings.append) as trace:
        for _ in range(6000):
            trace.spanned("step", time.perf_counter(), {})
    assert len(read_trace(tmp_path / "t.json")) >= 2000
    assert (tmp_path / "t.json").stat().st_size <= 300_000
    assert ["limit" in warning for warning in warnings] == [True]


def test_no_thread_outlives_the_meters(tmp_path):
    before, metrics = set(threading.enumerate()), Metrics()
    with metrics.textfile(tmp_path / "b.prom"), Trace(tmp_path / "t.json"):
        assert len(set(threading.enumerate()) - before) == 2
    assert set(threading.enumerate()) <= before

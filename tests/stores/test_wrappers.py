"""RetryingStore and MeteredStore, on a simulated clock."""

import threading

import pytest

from blockhaul.runtime.errors import (
    CancelledError,
    ObjectMissingError,
    StoreError,
    ThrottledError,
    TransientStoreError,
    UnreachableError,
)
from blockhaul.runtime.job import Job, Requests
from blockhaul.stores.metered import MeteredStore
from blockhaul.stores.retrying import RetryingStore, RetryPolicy
from blockhaul.stores.wrapper import StoreWrapper
from tests.support.stores import MemoryStore

FOR_EVER = float("inf")


class SimulatedJob(Job):
    def __init__(self):
        super().__init__()
        self.pauses = []

    def now(self):
        return sum(self.pauses)

    def sleep(self, seconds):
        self.check()
        self.pauses.append(max(seconds, 1e-6))


class Outage(StoreWrapper):
    """Fails with `error` until the time `until`."""

    def __init__(self, clock):
        super().__init__(MemoryStore())
        self._inner.put("config", b"data")
        self.clock, self.error, self.until = clock, None, 0

    def _send(self, verb, name, request):
        if self.clock() < self.until:
            raise self.error
        return request()


@pytest.fixture
def job():
    return SimulatedJob()


@pytest.fixture
def outage(job):
    return Outage(job.now)


@pytest.fixture
def store(outage, job):
    return RetryingStore(
        MeteredStore(outage, job), job, RetryPolicy(), reached=False, clock=job.now
    )


def test_ten_minutes_of_throttling_are_sat_out(store, outage, job):
    outage.error, outage.until = ThrottledError("SlowDown"), 600
    assert store.get("config") == b"data"
    assert job.pauses[0] <= 0.1
    assert 10 <= job.pauses[-1] <= 20
    assert len(set(job.pauses[-10:])) == 10, "pauses have jitter"
    assert 1 <= len(job.warnings) <= 20
    assert "SlowDown; retrying for up to" in job.warnings[0]


@pytest.mark.parametrize(
    ("kind", "seconds"), [(ThrottledError, 900), (TransientStoreError, 300), (UnreachableError, 5)]
)
def test_a_lasting_fault_becomes_permanent_at_its_deadline(store, outage, job, kind, seconds):
    outage.error, outage.until = kind("the cause"), FOR_EVER
    with pytest.raises(StoreError, match=f"the cause; gave up after {seconds} s") as caught:
        store.get("config")
    assert type(caught.value) is StoreError
    assert job.now() == pytest.approx(seconds, abs=0.01)


def test_a_store_that_was_reached_once_is_waited_for(store, outage):
    store.get("config")
    outage.error, outage.until = UnreachableError("refused"), 200
    assert store.get("config") == b"data"


def test_every_kind_of_request_is_retried_and_a_brief_fault_is_not_mentioned(store, outage, job):
    outage.error = TransientStoreError("reset")
    for request, reply in [
        (lambda: store.put("a", b"x"), None),
        (lambda: store.get_into("a", 0, memoryview(bytearray(9))), 1),
        (lambda: len(list(store.list(""))), 2),
        (lambda: store.delete("a"), None),
    ]:
        outage.until = job.now() + 0.01
        assert request() == reply
    assert job.requests == Requests(put=2, get=2, list=2, delete=2)
    assert job.warnings == ()


def test_a_permanent_error_is_not_retried(store, job):
    with pytest.raises(ObjectMissingError):
        store.get("absent")
    assert job.requests.get == 1


def test_no_time_for_retries_means_one_attempt(outage, job):
    outage.error, outage.until = UnreachableError("refused"), FOR_EVER
    store = RetryingStore(outage, job, RetryPolicy(faults=0), reached=False, clock=job.now)
    with pytest.raises(StoreError, match="gave up"):
        store.get("config")
    assert job.pauses == []


def test_cancelling_the_job_ends_the_retries():
    job, outage = Job(), Outage(lambda: 0)
    outage.error, outage.until = ThrottledError("SlowDown"), FOR_EVER
    store = RetryingStore(MeteredStore(outage, job), job, RetryPolicy(), reached=True)
    threading.Timer(0.02, job.fail, [CancelledError()]).start()
    with pytest.raises(CancelledError):
        store.get("config")
    with pytest.raises(CancelledError):
        store.put("a", b"x")
    assert job.requests.put == 0


def test_the_meter_counts_every_attempt_and_only_the_bytes_that_arrived(store, outage, job):
    outage.error, outage.until = TransientStoreError("reset"), 0.01
    store.put("a", bytes(100))
    store.get("a")
    store.get_into("a", 90, memoryview(bytearray(50)))
    assert job.requests == Requests(put=2, get=2, list=0, delete=0)
    assert (job.counts["uploaded"], job.counts["downloaded"]) == (100, 110)

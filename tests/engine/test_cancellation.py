"""Stopping a job from outside, and limits within limits."""

import threading
import time

import pytest

from blockhaul import Budget, Cancellation, CancelledError, Limits, Observer
from blockhaul.runtime.job import Job
from tests.support.rig import Rig
from tests.support.volumes import PAGE, SparseVolume


def cancellable():
    observer = Observer()
    observer.cancellation = Cancellation()
    return observer


def test_a_cancellation_ends_a_wait_and_reaches_later_jobs():
    observer = cancellable()
    job = Job(observer=observer)
    threading.Timer(0.01, observer.cancellation.cancel).start()
    with pytest.raises(CancelledError):
        job.sleep(1000)
    with pytest.raises(CancelledError):
        Job(observer=observer).check()
    Job(observer=cancellable()).check()


def test_a_cancellation_ends_the_wait_for_another_job_on_the_budget():
    budget, observer = Budget(), cancellable()
    observer.note = lambda message: observer.cancellation.cancel()  # it says that it waits
    with Job(budget).seated():
        with pytest.raises(CancelledError), Job(budget, observer).seated():
            pass
        assert len(budget.seats) == 1


def test_a_cancellation_ends_a_pre_command_and_the_post_command_still_runs(tmp_path):
    rig, observer = Rig(), cancellable()

    def cancel_once_started():
        while not (tmp_path / "started").exists():
            time.sleep(0.01)
        observer.cancellation.cancel()

    threading.Thread(target=cancel_once_started, daemon=True).start()
    with pytest.raises(CancelledError):
        rig.backup(
            SparseVolume(PAGE),
            pre_command=f"touch {tmp_path}/started; exec sleep 1000",
            post_command=f"touch {tmp_path}/thawed",
            observer=observer,
        )
    assert (tmp_path / "thawed").exists()
    assert rig.ids() == []


def test_a_job_with_narrowed_limits_pays_both_its_own_and_the_shared_ones():
    shared = Limits(upload=1 << 20, read=1 << 20)
    own = shared.narrowed(Limits(upload=1 << 30, read=1 << 10, download=1 << 15))
    assert own == Limits(upload=1 << 20, read=1 << 10, download=1 << 15)

    observer = cancellable()
    Job(Budget(limits=own)).pace("upload", 1 << 40)
    other = Job(Budget(limits=shared.narrowed(Limits())), observer)
    observer.cancellation.cancel()
    other.pace("read", 1)  # no debt, so no wait in which to see that it is cancelled
    with pytest.raises(CancelledError):
        other.next_portion("upload", 1, 1, 1)

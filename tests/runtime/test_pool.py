import itertools
import threading

import pytest

from blockhaul.runtime.errors import CancelledError
from blockhaul.runtime.job import Job, Observer
from blockhaul.runtime.pool import Pool, batched


def test_results_keep_the_order_of_items_that_finish_out_of_order():
    second_done = threading.Event()

    def work(item):
        assert item or second_done.wait(30)
        second_done.set()
        return item

    with Pool(Job(), 2, "test") as pool:
        assert list(pool.map(work, range(20))) == list(range(20))


@pytest.mark.parametrize(("ahead", "bound"), [(None, 8), (1, 1), (3, 3)])
def test_only_a_bounded_number_of_items_is_taken_ahead(ahead, bound):
    items = itertools.count()
    with Pool(Job(), 2, "test") as pool:
        assert next(pool.map(str, items, ahead)) == "0"
    assert next(items) == bound


def test_the_first_error_wins_over_the_cancellations_that_it_causes():
    job, waiting = Job(), threading.Event()

    def work(item):
        if item == 0:
            waiting.set()
            job.sleep(30)
        waiting.wait(30)
        raise ValueError(item)

    with pytest.raises(ValueError, match=r"^1$"), Pool(job, 2, "test") as pool:
        pool.run(work, itertools.count())


def test_no_queued_work_starts_after_an_error():
    started = []

    def work(item):
        started.append(item)
        raise ValueError("failed")

    with pytest.raises(ValueError, match="failed"), Pool(Job(), 1, "test") as pool:
        pool.run(work, range(100))
    assert started == [0]


def test_an_interrupt_stops_the_workers_and_waits_for_them():
    job, futures = Job(), []

    def interrupted():
        with Pool(job, 2, "interrupted") as pool:
            futures.append(pool.submit(job.sleep, 30))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert isinstance(futures[0].exception(0), CancelledError)
    assert not [thread for thread in threading.enumerate() if "-interrupted" in thread.name]


def test_closing_a_generator_early_does_not_stop_the_job():
    job = Job()

    def results():
        with Pool(job, 2, "test") as pool:
            yield from pool.map(str, range(100))

    first = results()
    next(first)
    first.close()
    assert len(list(results())) == 100


def test_batches_are_full_but_for_the_last():
    assert list(batched(range(5), 2)) == [[0, 1], [2, 3], [4]]
    assert list(batched([], 2)) == []


def test_a_part_on_its_jobs_budget_does_not_wait_for_that_job():
    job = Job()
    with job.seated(), job.part(job.budget, Observer()):
        assert len(job.budget.seats) == 1

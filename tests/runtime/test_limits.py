"""The pacer, on a clock that the test moves."""

import random
import threading
import time
from types import SimpleNamespace

import pytest

from blockhaul import CancelledError, Limits, UsageError
from blockhaul.runtime import limits
from blockhaul.runtime.limits import Pacer, portion


class Taker:
    pass


def just(amount):
    return lambda rate: amount


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def sleepless(clock, lateness=lambda: 1e-6):
    """A pacer whose waits only move the clock."""
    pacer = Pacer()
    pacer._changed.wait = lambda seconds: setattr(clock, "now", clock.now + seconds + lateness())
    return pacer


@pytest.mark.parametrize("rate", [1024, 250_000, 10**9])
def test_a_rate_holds_over_any_ten_seconds_despite_late_wake_ups(clock, rate):
    dice, taker, taken = random.Random(rate), Taker(), []
    pacer = sleepless(clock, lambda: dice.uniform(1e-6, 0.03))
    pacer.take(just(0), taker, lambda: rate, lambda: None)
    clock.now += 600  # idle time is not saved up
    while clock.now < 630:
        amount = dice.randint(1, portion(rate, 0.2, 1))
        pacer.take(just(amount), taker, lambda: rate, lambda: None)
        taken.append((clock.now, amount))
    for start in (at for at, _ in taken if at < 620):
        moved = sum(amount for at, amount in taken if start <= at < start + 10)
        assert moved == pytest.approx(10 * rate, rel=0.035)


@pytest.mark.parametrize("new_rate", [None, 10**9])
def test_a_wait_ends_when_the_rate_is_raised(clock, new_rate):
    pacer, taker = sleepless(clock), Taker()
    for _ in range(2):
        pacer.take(just(10**6), taker, lambda: 1000 if clock.now < 5 else new_rate, lambda: None)
    assert 5 <= clock.now < 5.3


def test_a_lowered_rate_neither_stretches_a_debt_nor_lets_a_large_portion_through(clock):
    pacer, taker, sizes = sleepless(clock), Taker(), []

    def size(rate):
        return portion(rate, 0.2, 1)

    while clock.now < 10:
        sizes.append(size(pacer.take(size, taker, lambda: 1024 if clock.now else 10**9, int)))
    assert sum(sizes[1:]) == pytest.approx(10 * 1024, rel=0.03)


def test_a_stopped_job_leaves_the_queue(clock):
    def stopped():
        raise CancelledError("stopped")

    pacer, taker = sleepless(clock), Taker()
    pacer.take(just(1000), taker, lambda: 1000, stopped)
    with pytest.raises(CancelledError):
        pacer.take(just(1000), taker, lambda: 1000, stopped)
    pacer.take(just(1000), Taker(), lambda: 1000, lambda: None)
    assert clock.now == pytest.approx(1, abs=0.01)


def test_a_job_with_many_threads_gets_no_more_than_one_with_few(clock):
    pacer, greedy, modest, served, threads = Pacer(), Taker(), Taker(), [], []
    pacer.take(just(1), Taker(), lambda: 1, lambda: None)

    def take(taker, amount):
        pacer.take(just(amount), taker, lambda: 1, lambda: None)
        served.append(taker)

    def until(condition):
        while not condition():
            with pacer._changed:
                pacer._changed.notify_all()
            time.sleep(0.0005)

    for taker, amount in [(greedy, 1)] * 8 + [(modest, 1)] * 3:
        threads.append(threading.Thread(target=take, args=(taker, amount)))
        threads[-1].start()
        until(lambda: len(pacer._queue) == len(threads))
    for count in range(1, 12):
        clock.now += 2
        until(lambda count=count: len(served) == count)
    assert served == [greedy, modest] * 3 + [greedy] * 5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("upload", 0),
        ("read", -1),
        ("iops", 0.5),
        ("cpus", float("nan")),
        ("download", "1M"),
        ("uplod", 2048),
    ],
)
def test_a_wrong_limit_is_refused_and_changes_nothing(name, value):
    given = Limits(upload=4096)
    with pytest.raises(UsageError, match=name):
        setattr(given, name, value)
    assert given == Limits(upload=4096)

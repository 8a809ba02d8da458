"""The window of requests in flight, against a model of a link and on the model's clock."""

import contextlib
import threading

import pytest

from blockhaul import CancelledError
from blockhaul.runtime.errors import ObjectMissingError, ThrottledError
from blockhaul.stores.window import Window

MB = 10**6


class Model:
    """Each stream gets at most `stream` bytes a second, and all together `total`."""

    def __init__(self, stream, total, size=4):
        self.stream, self.total, self.now, self.sizes = stream, total, 0.0, []
        self.window = Window(size, lambda: self.now)
        self._flying = []  # each one's bytes left, and its slot

    def run(self, requests, *, demand=1000, throttled_past=1000):
        """Returns the bytes a second."""
        start, done = self.now, 0
        for _ in range(requests):
            while len(self._flying) < min(self.window.size, demand):
                slot = contextlib.ExitStack()
                slot.enter_context(self.window.slot(8 * MB, lambda: None))
                self._flying.append([8 * MB, slot, len(self._flying) >= throttled_past])
            self._flying.sort(key=lambda each: (not each[2], each[0]))
            left, slot, is_refused = self._flying[0]
            if is_refused:
                slot.__exit__(ThrottledError, ThrottledError("SlowDown"), None)
            else:
                self.now += left / min(self.stream, self.total / len(self._flying))
                for each in self._flying:
                    each[0] -= left
                slot.close()
                done += 8 * MB
            del self._flying[0]
            self.sizes.append(self.window.size)
        return done / (self.now - start)


@pytest.mark.parametrize("streams", [1, 10, 100])
def test_it_grows_until_the_link_is_full_and_little_further(streams):
    model = Model(50 * MB, streams * 50 * MB)
    model.run(1000)
    assert model.run(3000) > 0.93 * model.total
    assert max(model.sizes) <= max(12, 6 * streams)
    assert model.window.rate == pytest.approx(model.total, rel=0.1)


def test_it_follows_a_link_that_has_become_wider():
    model = Model(50 * MB, 100 * MB)
    model.run(300)
    model.total *= 20
    model.run(1000)
    assert model.run(1000) > 0.9 * model.total


def test_it_does_not_grow_while_it_holds_nothing_back():
    model = Model(50 * MB, 5000 * MB)
    model.run(200, demand=2)
    assert set(model.sizes) == {4}


def test_it_backs_off_on_slow_down_and_comes_back_slowly():
    model = Model(50 * MB, 5000 * MB, size=64)
    model.run(1, demand=4)
    model.run(200, throttled_past=10)
    model.sizes.clear()
    model.run(1000, throttled_past=10)
    assert 5 <= min(model.sizes) <= max(model.sizes) <= 11
    model.run(1000)
    assert 30 < model.window.size < 60


def test_requests_that_are_refused_together_halve_it_once():
    window = Window(16)
    slots = [window.slot(MB, lambda: None) for _ in range(16)]
    for slot in slots:
        slot.__enter__()
    for slot in slots:
        slot.__exit__(ThrottledError, ThrottledError("SlowDown"), None)
    with pytest.raises(ObjectMissingError), window.slot(MB, lambda: None):
        raise ObjectMissingError("an answer like any other")
    assert window.size == 8


def test_on_a_slow_link_few_requests_share_it():
    model = Model(MB, MB // 10, size=32)
    model.run(100)
    assert model.window.size <= 3


def test_a_stopped_job_gives_up_its_place():
    def stopped():
        raise CancelledError("stopped")

    window, entered = Window(1), threading.Event()

    def enter():
        with window.slot(MB, lambda: None):
            entered.set()

    with window.slot(MB, stopped):
        threading.Thread(target=enter, daemon=True).start()
        with pytest.raises(CancelledError), window.slot(MB, stopped):
            pytest.fail("the window was full")
        assert not entered.is_set()
    assert entered.wait(60)

"""`--compression auto` and the size of packs, for a link whose speed the test sets."""

from types import SimpleNamespace

import pytest

from blockhaul import Budget, Limits
from blockhaul.engine.levels import LevelChooser, Tally
from blockhaul.repository.pack_pace import PackPace
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.job import Job
from blockhaul.stores.window import Window
from tests.support.rig import Rig
from tests.support.volumes import SparseVolume, noise

# A machine that is not quite the one that the ladder was measured on: MB/s of a core, and the size.
SPEEDS = {
    1: (300, 0.33),
    3: (220, 0.31),
    7: (70, 0.29),
    9: (45, 0.285),
    14: (6, 0.27),
    16: (4, 0.265),
}
OTHER_SPEED = 1500
CORES = 2


def seconds_a_megabyte(level, link):
    speed, size = SPEEDS[level]
    return max((1 / speed + 1 / OTHER_SPEED) / CORES, size / link)


class Model:
    def __init__(self, setting="auto", cpus=CORES):
        self.pace = SimpleNamespace(rate=None, fullness=0.0)
        self.chooser = LevelChooser(setting, Job(Budget(cpus=cpus, memory=256 * MIB)), self.pace)

    def work(self, link, seconds=20, *, unchanged=0, raw=0):
        """For each MB that shrinks, others are found `unchanged` or stored `raw`."""
        for _ in range(20 * CORES * seconds):
            level = self.chooser.current
            speed, size = SPEEDS[level]
            other = (1 + unchanged + raw) / OTHER_SPEED
            megabytes = 0.05 / (1 / speed + other)
            sent = (size + raw) * CORES / (1 / speed + other)
            self.pace.rate, self.pace.fullness = link * 1e6, float(sent > link)
            sizes = (each * megabytes * 1e6 for each in (1, size, raw))
            self.chooser.note(level, Tally(*sizes, megabytes / speed, megabytes * other))
        return self.chooser.current


@pytest.mark.parametrize("megabits", [1, 10, 30, 100, 300, 1000, 10_000])
def test_auto_settles_near_the_best_level(megabits):
    link = megabits / 8
    best = min(seconds_a_megabyte(level, link) for level in SPEEDS)
    assert seconds_a_megabyte(Model().work(link), link) <= 1.07 * best


def test_auto_follows_the_link_both_ways():
    model = Model()
    assert [model.work(link, 5) for link in (1000, 0.5, 12, 1000)] == [1, 16, 9, 1]


def test_auto_spends_no_time_that_hashing_needs_or_the_cpu_limit_denies():
    assert Model().work(12) == 9
    assert Model().work(12, unchanged=100) == 1
    assert Model(cpus=0.25).work(12) <= 3


def test_data_that_does_not_shrink_buys_no_high_level():
    assert Model().work(500, raw=1000) == 1


def test_a_fixed_level_stays():
    assert Model(3).work(0.5) == 3


@pytest.mark.slow
def test_a_backup_over_a_slow_link_compresses_harder_and_restores(monkeypatch):
    rig, text = Rig(256 << 10), noise(3 * MIB).hex().encode()
    monkeypatch.setattr(Window, "rate", property(lambda _: 1000, lambda *_: None), raising=False)
    monkeypatch.setattr("blockhaul.runtime.stopwatch._REPORT_EVERY", 0)
    volume = SparseVolume.of(text[: 2 * MIB])
    result = rig.backup(volume)
    assert result.levels == {1: MIB // 4, 16: 7 * MIB // 4}
    assert rig.restored("disk") == volume.content()


def test_packs_are_small_on_a_slow_link_and_whole_on_a_fast_one():
    repo = (
        Rig().inside().for_job(Job(Budget(cpus=2, memory=1024 * MIB, limits=(limits := Limits()))))
    )
    pace = PackPace(repo)

    def size_at(rate):
        repo.link.uploads.rate = rate and rate * MIB
        return pace.pack_size / MIB

    assert [size_at(rate) for rate in (None, 0.01, 1, 12, 500)] == [4, 2, 2, 6, 32]
    pace.note_closed(1024 * MIB)  # once the link has a queue to work on, it can wait for a pack
    assert [size_at(rate) for rate in (0.01, 1, 12, 500)] == [2, 8, 32, 32]
    limits.upload = MIB
    assert size_at(500) == 8

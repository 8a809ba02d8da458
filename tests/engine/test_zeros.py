"""A device with no hole map, whose long stretches of zeros are skimmed."""

import random

import pytest

from blockhaul import CancelledError, Volume
from blockhaul.engine.ring_reader import RING_SIZE, RingReader, ZeroStreak
from blockhaul.runtime.buffers import KIB, MIB, allocate, fill_zeros
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from tests.support.rig import Rig
from tests.support.volumes import SparseVolume


class Device(Volume):
    def __init__(self, size, places):
        self.size, self.places, self.lengths = size, places, []

    def read_into(self, buffer, offset):
        assert offset + len(buffer) <= self.size
        self.lengths.append(len(buffer))
        fill_zeros(buffer)
        for place in self.places:
            if 0 <= place - offset < len(buffer):
                buffer[place - offset] = 1


@pytest.mark.parametrize("block_size", [64 * KIB, 256 * KIB, 4 * MIB])
def test_a_skim_misses_no_byte(block_size, monkeypatch):
    monkeypatch.setattr("blockhaul.engine.ring_reader._ZEROS_TO_SKIM", 0)
    size, chance = 70 * MIB + 1234, random.Random(block_size)
    edges = [chance.randrange(1, 35) * 2 * MIB - before for before in (0, 1, 0, 1)]
    places = {*edges, chance.randrange(size), size - 1}
    device, rig = Device(size, places), Rig(block_size)
    result = rig.backup(device)
    sparse = SparseVolume(size, [(place, b"\1") for place in places])
    assert rig.restored(result.snapshot) == sparse.content()
    blocks = {place - place % block_size for place in places}
    assert result.bytes_read == size < sum(device.lengths) <= size + 3 * RING_SIZE
    assert size - result.bytes_zero == sum(min(block_size, size - start) for start in blocks)


def test_zeros_are_read_once_and_handed_over_in_long_stretches(rig, monkeypatch):
    tasks, submit = [], Pool.submit
    monkeypatch.setattr("blockhaul.engine.ring_reader._ZEROS_TO_SKIM", MIB)
    monkeypatch.setattr(Pool, "submit", lambda *call: tasks.append(0) or submit(*call))
    device = Device(2048 * MIB, [])
    result = rig.backup(device, block_size=256 * KIB)
    assert result.bytes_zero == sum(device.lengths) == device.size
    assert len(tasks) < len(device.lengths) / 4


def test_a_skim_stops_with_its_job():
    job, device, streak = Job(), Device(1024 * MIB, []), ZeroStreak()
    streak.length, read = device.size, device.read_into
    device.read_into = lambda *call: (read(*call), job.fail(CancelledError("stop")))
    with Pool(job, 2, "read") as threads:
        reader = RingReader(job, device, MIB, allocate(RING_SIZE), threads, streak)
        with pytest.raises(CancelledError):
            list(reader.read([range(1024)]))
    assert 1 <= len(device.lengths) <= 2

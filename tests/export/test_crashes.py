"""Power cuts, simulated: any of the sectors that were written since the last flush may be lost."""

import random
import uuid

import pytest

from blockhaul import VolumeError, WritableVolume
from blockhaul.export import grains
from blockhaul.export.grains import GRAIN, Grains, map_size
from blockhaul.export.layers import LayeredDisk, Layers
from tests.export.disks import read, write
from tests.support.volumes import noise

SECTOR = 512
SIZE = 12 * GRAIN + SECTOR


class Drive(WritableVolume):
    def __init__(self, content):
        self.size = len(content)
        self.cached, self.durable = bytearray(content), bytes(content)
        self.after_write = self.before_flush = self.after_flush = lambda: None

    def read_into(self, buffer, offset):
        buffer[:] = self.cached[offset : offset + len(buffer)]

    def write(self, data, offset):
        self.cached[offset : offset + len(data)] = data
        self.after_write()

    def zero(self, offset, length):
        self.write(bytes(length), offset)

    def flush(self):
        self.before_flush()
        self.durable = bytes(self.cached)
        self.after_flush()

    def after_a_cut(self, rng):
        choices = zip(sectors(self.durable), sectors(self.cached), strict=True)
        return Drive(b"".join(map(rng.choice, choices)))


class Machine:
    BASE = Drive(noise(SIZE))

    def __init__(self, drives=None):
        blank = bytes(map_size(SIZE))
        # The volume above holds old data, as a restore's target may.
        self.drives = drives or [Drive(noise(SIZE, 1)), Drive(blank), Drive(blank)]
        self.upper, self.map, self.recent = self.drives
        layers = Layers(self.BASE, self.upper, Grains(SIZE, self.map, self.recent))
        self.disk = LayeredDisk(layers, uuid.uuid4())


def sectors(content):
    return [bytes(content[start : start + SECTOR]) for start in range(0, len(content), SECTOR)]


@pytest.fixture
def reboot(monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(grains, "boot_id", lambda: b"first")

    def reboot(machine, choose=rng):
        with monkeypatch.context() as patch:
            patch.setattr(grains, "boot_id", lambda: b"second")
            return Machine([drive.after_a_cut(choose) for drive in machine.drives])

    return reboot


@pytest.mark.parametrize("seed", range(8))
def test_after_a_cut_at_any_moment_each_sector_is_as_flushed_or_newer(seed, reboot):
    rng, machine, model = random.Random(seed), Machine(), Drive(noise(SIZE))
    allowed = [{sector} for sector in sectors(model.cached)]

    def cut():
        found = sectors(read(reboot(machine).disk))
        assert [n for n, sector in enumerate(found) if sector not in allowed[n]] == []

    for drive in machine.drives:
        drive.after_write = drive.before_flush = drive.after_flush = cut
    for step in range(25):
        kind, offset = rng.choice(["write", "write", "zero", "fill", "flush"]), rng.randrange(SIZE)
        length = min(rng.choice([1, SECTOR, GRAIN, 2 * GRAIN + 7]), SIZE - offset)
        data = bytes(length) if kind == "zero" else noise(length, step + 2)
        if kind in ("write", "zero"):
            model.write(data, offset)
            for known, sector in zip(allowed, sectors(model.cached), strict=True):
                known.add(sector)
        if kind == "write":
            write(offset, data, machine.disk)
        elif kind == "zero":
            machine.disk.zero(offset, length)
        elif kind == "fill":
            start = offset - offset % GRAIN
            machine.disk.fill(memoryview(noise(SIZE))[start:][: 2 * GRAIN], start)
        else:
            machine.disk.flush()
            allowed[:] = [{sector} for sector in sectors(model.cached)]
        cut()
        assert read(machine.disk) == model.cached


class Worst:
    """Loses all that was not flushed."""

    @staticmethod
    def choice(states):
        return states[0]


def test_a_write_that_comes_during_a_flush_is_left_to_the_next(reboot):
    machine, data = Machine(), noise(GRAIN, 5)
    write(0, data, machine.disk)
    machine.upper.after_flush = lambda: write(GRAIN, data, machine.disk)
    machine.disk.flush()
    assert read(reboot(machine, Worst).disk) == data + noise(SIZE)[GRAIN:]
    machine.disk.flush()
    assert read(reboot(machine, Worst).disk, 0, 2 * GRAIN) == data * 2


@pytest.mark.parametrize("is_killed_in_a_flush", [False, True])
def test_what_a_killed_process_left_is_kept_and_the_next_flush_covers_it(
    reboot, is_killed_in_a_flush
):
    def kill():
        raise SystemExit

    machine = Machine()
    write(100, b"unflushed", machine.disk)
    if is_killed_in_a_flush:
        machine.map.before_flush = kill
        with pytest.raises(SystemExit):
            machine.disk.flush()
        machine.map.before_flush = lambda: None
    again = Machine(machine.drives)
    assert read(again.disk, 100, 9) == b"unflushed"
    again.disk.flush()
    assert read(reboot(again, Worst).disk, 100, 9) == b"unflushed"


def test_after_a_failed_flush_none_succeeds_and_a_restart_trusts_no_lost_data():
    def lose_the_pages():
        machine.upper.cached[:] = machine.upper.durable
        machine.upper.before_flush = lambda: None
        raise VolumeError("Input/output error")

    machine = Machine()
    write(0, noise(GRAIN, 5), machine.disk)
    machine.upper.before_flush = lose_the_pages
    for _ in range(2):
        with pytest.raises(VolumeError, match="Input/output error"):
            machine.disk.flush()
    assert read(Machine(machine.drives).disk) == noise(SIZE)


def test_a_write_that_finds_no_room_changes_nothing():
    def refuse():
        raise VolumeError("No space left")

    machine = Machine()
    machine.upper.after_write = refuse
    with pytest.raises(VolumeError):
        write(10, noise(2 * GRAIN, 5), machine.disk)
    machine.disk.flush()
    assert read(machine.disk) == noise(SIZE)

"""Short ways to harm a repository in memory, to repair it, and to see what came of that."""

import pytest

from blockhaul.repository.checks import read_damage
from tests.support.rig import BLOCK, Rig, own_budget
from tests.support.volumes import PlainSource, SparseVolume, TrackingSource, noise


def flip(place):
    return lambda memory, name, other: memory.flip(name, place(len(memory.objects[name])))


def edit(change):
    return lambda memory, name, other: memory.put(name, change(memory.objects[name]))


def swap(memory, name, other):
    objects = memory.objects
    objects[name], objects[other] = objects[other], objects[name]


HARMS = {
    "first byte": flip(lambda size: 0),
    "sixth byte": flip(lambda size: 5),
    "middle": flip(lambda size: size // 2),
    "near the end": flip(lambda size: size - 20),
    "last byte": flip(lambda size: size - 1),
    "emptied": edit(lambda data: b""),
    "halved": edit(lambda data: data[: len(data) // 2]),
    "a byte short": edit(lambda data: data[:-1]),
    "a byte long": edit(lambda data: data + b"\0"),
    "doubled": edit(lambda data: data + data),
    "swapped": swap,
    "deleted": lambda memory, name, other: memory.delete(name),
}
BLOB = BLOCK + 29


def repair(rig, copy=None, *volumes, **options):
    sources = [v if isinstance(v, PlainSource) else PlainSource(v) for v in volumes]
    return rig.repo.repair(copy=copy and copy.repo, sources=sources, budget=own_budget(), **options)


def copy_of(rig):
    """Under another key."""
    copy = Rig()
    assert rig.repo.copy(copy.repo, budget=own_budget()).ok
    return copy


def contents(rig):
    return [(each.name, each.time, rig.restored(each)) for each in rig.repo.snapshots()]


def known_damage(rig):
    return read_damage(rig.inside(), pytest.fail)


def is_sound(rig):
    return rig.repo.verify(read_data=True).problems == ()


def one_pack(rig, blocks=4):
    volume = SparseVolume.of(noise(blocks * BLOCK))
    rig.backup(volume)
    return volume, *rig.memory.names("data/")


class Scene:
    """A snapshot with one object of each kind, a later one that shares them, and a bystander."""

    def __init__(self):
        self.rig = rig = Rig()
        text = b"words " * (BLOCK // 2)
        self.first = SparseVolume(300 * BLOCK - 7, {0: noise(4 * BLOCK), 297 * BLOCK - 7: text})
        self.volume = self.first.copy()
        source = TrackingSource(self.volume, attachments={"domain.xml": b"<domain/>"})
        with rig.new_objects() as self.own:
            rig.backup(source, tags=["gold"])
        self.volume.write(b"later", 130 * BLOCK)
        rig.backup(source)
        with rig.new_objects() as self.others:
            rig.backup(SparseVolume.of(noise(3 * BLOCK, 1)), "bystander")
        self.expected, self.copy = contents(rig), copy_of(rig)

    def harmed(self, kind, harm):
        rig = Rig(like=self.rig)
        (name,), (other,) = (
            [n for n in of if n.startswith(kind)] for of in (self.own, self.others)
        )
        kept = rig.memory.objects[other]
        HARMS[harm](rig.memory, name, other)
        rig.memory.objects[other] = kept
        return rig

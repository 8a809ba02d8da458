"""Whatever is wrong with its metadata, a disk ends in files or in a clear error."""

import random

import pytest

from blockhaul import VolumeError
from blockhaul.filesystems.browser import Browser
from blockhaul.filesystems.layout import Layout
from blockhaul.filesystems.tree import DiskTree
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.job import Job
from blockhaul.volumes.base import Volume
from tests.files.trees import MIB, noise
from tests.filesystems.images import debugfs, ext_of, ntfs_of, xfs_of

ROUNDS = 300
FILES = {"large": noise(300_000), "small": b"x"}
NESTED = FILES | {f"dir/{number:040}": b"" for number in range(12)}


class Harmed(Volume):
    """An image with some bytes changed. It notes which are read that are not zero."""

    def __init__(self, file, changes):
        self.size = file.seek(0, 2)
        self.seen = set()
        self._file, self._changes = file, changes

    def read_into(self, buffer, offset):
        self._file.seek(offset)
        assert self._file.readinto(buffer) == len(buffer)
        if not self._changes and len(buffer) <= 4096:
            self.seen.update(offset + (at & -4) for at, byte in enumerate(buffer) if 0 < byte < 255)
        for at, byte in self._changes.items():
            if 0 <= at - offset < len(buffer):
                buffer[at - offset] = byte


def read_all(volume):
    job, buffer = Job(), memoryview(bytearray(MIB))
    browser = Browser(job, Layout(volume, list, job.warn), "disk", 0)
    tree = DiskTree(job, browser, [b""])
    for item in tree.walk(job, browser.refuse):
        if item.handle:
            with tree.open(item) as content:
                content.read_into(buffer)
    browser.finish("read")


def ext_without_checksums(directory, kind):
    image = ext_of(directory, NESTED, "-O", "^metadata_csum", kind=kind)
    debugfs(
        image,
        f"ea_set small user.long {'v' * 300}",
        "ea_set large user.k v",
        f"symlink link {'x' * 90}",
    )
    return image


@pytest.mark.slow
@pytest.mark.usefixtures("rig")
@pytest.mark.parametrize(
    "make",
    [
        lambda directory: ext_without_checksums(directory, "ext4"),
        lambda directory: ext_without_checksums(directory, "ext2"),
        lambda directory: xfs_of(directory, NESTED, "-m", "crc=0"),
        lambda directory: ntfs_of(directory, FILES | {"small:stream": b"y"}),
    ],
    ids=["ext4", "ext2", "XFS", "NTFS"],
)
def test_random_damage_raises_nothing_unforeseen(tmp_path, make):
    draw, refused = random.Random(0), 0
    with open(make(tmp_path), "rb") as file:
        read_all(whole := Harmed(file, {}))
        words = sorted(whole.seen)
        for _ in range(ROUNDS):
            places = (word + draw.randrange(4) for word in draw.sample(words, 4))
            try:
                read_all(
                    Harmed(file, {at: draw.choice((0, 255, draw.randrange(256))) for at in places})
                )
            except (VolumeError, UsageError):
                refused += 1
    assert 0 < refused < ROUNDS

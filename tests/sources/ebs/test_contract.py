"""The contract of sources, with a volume of which each backup gets a new snapshot."""

import random

import pytest

from blockhaul.runtime.buffers import GIB
from tests.sources.contract import Disk, SourceContract
from tests.support.ebs import BLOCK, ZEROS

pytestmark = pytest.mark.slow


class EbsDisk(Disk):
    size = 2 * GIB
    size_step = GIB
    can_shrink = False
    granularity = BLOCK
    is_target = False

    def __init__(self, aws):
        self._aws = aws
        self._blocks = {}
        self._gibibytes = self.size // GIB
        self._taken = set()

    @property
    def locator(self):
        snapshot = self._aws.add(dict(self._blocks), gibibytes=self._gibibytes)
        self._taken.add(snapshot.id)
        return snapshot.locator

    def write(self, data, offset):
        while data:
            index, start = divmod(offset, BLOCK)
            part, data = data[: BLOCK - start], data[BLOCK - start :]
            old = self._blocks.get(index, ZEROS)
            self._blocks[index] = old[:start] + part + old[start + len(part) :]
            offset += len(part)

    def discard(self, offset, length):
        """EBS has none, but its model lets a block be absent from the second snapshot."""
        self.zero(offset, length)
        for index in range(-(-offset // BLOCK), (offset + length) // BLOCK):
            del self._blocks[index]

    def resize(self, size):
        self._gibibytes = size // GIB

    def leftovers(self):
        assert self._taken <= self._aws.snapshots.keys()
        return sorted(self._aws.snapshots.keys() - self._taken)


class TestEbs(SourceContract):
    @pytest.fixture
    def disk(self, aws):
        rng = random.Random(0)
        aws.page_sizes = lambda most: rng.choice([0, 1, 3, 10, most])
        return EbsDisk(aws)

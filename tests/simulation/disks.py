"""What the simulation backs up. A state gives a small number for each block that is not a hole."""

import contextlib

from blockhaul import Capture, CapturedVolume, Extent, Source, UntrackedError
from tests.support.volumes import PAGE, SparseVolume

BLOCKS = (0, 1, 2, 128, 129, 256, 257)  # in three leaves, so a backup can checkpoint twice
VALUES = range(4)  # few, so that dead blocks are wanted again
SIZE = 3 * 128 * PAGE


def pages_of(state):
    return {number: b"block %d is %d" % (number, value) for number, value in state.items()}


def trimmed(block):
    """A quick way to strip the zeros at its end."""
    head = bytes(block[:32]).rstrip(b"\0")
    return head if head.ljust(PAGE, b"\0") == block else block


class Target(SparseVolume):
    def write(self, data, offset):
        for start in range(0, len(data), PAGE):
            self.pages[(offset + start) // PAGE] = trimmed(bytes(data[start : start + PAGE]))


def volume_of(state):
    volume = SparseVolume(SIZE)
    volume.pages = pages_of(state)
    return volume


class Disks(Source):
    """One instant of a machine's disks. `history` has all of its states, and grows by these."""

    def __init__(self, identity, states, history, *, tracks=True):
        self.identity = identity
        self._states = states
        self._history = history
        self._tracks = tracks

    @contextlib.contextmanager
    def capture(self, request):
        yield Capture([self._captured(f"disk{n}", each) for n, each in enumerate(self._states)])

    def _captured(self, name, state):
        def changes_since(token):
            if not self._tracks:
                raise UntrackedError("the tracking was lost")
            old = self._history[int(token)]
            changed = (n for n in sorted({*old, *state}) if old.get(n) != state.get(n))
            return [Extent(number * PAGE, PAGE) for number in changed]

        self._history.append(state)
        return CapturedVolume(
            name, volume_of(state), token=str(len(self._history) - 1), changes_since=changes_since
        )


def donor():
    """A source that has every block."""
    return Disks("donor", [dict.fromkeys(BLOCKS, value) for value in VALUES], [])

"""What a volume held, and when. It is made from the changes alone, and shares no code with
blockhaul."""

import hashlib
import math
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20
SIZE = 48 * MIB
_BLOCK, _CLUSTER, _PAGE = 256 * KIB, 64 * KIB, 4 * KIB
_RECURRING_BLOCKS = 60

State = tuple[bytes, ...]
"""The hash of each MiB."""


class Change(NamedTuple):
    """It lies within one MiB, and so in one RBD object. That makes it atomic against a snapshot."""

    offset: int
    data: bytes
    is_discard: bool = False


class _Generation(NamedTuple):
    state: State
    began: float
    reached: float


def state_of(content: bytes | bytearray) -> State:
    view = memoryview(content)
    return tuple(hashlib.sha1(view[at : at + MIB]).digest() for at in range(0, len(view), MIB))


def first_changes(chance: random.Random) -> list[Change]:
    """They fill half of the volume."""
    chosen = chance.sample(range(0, SIZE, MIB), SIZE // MIB // 2)
    return [Change(offset, _data(chance, MIB)) for offset in chosen]


def next_change(chance: random.Random) -> Change:
    """The start of the volume is hot and its end cold, so packs die in part."""
    start, kind = int(chance.random() ** 3 * (SIZE // MIB)) * MIB, chance.random()

    def place(length: int, unit: int) -> int:
        return start + chance.randrange(0, MIB - length + 1, unit)

    if kind < 0.2:
        length = chance.choice([_CLUSTER, _BLOCK, MIB])
        return Change(place(length, _CLUSTER), bytes(length), is_discard=True)
    if kind < 0.4:  # a backup then finds blocks in packs that a prune may want to delete
        block = random.Random(chance.randrange(_RECURRING_BLOCKS)).randbytes(_BLOCK)
        return Change(place(_BLOCK, _BLOCK), block)
    length = chance.choice([_PAGE, _PAGE, _CLUSTER, _BLOCK + _PAGE])
    return Change(place(length, _PAGE), bytes(length) if kind < 0.45 else _data(chance, length))


def _data(chance: random.Random, length: int) -> bytes:
    return chance.randbytes(length) if chance.random() < 0.5 else chance.randbytes(length // 4) * 4


class Model:
    def __init__(self) -> None:
        self._content = bytearray(SIZE)
        self._history = [_Generation(state_of(self._content), 0, 0)]
        self._lock = threading.Lock()

    def change(self, changes: Sequence[Change], write: Callable[[Sequence[Change]], bool]) -> bool:
        """`write` makes them all, as one step that no snapshot can split, or says that it made
        none."""
        with self._lock:
            began = time.time()
            if not write(changes):
                return False
            reached, state = time.time(), list(self._history[-1].state)
            for offset, data, _ in changes:
                self._content[offset : offset + len(data)] = data
                start = offset - offset % MIB
                (state[start // MIB],) = state_of(self._content[start : start + MIB])
            self._history.append(_Generation(tuple(state), began, reached))
            return True

    def states_between(self, start: float, end: float) -> list[State]:
        with self._lock:
            left = [each.reached for each in self._history[1:]] + [math.inf]
            return [
                each.state
                for each, until in zip(self._history, left, strict=True)
                if each.began <= end and until >= start
            ]


def difference(found: State, allowed: Sequence[State]) -> str | None:
    if found in allowed:
        return None
    if not allowed or len(found) != len(allowed[0]):
        return f"it has {len(found)} MiB, and the model has {len(allowed)} states for that time"
    places = ([at for at, each in enumerate(state) if each != found[at]] for state in allowed)
    return f"it differs from the nearest of {len(allowed)} states in MiB {min(places, key=len)}"

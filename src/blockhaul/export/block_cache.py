"""Checked blocks in memory. Those who want the same block at the same time share one download."""

import threading
from collections import OrderedDict, deque

_SPARE_SHARE = 4


class Block:
    """Once `loaded` is set it has data or an error, or neither if it is a hole."""

    __slots__ = ("_spare", "data", "error", "is_ahead", "loaded")

    def __init__(self, loaded: threading.Event, spare: deque[bytearray], *, is_ahead: bool) -> None:
        self.loaded = loaded
        self.data: bytearray | None = None
        self.error: BaseException | None = None
        self.is_ahead = is_ahead
        self._spare = spare

    def __del__(self) -> None:
        # Only now is it sure that no reader still copies from it.
        if self.data is not None:
            self._spare.append(self.data)


Blocks = dict[int, Block]


class BlockCache:
    """It keeps the `capacity` blocks that were used last. Holes and errors are not kept."""

    def __init__(self, capacity: int, block_size: int) -> None:
        self._capacity = capacity
        self._block_size = block_size
        self._kept: OrderedDict[int, Block] = OrderedDict()
        self._loading: Blocks = {}
        self._spare: deque[bytearray] = deque(maxlen=capacity // _SPARE_SHARE)
        self._lock = threading.Lock()

    def claim(self, numbers: range, *, is_ahead: bool = False) -> tuple[Blocks, Blocks]:
        """All of these blocks, and those among them that the caller must load and `settle`."""
        found, new, loaded = {}, {}, None
        with self._lock:
            for number in numbers:
                if block := self._kept.get(number):
                    self._kept.move_to_end(number)
                elif (block := self._loading.get(number)) is None:
                    loaded = loaded or threading.Event()
                    block = Block(loaded, self._spare, is_ahead=is_ahead)
                    self._loading[number] = new[number] = block
                found[number] = block
        return found, new

    def has(self, numbers: range) -> bool:
        with self._lock:
            return all(map(self._kept.__contains__, numbers))

    def buffer(self) -> bytearray:
        try:
            return self._spare.pop()
        except IndexError:
            return bytearray(self._block_size)

    def settle(self, blocks: Blocks) -> None:
        with self._lock:
            for number, block in blocks.items():
                del self._loading[number]
                if block.data is not None and block.error is None:
                    self._kept[number] = block
            while len(self._kept) > self._capacity:
                self._kept.popitem(last=False)
        next(iter(blocks.values())).loaded.set()

    def drop(self, number: int) -> None:
        with self._lock:
            self._kept.pop(number, None)

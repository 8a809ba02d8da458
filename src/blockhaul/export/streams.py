"""Noticing reads that follow one another, and saying what to fetch ahead of them."""

import threading
from collections import deque
from dataclasses import dataclass

from blockhaul.runtime.buffers import KIB
from blockhaul.volumes.base import Extent

_STREAMS = 32
_LEAST_RUN = 128 * KIB
_GROWTH = 4
_DISORDER = 8  # requests; a server works on several at once
_IDLE_AFTER = 64  # reads of others


@dataclass(slots=True, eq=False)
class _Stream:
    position: int
    run: int  # the bytes that it has read
    fetched_to: int
    last_seen: int


class Streams:
    """The streams that are under way share `most` bytes, each by how much it has read."""

    def __init__(self, most: int, step: int) -> None:
        self._most = most
        self._step = step
        self._streams: deque[_Stream] = deque(maxlen=_STREAMS)
        self._reads = 0
        self._lock = threading.Lock()

    def note(self, offset: int, length: int) -> Extent | None:
        """What to fetch ahead of this read, which no earlier answer covered."""
        end, slack = offset + length, _DISORDER * length
        with self._lock:
            self._reads += 1
            for stream in self._streams:
                if stream.position - slack <= offset <= stream.fetched_to + slack:
                    break
            else:
                self._streams.appendleft(_Stream(end, length, end, self._reads))
                return None
            self._streams.remove(stream)
            self._streams.appendleft(stream)
            stream.last_seen = self._reads
            if end <= stream.position:
                return None
            stream.position, stream.run = end, stream.run + length
            stream.fetched_to = start = max(stream.fetched_to, end)
            if stream.run < _LEAST_RUN:
                return None
            window = min(_GROWTH * stream.run, self._most // self._under_way())
            # In whole steps, so that requests are large and lie as the next ones will.
            step = min(self._step, 1 << max(window // 2, 1).bit_length() - 1)
            if (goal := (end + window) // step * step) <= start:
                return None
            stream.fetched_to = goal
            return Extent(start, goal - start)

    def _under_way(self) -> int:
        since = self._reads - _IDLE_AFTER
        return sum(each.run >= _LEAST_RUN and each.last_seen > since for each in self._streams)

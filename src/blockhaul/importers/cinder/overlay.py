"""Laying the backups of a chain over each other, so that nothing overwritten is read."""

import heapq
from collections.abc import Iterator, Sequence

from blockhaul.importers.cinder.metadata import Chunk


def visible(layers: Sequence[Sequence[Chunk]]) -> Iterator[tuple[int, int, Chunk]]:
    """Start, end and chunk of each stretch, in order. The first layer lies on top."""
    waiting = sorted(
        ((chunk.offset, depth, chunk) for depth, layer in enumerate(layers) for chunk in layer),
        reverse=True,
    )
    begun: list[tuple[int, Chunk]] = []
    at = 0
    while waiting or begun:
        if not begun:
            at = max(at, waiting[-1][0])
        while waiting and waiting[-1][0] <= at:
            heapq.heappush(begun, waiting.pop()[1:])
        depth, chunk = begun[0]
        end = chunk.offset + chunk.length
        if end <= at:
            heapq.heappop(begun)
            continue
        # A chunk that begins underneath does not end the stretch.
        while waiting and waiting[-1][0] < end and waiting[-1][1] > depth:
            heapq.heappush(begun, waiting.pop()[1:])
        if waiting:
            end = min(end, waiting[-1][0])
        yield at, end, chunk
        at = end

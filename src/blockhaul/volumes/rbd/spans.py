"""Sets of bytes, as sorted ranges that do not touch."""

import bisect
from collections.abc import Iterable, Iterator

Span = tuple[int, int]
"""Its start and its end."""


def union(spans: Iterable[Span], unit: int = 1) -> list[Span]:
    """Each span is first widened to multiples of `unit`."""
    joined: list[Span] = []
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        start, end = start - start % unit, end + -end % unit
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def within(spans: list[Span], start: int, end: int) -> Iterator[Span]:
    position = bisect.bisect_right(spans, start, key=lambda span: span[1])
    while start < end and position < len(spans) and spans[position][0] < end:
        yield max(start, spans[position][0]), min(end, spans[position][1])
        position += 1


def gaps(spans: list[Span], start: int, end: int) -> Iterator[Span]:
    """The parts of a range that `spans` leave out."""
    for first, last in [*within(spans, start, end), (end, end)]:
        if start < first:
            yield start, first
        start = last

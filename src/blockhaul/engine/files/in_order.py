"""Restoring a tree as a tar stream, and a stream as itself. Fetching runs ahead of the writing."""

import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import BinaryIO

from blockhaul.engine.files.chunks import data_size, grouped
from blockhaul.engine.files.selection import Links, Selection
from blockhaul.repository.listings import Chunk, Entry
from blockhaul.runtime.budget import FETCH_SIZE
from blockhaul.runtime.buffers import MIB, Bytes, allocate, part_of
from blockhaul.runtime.job import Job
from blockhaul.runtime.pool import Pool
from blockhaul.trees.tar import TAR_END, tar_parts
from blockhaul.volumes.backend import Target
from blockhaul.volumes.destination import Output
from blockhaul.volumes.throttled import ThrottledTarget

_MOST_STEPS = 1024

_Step = bytes | tuple[bytes, list[Chunk]]
"""Bytes to pass on, or a path and some of its chunks."""


def write_tar(job: Job, selection: Selection, stream: BinaryIO) -> None:
    """After a failure it has no end marker."""
    content = functools.partial(_content, selection)
    parts = tar_parts(selection.entries(), Links().first_name, content, job.warn)
    _to_stream(job, selection, chain(parts, [TAR_END]), stream)


def write_stream(job: Job, selection: Selection, stream: BinaryIO) -> None:
    _to_stream(job, selection, _whole(selection), stream)


def write_target(job: Job, selection: Selection, target: Target) -> None:
    assert target.volume
    volume, position = ThrottledTarget(target.volume, job), 0

    def write(data: Bytes | int) -> None:
        nonlocal position
        if not isinstance(data, int):
            volume.write(memoryview(data), position)
            job.count(written=len(data))
        elif not target.is_new:
            volume.zero(position, data)
            job.count(zeroed=data)
        position += data if isinstance(data, int) else len(data)

    if target.keeps_tail:
        job.count(tail=volume.size - selection.member.size)
    _in_order(job, selection, _whole(selection), write)


def _whole(selection: Selection) -> Iterator[_Step]:
    position = 0
    for entry in selection.entries():
        position += entry.size
        yield from _content(selection, entry)
    if position < selection.member.size:  # a salvage has lost its entry
        yield b"", [Chunk(selection.member.size - position, None)]


def _content(selection: Selection, entry: Entry) -> Iterator[_Step]:
    return ((entry.path, run) for _, run in grouped(selection.listing.chunks(entry)))


def _to_stream(job: Job, selection: Selection, steps: Iterable[_Step], stream: BinaryIO) -> None:
    output, zeros = Output(job, stream), allocate(MIB)

    def write(data: Bytes | int) -> None:
        if isinstance(data, int):
            for done in range(0, data, MIB):
                job.check()
                write(zeros[: data - done])
            return
        job.count(written=len(data))
        output.write(data)

    _in_order(job, selection, steps, write)
    output.flush()


def _in_order(
    job: Job, selection: Selection, steps: Iterable[_Step], write: Callable[[Bytes | int], None]
) -> None:
    """`write` gets bytes, or the length of a hole."""
    depth = job.budget.fetchers
    ring = allocate(depth * FETCH_SIZE)

    def fetch(turn: tuple[int, list[_Step]]) -> tuple[list[_Step], memoryview]:
        data = part_of(ring, turn[0] % depth * FETCH_SIZE, FETCH_SIZE)
        runs = [step for step in turn[1] if isinstance(step, tuple)]
        lost = selection.reader.read((chunk for _, run in runs for chunk in run), data)
        for path, run in runs if lost else ():
            if any(chunk.ref in lost for chunk in run):
                selection.lose(path)
        return turn[1], data

    job.begin(selection.member.name, 0 if any(selection.paths) else selection.member.data_size)
    with Pool(job, depth, "fetch") as pool:
        for group, data in pool.map(fetch, enumerate(_groups(steps)), ahead=depth):
            place = 0
            for step in group:
                if isinstance(step, bytes):
                    write(step)
                    continue
                for chunk in step[1]:
                    write(data[place : place + chunk.size] if chunk.ref else chunk.size)
                    place += chunk.size if chunk.ref else 0
            job.advance(place)


def _groups(steps: Iterable[_Step]) -> Iterator[list[_Step]]:
    group, total = list[_Step](), 0
    for step in steps:
        size = len(step) if isinstance(step, bytes) else data_size(step[1])
        if group and (total + size > FETCH_SIZE or len(group) == _MOST_STEPS):
            yield group
            group, total = [], 0
        group.append(step)
        total += size
    yield group

"""An NBD export as a volume. Callers need not know the server's block sizes."""

import bisect
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count

from blockhaul.runtime.buffers import GIB, MIB, allocate
from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.base import MAX_VOLUME_SIZE, Extent, WritableVolume
from blockhaul.volumes.nbd.connection import Connection, Endpoint
from blockhaul.volumes.nbd.handshake import Tls
from blockhaul.volumes.nbd.stream import Address
from blockhaul.volumes.source import UntrackedError
from blockhaul.wire import nbd
from blockhaul.wire.nbd import Command, ExportFlag
from blockhaul.wire.nbd_replies import Exchange

DEFAULT_TIMEOUT = 60.0
MAX_DIRTY_EXTENTS = 4_000_000

_LONGEST_STATUS = 2 * GIB
_LOOK_AHEAD = 64 * MIB
_SAMPLES = 32


@contextlib.contextmanager
def connect(
    address: Address,
    export: str = "",
    *,
    label: str,
    bitmaps: Sequence[str] = (),
    tls: Tls | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    sleep: Callable[[float], None] = lambda _: None,
    holes_are_certain: bool = False,
) -> Iterator["NbdVolume"]:
    """`label` names the export in messages. `timeout` is how long the server may be silent.

    `sleep` is the job's: once it raises CancelledError, so do calls that wait. Leaving the context
    does not flush.
    """
    endpoint = Endpoint(address, export, label, tls, timeout, lambda: sleep(0))
    contexts = [nbd.ALLOCATION, *(nbd.DIRTY_BITMAP + name for name in dict.fromkeys(bitmaps))]
    with contextlib.closing(Connection(endpoint, contexts)) as connection:
        volume = NbdVolume(connection, endpoint)
        volume.holes_are_certain = holes_are_certain
        yield volume


class NbdVolume(WritableVolume):
    def __init__(self, connection: Connection, endpoint: Endpoint) -> None:
        self._connection = connection
        self._endpoint = endpoint
        self._export = export = connection.export
        self.size = export.size
        self.is_read_only = bool(export.flags & ExportFlag.READ_ONLY)
        self.can_flush = bool(export.flags & ExportFlag.FLUSH)
        self.data_estimate: int | None = None
        self._unit = export.sizes.minimum
        self._longest = min(export.sizes.maximum, nbd.MAX_PAYLOAD) // self._unit * self._unit
        self._patching = threading.Lock()
        self._versions = count(1)
        self._version = 0  # changes with each write
        self._known: tuple[int, Extent, list[Extent]] = 0, Extent(0, 0), []  # version, range, data
        if self.size > MAX_VOLUME_SIZE:
            raise VolumeError(f"{endpoint.label} has {self.size} bytes; the limit is 1 EiB")

    def read_into(self, buffer: memoryview, offset: int) -> None:
        for part, block in self._split(offset, len(buffer)):
            view = buffer[part.offset - offset : part.end - offset]
            if block is None:
                self._transfer(Command.READ, view, part.offset)
            else:
                view[:] = self._read_block(block)[part.offset - block.offset :][: part.length]

    def write(self, data: memoryview, offset: int) -> None:
        with self._changing():
            for part, block in self._split(offset, len(data)):
                view = data[part.offset - offset : part.end - offset]
                if block is None:
                    self._transfer(Command.WRITE, view, part.offset)
                else:
                    self._patch(block, view, part.offset)

    def zero(self, offset: int, length: int) -> None:
        # Never a trim, after which a range may read as anything.
        with self._changing():
            for part, block in self._split(offset, length):
                if block is not None:
                    self._patch(block, memoryview(bytes(part.length)), part.offset)
                elif self._export.flags & ExportFlag.WRITE_ZEROES:
                    pieces = _cut(part, self._longest)  # a server may refuse more than a write
                    self._connection.run(Exchange(Command.WRITE_ZEROES, *p) for p in pieces)
                else:
                    zeros = allocate(min(part.length, self._longest))
                    pieces = _cut(part, len(zeros))
                    self._connection.run(
                        Exchange(Command.WRITE, *p, zeros[: p.length]) for p in pieces
                    )

    def flush(self) -> None:
        if self.can_flush and not self.is_read_only:
            self._connection.run([Exchange(Command.FLUSH)])

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        if nbd.ALLOCATION not in self._export.contexts:
            yield from super().extents(offset, length)
            return
        end = min(offset + length, self.size)
        while offset < end:
            known, data = self._allocation(offset, end)
            first = bisect.bisect_right(data, offset, key=lambda extent: extent.end)
            last = bisect.bisect_left(data, end, key=lambda extent: extent.offset)
            for extent in data[first:last]:
                start = max(extent.offset, offset)
                yield Extent(start, min(extent.end, end) - start)
            offset = known.end

    def data_size(self) -> int:
        if self.data_estimate is None:
            step = max(_LOOK_AHEAD, -(-self.size // _SAMPLES))
            parts = _cut(Extent(0, self.size), step)
            samples = [Extent(start, min(length, _LOOK_AHEAD)) for start, length in parts]
            data = sum(extent.length for sample in samples for extent in self.extents(*sample))
            self.data_estimate = self.size * data // max(1, sum(s.length for s in samples))
        return min(self.size, self.data_estimate)

    def dirty_extents(self, bitmap: str) -> Iterator[Extent]:
        """In order. UntrackedError unless `connect` asked for the bitmap and the server has it."""
        if nbd.DIRTY_BITMAP + bitmap not in self._export.contexts:
            raise UntrackedError(f"the server does not export the bitmap {bitmap}")
        return self._dirty_extents(nbd.DIRTY_BITMAP + bitmap)

    def _dirty_extents(self, context: str) -> Iterator[Extent]:
        with contextlib.ExitStack() as stack:
            connection = self._connection
            # A server answers for all of a connection's contexts, and mapping the allocation of
            # a whole volume costs as much as it holds.
            if self._export.flags & ExportFlag.MULTI_CONN and self.size > _LONGEST_STATUS:
                connection = Connection(self._endpoint, [context])
                stack.callback(connection.close)
                if connection.export.size != self.size or context not in connection.export.contexts:
                    raise UntrackedError("the export changed while it was open")
            for number, extent in enumerate(_joined(self._dirty_runs(connection, context))):
                if number == MAX_DIRTY_EXTENTS:
                    raise UntrackedError(f"it changed in over {MAX_DIRTY_EXTENTS} places")
                yield extent

    def _dirty_runs(self, connection: Connection, context: str) -> Iterator[Extent]:
        number = connection.export.contexts[context]
        windows = _cut(Extent(0, self.size), _LONGEST_STATUS)
        for reply in connection.results(Exchange(Command.BLOCK_STATUS, *w) for w in windows):
            end = reply.offset + reply.length
            while True:
                reached, dirty = self._select(reply, number, nbd.STATE_DIRTY, nbd.STATE_DIRTY)
                yield from dirty
                if reached == end:
                    break
                reply = Exchange(Command.BLOCK_STATUS, reached, end - reached)
                connection.run([reply])

    def _allocation(self, offset: int, end: int) -> tuple[Extent, list[Extent]]:
        """A range that holds `offset`, and its data. One reply serves many nearby questions."""
        version, known, data = self._known
        if version != self._version or not known.offset <= offset < known.end:
            version, start = self._version, offset - offset % self._unit
            length = min(max(end - start, _LOOK_AHEAD), _LONGEST_STATUS)
            length = min(length + -length % self._unit, self.size - start)
            self._connection.run([reply := Exchange(Command.BLOCK_STATUS, start, length)])
            number = self._export.contexts[nbd.ALLOCATION]
            reached, data = self._select(reply, number, nbd.STATE_ZERO, 0)
            known = Extent(start, reached - start)
            self._known = version, known, data
        return known, data

    def _select(
        self, reply: Exchange, context: int, mask: int, wanted: int
    ) -> tuple[int, list[Extent]]:
        """How far a reply reaches, which may be short of its request, and its runs in a state."""
        position, end = reply.offset, reply.offset + reply.length
        found = []
        for length, state in reply.status[context]:
            if position == end:
                break
            length = min(length, end - position)
            if state & mask == wanted:
                found.append(Extent(position, length))
            position += length
        if position < end and (rest := -position % self._unit):
            # The next request must be aligned, so the rest of this block is taken to count.
            found.append(Extent(position, min(rest, end - position)))
            position = found[-1].end
        return position, list(_joined(found))

    def _split(self, offset: int, length: int) -> Iterator[tuple[Extent, Extent | None]]:
        """A range's parts. One that is less than a block comes with that block."""
        end = offset + length
        while offset < end:
            start = offset - offset % self._unit
            if start == offset and end - offset >= self._unit:
                stop, block = end - end % self._unit, None
            else:
                block = Extent(start, min(self._unit, self.size - start))
                stop = min(end, start + self._unit)
            yield Extent(offset, stop - offset), block
            offset = stop

    def _transfer(self, command: Command, view: memoryview, offset: int) -> None:
        self._connection.run(
            Exchange(command, *piece, view[piece.offset - offset : piece.end - offset])
            for piece in _cut(Extent(offset, len(view)), self._longest)
        )

    def _read_block(self, block: Extent) -> memoryview:
        self._transfer(Command.READ, view := memoryview(bytearray(block.length)), block.offset)
        return view

    def _patch(self, block: Extent, data: memoryview, offset: int) -> None:
        with self._patching:  # a neighbouring write may share the block
            whole = self._read_block(block)
            whole[offset - block.offset :][: len(data)] = data
            self._transfer(Command.WRITE, whole, block.offset)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        if self.is_read_only:
            raise VolumeError(f"{self._endpoint.label} is read-only; export it for writing")
        try:
            yield
        finally:
            self._version = next(self._versions)


def _cut(extent: Extent, step: int) -> Iterator[Extent]:
    for start in range(extent.offset, extent.end, step):
        yield Extent(start, min(step, extent.end - start))


def _joined(extents: Iterable[Extent]) -> Iterator[Extent]:
    start = end = 0
    for offset, length in extents:
        if offset != end:
            if start < end:
                yield Extent(start, end - start)
            start = offset
        end = offset + length
    if start < end:
        yield Extent(start, end - start)

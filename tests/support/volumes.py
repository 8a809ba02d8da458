"""Volumes and sources for tests: sparse, in memory, and with change tracking."""

import contextlib
import random
import threading

from blockhaul import Capture, CapturedVolume, Extent, Source, UntrackedError, WritableVolume
from blockhaul.runtime.buffers import fill_zeros

PAGE = 16 << 10
_RUNS_OF_ZEROS = [bytes(PAGE >> shift) for shift in (0, 2, 4, 6)]


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


class SparseVolume(WritableVolume):
    """Any size, at the cost of the pages that were written. It logs its reads and changes."""

    holes_are_certain = True

    def __init__(self, size, writes=()):
        self.size = size
        self.pages = {}  # without their trailing zeros
        self.reads = []
        self.changes = []
        self._lock = threading.Lock()
        for offset, data in dict(writes).items():
            self.write(data, offset)

    @classmethod
    def of(cls, data):
        return cls(len(data), {0: data})

    @classmethod
    def numbered(cls, count, label=b"page"):
        """Pages that all differ, and take next to no memory."""
        volume = cls(count * PAGE)
        volume.pages = {n: b"%s %d" % (label, n) for n in range(count)}
        return volume

    def copy(self):
        copy = SparseVolume(self.size)
        copy.pages = dict(self.pages)
        return copy

    def content(self):
        """Equal for volumes that read the same."""
        return self.size, {n: page for n, page in self.pages.items() if page}

    def bytes(self):
        data = bytearray(self.size)
        self.copy().read_into(memoryview(data), 0)
        return bytes(data)

    def read_into(self, buffer, offset):
        assert 0 <= offset <= offset + len(buffer) <= self.size
        self.reads.append(Extent(offset, len(buffer)))
        fill_zeros(buffer)
        for number, start, end in _pieces(offset, len(buffer)):
            part = self.pages.get(number, b"")[start:end]
            position = number * PAGE + start - offset
            buffer[position : position + len(part)] = part

    def extents(self, offset, length):
        for number in self._written(offset, length):
            start = max(number * PAGE, offset)
            yield Extent(start, min((number + 1) * PAGE, offset + length) - start)

    def data_size(self):
        return min(self.size, len(self.pages) * PAGE)

    def write(self, data, offset):
        assert 0 <= offset <= offset + len(data) <= self.size
        self.changes.append(Extent(offset, len(data)))
        for number, start, end in _pieces(offset, len(data)):
            position = number * PAGE + start - offset
            self._patch(number, start, data[position : position + end - start])

    def zero(self, offset, length):
        assert 0 <= offset <= offset + length <= self.size
        self.changes.append(Extent(offset, length))
        for number in self._written(offset, length):
            start, end = max(offset - number * PAGE, 0), min(offset + length - number * PAGE, PAGE)
            self._patch(number, start, bytes(end - start))
            if not self.pages[number]:
                del self.pages[number]

    def flush(self):
        pass

    def resize(self, size):
        if size < self.size:
            self.zero(size, self.size - size)
        self.size = size

    def _patch(self, number, start, data):
        with self._lock:
            if len(data) < PAGE:
                old = self.pages.get(number, b"")
                data = old[:start].ljust(start, b"\0") + data + old[start + len(data) :]
            self.pages[number] = _without_trailing_zeros(bytes(data))

    def _written(self, offset, length):
        wanted = range(offset // PAGE, -(-(offset + length) // PAGE) if length else 0)
        if len(wanted) < len(self.pages):
            return [number for number in wanted if number in self.pages]
        return sorted(number for number in list(self.pages) if number in wanted)


def _without_trailing_zeros(page):
    end = len(page)
    for zeros in _RUNS_OF_ZEROS:  # `rstrip` alone goes byte by byte
        while page.endswith(zeros, 0, end):
            end -= len(zeros)
    return page[:end].rstrip(b"\0")


def _pieces(offset, length):
    for number in range(offset // PAGE, -(-(offset + length) // PAGE) if length else 0):
        yield number, max(offset - number * PAGE, 0), min(offset + length - number * PAGE, PAGE)


class PlainSource(Source):
    """One volume, or several by name."""

    def __init__(self, volumes, identity="disk", attachments=None):
        self.volumes = volumes if isinstance(volumes, dict) else {"disk": volumes}
        self.identity = identity
        self.attachments = attachments or {}
        self.commits = 0

    @contextlib.contextmanager
    def capture(self, request):
        yield Capture(
            [self.captured(*item) for item in self.volumes.items()], attachments=self.attachments
        )
        self.commits += 1

    def captured(self, name, volume):
        return CapturedVolume(name, volume)


class TrackingSource(PlainSource):
    """A token is a position in a volume's log of changes. `report` may bend what is told."""

    def report(self, changes):
        return changes

    def captured(self, name, volume):
        def changes_since(token):
            owner, _, position = token.partition(":")
            if owner != str(id(volume)):
                raise UntrackedError("the volume was made anew")
            return self.report(volume.changes[int(position) :])

        return CapturedVolume(
            name, volume, token=f"{id(volume)}:{len(volume.changes)}", changes_since=changes_since
        )

"""What Cinder hands over, as a target. Afterwards all that the backup does not fill is zero."""

import bisect
import contextlib
import os
import stat
from collections.abc import Callable, Iterator, Sequence

from blockhaul.api import Extent, VolumeError, WritableVolume
from blockhaul.api.volumes import CephLogin, open_file_volume, open_rbd_volume
from blockhaul.cinder.messages import Restore

_ZEROED_AT_ONCE = 1 << 30


@contextlib.contextmanager
def open_target(
    order: Restore,
    descriptor: int | None,
    size: int,
    warn: Callable[[str], None],
    check: Callable[[], None],
) -> Iterator[WritableVolume]:
    """For a backup of `size` bytes. `check` raises once the restore is cancelled."""
    with contextlib.ExitStack() as stack:
        volume: WritableVolume
        if image := order.image:
            locator, login = f"rbd:{image.pool}/{image.name}", CephLogin(image.conf, image.user)
            volume = rbd = stack.enter_context(open_rbd_volume(locator, login, warn))
            _check_fits(volume, size)
            data = rbd.allocated()  # even a new one has some, if it is encrypted
            # A diff is not trusted to find all that a used image holds.
            doubtful = [] if order.is_blank else list(_gaps(data, volume.size))
        else:
            assert descriptor is not None
            is_file = _lengthen(descriptor, max(size + order.extra_size, order.least_size))
            path = f"/proc/self/fd/{descriptor}"  # Cinder opened it for writing alone
            volume = stack.enter_context(open_file_volume(path, "the volume", writable=True))
            _check_fits(volume, size)
            is_blank = order.is_blank and not is_file
            data, doubtful = [] if is_blank else list(volume.extents(0, volume.size)), []
        tail = [(max(each.offset, size), each.end) for each in data]
        for start, end in [*((each.offset, each.end) for each in doubtful), *tail]:
            for offset in range(start, end, _ZEROED_AT_ONCE):
                check()
                volume.zero(offset, min(_ZEROED_AT_ONCE, end - offset))
        yield _Mapped(volume, data)


def _lengthen(descriptor: int, size: int) -> bool:
    """Cinder cuts a file to nothing when it opens it. Returns whether it is one."""
    if is_file := stat.S_ISREG(os.fstat(descriptor).st_mode):
        try:
            os.ftruncate(descriptor, size)
        except OSError as error:
            raise VolumeError(
                f"cannot give the volume's file {size} bytes: {error.strerror}; check its share"
            ) from error
    return is_file


def _check_fits(volume: WritableVolume, size: int) -> None:
    if volume.size < size:
        raise VolumeError(
            f"the volume holds {volume.size} bytes and the backup {size}; restore to a larger one"
        )


def _gaps(extents: Sequence[Extent], size: int) -> Iterator[Extent]:
    position = 0
    for extent in [*extents, Extent(size, 0)]:
        if position < extent.offset:
            yield Extent(position, extent.offset - position)
        position = extent.end


class _Mapped(WritableVolume):
    """With the holes that it had before the restore, which need not be read to compare them."""

    holes_are_certain = True

    def __init__(self, inner: WritableVolume, data: Sequence[Extent]) -> None:
        self._inner = inner
        self._data = data
        self.size = inner.size

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        first = bisect.bisect_right(self._data, offset, key=lambda extent: extent.end)
        last = bisect.bisect_left(self._data, offset + length, key=lambda extent: extent.offset)
        for extent in self._data[first:last]:
            start = max(extent.offset, offset)
            yield Extent(start, min(extent.end, offset + length) - start)

    def data_size(self) -> int:
        return sum(extent.length for extent in self._data)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._inner.read_into(buffer, offset)

    def write(self, data: memoryview, offset: int) -> None:
        self._inner.write(data, offset)

    def zero(self, offset: int, length: int) -> None:
        self._inner.zero(offset, length)

    def flush(self) -> None:
        self._inner.flush()

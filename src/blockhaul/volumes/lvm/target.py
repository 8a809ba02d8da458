"""Restoring onto a thin volume that exists. It is never created or resized."""

import contextlib
import fcntl
import os
import struct
import threading
from collections.abc import Iterator

from blockhaul.runtime.buffers import MIB, allocate, is_zero
from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.job import Job
from blockhaul.volumes.backend import Target, TargetRules
from blockhaul.volumes.base import Extent, WritableVolume
from blockhaul.volumes.file import explained
from blockhaul.volumes.lvm import commands, snapshots
from blockhaul.volumes.lvm.inventory import Group, Lv, parse_locator
from blockhaul.volumes.lvm.mappings import SECTOR
from blockhaul.volumes.lvm.source import identity_of
from blockhaul.volumes.lvm.thin import ThinVolume
from blockhaul.volumes.target import in_use, needs_overwrite, open_target

_BLKDISCARD = 0x1277
_LOCKS = 64
_LOOKS_AT_OPENERS = 5  # udev opens a device for a moment after each change


class _ThinTarget(WritableVolume):
    """Its `extents` are those from before the first write, and a restore asks for no others."""

    def __init__(self, thin: ThinVolume, device: WritableVolume, fd: int, pool: Lv) -> None:
        self.size = thin.size
        self._thin, self._device, self._fd = thin, device, fd
        self._chunk = pool.chunk_size
        self._is_dirty_pool = not pool.zeroes_new_chunks
        self._locks = [threading.Lock() for _ in range(_LOCKS)]
        self._cleared: set[int] = set()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        # While a chunk is being cleared it shows old data, which may look like what is wanted.
        with self._holding_partial_chunks(offset, len(buffer)):
            self._device.read_into(buffer, offset)

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        return self._thin.extents(offset, length)

    def data_size(self) -> int:
        return self._thin.data_size()

    def write(self, data: memoryview, offset: int) -> None:
        self._clear_around(offset, len(data))
        self._device.write(data, offset)

    def zero(self, offset: int, length: int) -> None:
        first, end = -(-offset // self._chunk), (offset + length) // self._chunk
        if first < end:
            whole = struct.pack("QQ", first * self._chunk, (end - first) * self._chunk)
            with contextlib.suppress(OSError):
                fcntl.ioctl(self._fd, _BLKDISCARD, whole)
            self._cleared.difference_update(range(first, end))
        # A pool may ignore a discard, and an external origin shows through one.
        for piece in self._pieces_with_data(offset, length):
            self._clear_around(*piece)
            self._device.zero(*piece)

    def flush(self) -> None:
        self._device.flush()

    def _clear_around(self, offset: int, length: int) -> None:
        """If a pool does not zero, a write to part of a new chunk bares old data beside it."""
        with self._holding_partial_chunks(offset, length) as chunks:
            for number in chunks - self._cleared:
                start = number * self._chunk
                chunk = Extent(start, min(self._chunk, self.size - start))
                if not any(self._pieces_with_data(*chunk)):
                    self._device.zero(*chunk)
                self._cleared.add(number)

    @contextlib.contextmanager
    def _holding_partial_chunks(self, offset: int, length: int) -> Iterator[set[int]]:
        edges = (offset, offset + length) if self._is_dirty_pool else ()
        chunks = {edge // self._chunk for edge in edges if edge % self._chunk}
        with contextlib.ExitStack() as stack:
            for number in sorted({chunk % _LOCKS for chunk in chunks}):
                stack.enter_context(self._locks[number])
            yield chunks

    def _pieces_with_data(self, offset: int, length: int) -> Iterator[Extent]:
        buffer = allocate(MIB)
        for start in range(offset, offset + length, MIB):
            piece = buffer[: offset + length - start]
            self._device.read_into(piece, start)
            if not is_zero(piece):
                yield Extent(start, len(piece))


@contextlib.contextmanager
def open_lv(locator: str, size: int, rules: TargetRules, job: Job) -> Iterator[Target]:
    vg, name = parse_locator(locator)
    snapshots.refuse_ours(vg, name)
    commands.check_host()
    group = Group.read(vg)
    if name not in group.volumes:
        raise _missing(group, name, size)
    lv = group.thin(name)
    _check(lv, size, rules, job)
    with contextlib.ExitStack() as stack:
        if not lv.is_active:
            stack.enter_context(_activated(lv, job))
            group = Group.read(vg)
            lv = group.thin(name)
        pool = group.pool_of(lv)
        if pool.fullness >= 100 and not rules.dry_run:
            raise VolumeError(f"the pool {pool.label} is full; grow it with lvextend")
        device = stack.enter_context(open_target(lv.device, size, rules)).volume
        assert device
        with explained(f"open {lv.device}"):
            fd = os.open(lv.device, os.O_RDONLY if rules.dry_run else os.O_RDWR)
        stack.callback(os.close, fd)
        device.flush()  # the pool knows nothing of writes that are still in the page cache
        thin = ThinVolume(device, group, lv, lv, job.warn, job.sleep)
        volume = _ThinTarget(thin, device, fd, pool)
        volume.holes_are_certain = not rules.force_in_use  # the kernel confirms the map's total
        yield Target(
            volume,
            is_new=False,
            keeps_tail=True,
            identity=identity_of(locator),
            changes_since=thin.changes_since,
        )


def _missing(group: Group, name: str, size: int) -> VolumeError:
    pools = [lv.name for lv in group.volumes.values() if lv.kind == "thin-pool"]
    pool = pools[0] if len(pools) == 1 else "POOL"
    return VolumeError(
        f"there is no logical volume {group.name}/{name}; create it with `lvcreate --name {name} "
        f"--virtualsize {_lvm_size(size)} --thinpool {pool} {group.name}`, and pass --overwrite"
    )


def _check(lv: Lv, size: int, rules: TargetRules, job: Job) -> None:
    if not rules.overwrite:
        raise needs_overwrite(lv.label, "exists")
    if lv.is_read_only:
        raise VolumeError(f"{lv.label} is read-only; run `lvchange --permission rw {lv.label}`")
    if lv.size < size:
        raise VolumeError(
            f"{lv.label} holds {lv.size} bytes and the volume needs {size}; "
            f"grow it with `lvextend --size {_lvm_size(size)} {lv.label}`"
        )
    if lv.is_open and not rules.force_in_use:
        # QEMU does not open a device exclusively, so only the count of openers shows it.
        count = ("info", "--columns", "--noheadings", "--options=open", lv.device.name)
        for _ in range(_LOOKS_AT_OPENERS):
            job.sleep(0.2)
            if commands.run(f"look at {lv.label}", "dmsetup", *count).strip() == "0":
                return
        raise in_use(lv.label, "is mounted, or open in another program")


def _lvm_size(size: int) -> str:
    return f"{max(1, -(-size // SECTOR)) * SECTOR}b"


@contextlib.contextmanager
def _activated(lv: Lv, job: Job) -> Iterator[None]:
    options = ("--activate=y", "--ignoreactivationskip")
    commands.run(f"activate {lv.label}", "lvm", "lvchange", *options, lv.label)
    try:
        yield
    finally:
        try:
            snapshots.deactivate(lv)
        except VolumeError as error:
            job.warn(str(error))

"""An active thin volume: where it has data, and where it differs from a snapshot of ours.

Two thin devices of one pool read the same wherever they map the same chunk, or both map none and
have the same external origin. So a token need only prove that its snapshot is still what it was.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from blockhaul.volumes.base import Extent, Volume
from blockhaul.volumes.file import explained
from blockhaul.volumes.lvm import commands
from blockhaul.volumes.lvm.commands import CommandError, Sleep
from blockhaul.volumes.lvm.inventory import Group, Lv, mapper_path
from blockhaul.volumes.lvm.mappings import (
    SECTOR,
    MapError,
    Ranges,
    ThinMap,
    parse_delta,
    parse_dump,
)
from blockhaul.volumes.lvm.reservation import PoolDevices, metadata_snapshot
from blockhaul.volumes.source import UntrackedError

_PREFIX = "lvm1"


class Token(NamedTuple):
    """Names and thin ids are used again, and UUIDs are not."""

    volume: str
    snapshot: str
    thin_id: str
    size: str
    external_origin: str

    def __str__(self) -> str:
        return ":".join((_PREFIX, *self))

    @classmethod
    def parse(cls, text: str) -> "Token | None":
        prefix, *fields = text.split(":")
        return cls(*fields) if prefix == _PREFIX and len(fields) == len(cls._fields) else None


class ThinVolume(Volume):
    """`lv` is `subject` itself, or a snapshot of it. The pool is asked only when that is needed."""

    def __init__(
        self,
        data: Volume,
        group: Group,
        lv: Lv,
        subject: Lv,
        warn: Callable[[str], None],
        sleep: Sleep,
    ) -> None:
        self.size = data.size
        self._data = data
        self._group, self._lv, self._subject = group, lv, subject
        self._warn, self._sleep = warn, sleep
        self._pool = pool = group.pool_of(lv)
        self._devices = PoolDevices(
            f"{pool.device.name}-tpool", mapper_path(pool.vg, pool.metadata_lv.strip("[]"))
        )
        self._external_origin, self._external_size = _external_origin(lv, self._devices.name)
        self._mapped: Ranges | None = None
        self._is_out_of_reach = False

    @property
    def token(self) -> str:
        lv = self._lv
        return str(
            Token(self._subject.uuid, lv.uuid, lv.thin_id, str(lv.size), self._external_origin)
        )

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self._data.read_into(buffer, offset)

    def extents(self, offset: int, length: int) -> Iterator[Extent]:
        end = offset + length
        if (shown_through := min(end, self._external_size)) > offset:
            yield Extent(offset, shown_through - offset)
            offset = shown_through
        if offset < end:
            yield from self._allocation().within(offset, end)

    def data_size(self) -> int:
        return min(self.size, self._external_size + self._allocation().total)

    def changes_since(self, text: str) -> Iterator[Extent]:
        token = Token.parse(text)
        if token is None:
            raise UntrackedError("the last backup was not of a thin volume")
        if token.volume != self._subject.uuid:
            raise UntrackedError(f"{self._subject.label} is not the volume that was backed up")
        if token.external_origin != self._external_origin:
            raise UntrackedError("the volume's external origin has changed")
        base, ours = self._base(self._group, token), self._lv.thin_id
        try:
            check_version(commands.run("run thin_delta", "thin_delta", "--version"))
            found = self._read_map(
                lambda xml: parse_delta(xml, base.thin_id, ours, self._pool.chunk_size),
                *("thin_delta", "--snap1", base.thin_id, "--snap2", ours),
            )
        except (MapError, CommandError) as error:
            raise UntrackedError(_reason(error)) from None
        self._mapped = found.mapped
        if found.transaction != self._pool.transaction_id:
            self._base(Group.read(base.vg), token)  # its thin id may have gone to another
        return found.changed.within(0, max(self.size, base.size))

    def _base(self, group: Group, token: Token) -> Lv:
        base = next((lv for lv in group.volumes.values() if lv.uuid == token.snapshot), None)
        if base is None:
            raise UntrackedError("the thin snapshot of the last backup is gone")
        if base.pool != self._lv.pool:
            raise UntrackedError("the volume has moved to another pool")
        if (base.thin_id, str(base.size), base.is_read_only) != (token.thin_id, token.size, True):
            raise UntrackedError(f"the thin snapshot {base.label} has been changed")
        return base

    def _allocation(self) -> Ranges:
        if self._mapped is None and not self._is_out_of_reach:
            ours = self._lv.thin_id
            try:
                self._mapped = self._read_map(
                    lambda xml: parse_dump(xml, ours, self._pool.chunk_size),
                    *("thin_dump", "--dev-id", ours),
                ).mapped
            except (MapError, CommandError) as error:
                self._warn(f"reading the holes of {self._subject.label}, because {_reason(error)}")
        if self._mapped is None:
            self._mapped = Ranges()
            self._mapped.add(0, self.size)
        return self._mapped

    def _read_map(
        self, parse: Callable[[Iterable[bytes]], ThinMap], program: str, *options: str
    ) -> ThinMap:
        arguments = ("--metadata-snap", *options, str(self._devices.metadata))
        self._is_out_of_reach = True  # so that a pool that keeps us waiting does so only once
        with metadata_snapshot(self._devices, self._sleep):
            self._is_out_of_reach = False
            with contextlib.closing(commands.stream(self._sleep, program, *arguments)) as xml:
                found = parse(xml)
        # Some versions have left ranges out. The kernel keeps a count of its own.
        status = commands.run("ask the kernel", "dmsetup", "status", self._lv.device.name)
        if status.split()[2:4] != ["thin", str(found.mapped.total // SECTOR)]:
            raise MapError(f"{program} and the kernel disagree on how much the volume holds")
        return found


def check_version(text: str) -> None:
    """Before 0.7 the last range may be missing. From 1.0.0 to 1.0.5 a change may be called same."""
    found = re.search(r"(\d+)\.(\d+)\.(\d+)", text)
    if found is None:
        raise MapError("thin_delta does not tell its version")
    version = tuple(map(int, found.groups()))
    if version < (0, 7, 0) or (1, 0, 0) <= version < (1, 0, 6):
        raise MapError(f"thin_delta {found[0]} can miss changes; install 1.0.6 or later")


def _reason(error: MapError | CommandError) -> str:
    if isinstance(error, CommandError):
        return f"the pool's metadata cannot be read ({error.reason})"
    return str(error)


def _external_origin(lv: Lv, pool: str) -> tuple[str, int]:
    """Its UUID and size. For a snapshot of a thin volume, `lvs` does not show that it has one."""
    with explained(f"find the devices below {lv.label}"):
        for below in Path(f"/sys/dev/block/{lv.major}:{lv.minor}/slaves").iterdir():
            if (below / "dm/name").read_text().strip() != pool:
                uuid = (below / "dm/uuid").read_text().strip().removesuffix("-real")
                return uuid, int((below / "size").read_text()) * SECTOR
    return "", 0

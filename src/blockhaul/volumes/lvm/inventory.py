"""What LVM says of its logical volumes, and which of them a locator names."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from blockhaul.runtime.errors import UsageError, VolumeError
from blockhaul.volumes.lvm import commands

_NAME = r"(?!\.\.?(?:/|$))[\w+.][\w+.-]{0,126}"  # as LVM has it, so never an option or a @tag
_LOCATOR = re.compile(f"lvm:({_NAME})/({_NAME})", re.ASCII)
_REPORT_SETTINGS = 'report{list_item_separator="," compact_output=0} log{report_command_log=0}'

_Percent = Annotated[str, msgspec.Meta(pattern=r"\A(-?[0-9]+(\.[0-9]+)?)?\Z")]


class Lv(msgspec.Struct, frozen=True):
    """A row of `lvs`. Fields that do not apply are empty."""

    vg: str = msgspec.field(name="vg_name")
    name: str = msgspec.field(name="lv_name")
    uuid: str = msgspec.field(name="lv_uuid")
    size: int = msgspec.field(name="lv_size")
    attributes: Annotated[str, msgspec.Meta(min_length=8)] = msgspec.field(name="lv_attr")
    tags: str = msgspec.field(name="lv_tags")
    major: int = msgspec.field(name="lv_kernel_major")  # -1 unless it is active
    minor: int = msgspec.field(name="lv_kernel_minor")
    kind: str = msgspec.field(name="segtype")
    pool: str = msgspec.field(name="pool_lv")
    origin: str
    thin_id: str
    # Of a pool:
    chunk_size: int
    metadata_lv: str
    transaction_id: str
    data_percent: _Percent
    metadata_percent: _Percent

    @property
    def label(self) -> str:
        return f"{self.vg}/{self.name}"

    @property
    def is_thin(self) -> bool:
        return self.kind == "thin"

    @property
    def is_active(self) -> bool:
        return self.major >= 0

    @property
    def is_read_only(self) -> bool:
        return self.attributes[1] == "r"

    @property
    def is_open(self) -> bool:
        return self.attributes[5] == "o"

    @property
    def zeroes_new_chunks(self) -> bool:
        return self.attributes[7] == "z"

    @property
    def fullness(self) -> float:
        """Of a pool's data or metadata, in percent. It is 0 for a pool that is not active."""
        return max(float(self.data_percent or 0), float(self.metadata_percent or 0))

    @property
    def device(self) -> Path:
        return mapper_path(self.vg, self.name)


class _Section(msgspec.Struct):
    lv: list[Lv] = []
    seg: list[Lv] = []


class _Report(msgspec.Struct):
    report: list[_Section]


class Group:
    """The volumes of one volume group, at one moment."""

    def __init__(self, name: str, volumes: Iterable[Lv]) -> None:
        self.name = name
        self.volumes = {lv.name: lv for lv in volumes}

    @classmethod
    def read(cls, name: str) -> "Group":
        return cls(name, list_volumes(name))

    def thin(self, name: str) -> Lv:
        lv = self.volumes.get(name)
        if lv is None:
            raise VolumeError(f"there is no logical volume {self.name}/{name}; see `lvs`")
        if lv.kind == "thin-pool":
            raise VolumeError(f"{lv.label} is a thin pool; give a volume in it, as `lvs` shows")
        if not lv.is_thin:
            raise VolumeError(
                f"{lv.label} is not a thin volume but a {lv.kind} one, whose changes LVM does not "
                f"track; give it as the device /dev/{lv.label}"
            )
        return lv

    def pool_of(self, lv: Lv) -> Lv:
        if lv.pool not in self.volumes:
            raise VolumeError(f"`lvs` does not list the pool of {lv.label}; check it with `vgck`")
        return self.volumes[lv.pool]


def parse_locator(locator: str) -> tuple[str, str]:
    if not (found := _LOCATOR.fullmatch(locator)):
        raise UsageError(
            f"{locator!r:.300} names no logical volume; write lvm:VG/LV, with the names that `lvs` "
            "shows" + (", or pass a pattern to --each" if re.search(r"[*?\[]", locator) else "")
        )
    return found[1], found[2]


def mapper_path(vg: str, name: str) -> Path:
    return Path("/dev/mapper", "-".join(part.replace("-", "--") for part in (vg, name)))


def list_volumes(*groups: str) -> list[Lv]:
    """Those of all groups if none is given."""
    fields = ",".join(field.encode_name for field in msgspec.structs.fields(Lv))
    return parse_report(
        commands.run(
            f"list the logical volumes of {' '.join(groups) or 'this host'}",
            *("lvm", "lvs", "--reportformat=json", "--units=b", "--nosuffix"),
            *("--config", _REPORT_SETTINGS, "--options", fields, *groups),
        )
    )


def parse_report(text: str) -> list[Lv]:
    try:
        report = msgspec.json.decode(text, type=_Report, strict=False).report
    except (msgspec.DecodeError, RecursionError) as error:
        raise VolumeError(
            f"cannot understand what `lvs` printed: {error}; use LVM 2.03 or later"
        ) from None
    # A volume has a row for each of its segments.
    return list({lv.uuid: lv for part in report for lv in (*part.lv, *part.seg)}.values())

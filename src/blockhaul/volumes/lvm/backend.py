"""The back end for `lvm:VG/LV`."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from blockhaul.runtime.errors import UsageError
from blockhaul.volumes.backend import Backend
from blockhaul.volumes.lvm import commands
from blockhaul.volumes.lvm.inventory import list_volumes, parse_locator
from blockhaul.volumes.lvm.snapshots import owner_of
from blockhaul.volumes.lvm.source import LvmSource
from blockhaul.volumes.lvm.target import open_lv

_WILDCARD = re.compile(r"[*?\[]")


def _matches(pattern: str) -> list[str]:
    if not _WILDCARD.search(pattern):
        return [pattern]
    vg, slash, name = pattern.removeprefix("lvm:").partition("/")
    if not slash:
        raise UsageError(f"{pattern} is no pattern of logical volumes; write lvm:VG/* or lvm:*/*")
    groups = [] if _WILDCARD.search(vg) else [parse_locator(f"lvm:{vg}/LV")[0]]
    commands.check_host("lvm")
    return [
        f"lvm:{lv.label}"
        for lv in list_volumes(*groups)
        if fnmatchcase(lv.vg, vg) and fnmatchcase(lv.name, name)
        if lv.is_thin and not owner_of(lv.name)
    ]


def _sizes(locators: Sequence[str]) -> list[tuple[str, int]]:
    known = {f"lvm:{lv.label}": lv.size for lv in list_volumes()}
    return [(locator, known[locator]) for locator in locators if locator in known]


BACKEND = Backend(LvmSource, open_lv, _matches, _sizes, maps_once=True, keeps_unflushed=True)

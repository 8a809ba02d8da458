"""Our thin snapshots: making, knowing and removing them. No other volume is ever removed."""

import re
import secrets
from collections.abc import Sequence

from blockhaul.runtime.errors import UsageError, VolumeError
from blockhaul.volumes.lvm import commands
from blockhaul.volumes.lvm.commands import CommandError
from blockhaul.volumes.lvm.inventory import Group, Lv

TEMPORARY = "temporary"
"""In place of an owner, for a job that only looks."""

_NAME = re.compile(rf"blockhaul-([0-9a-f]{{16}}|{TEMPORARY})-[0-9a-f]{{12}}")
_TAG = "blockhaul.of="


def new_name(owner: str | None) -> str:
    return f"blockhaul-{owner or TEMPORARY}-{secrets.token_hex(6)}"


def owner_of(name: str) -> str | None:
    """None unless it is the name of one of ours."""
    return found[1] if (found := _NAME.fullmatch(name)) else None


def refuse_ours(vg: str, name: str) -> None:
    if owner_of(name):
        raise UsageError(f"{vg}/{name} is a snapshot of blockhaul's own; give its origin")


def kept_for(group: Group, name: str) -> list[Lv]:
    """Those of all owners. A renamed volume is still their origin, and a recreated one is not."""
    found = []
    for lv in group.volumes.values():
        tagged = [tag.removeprefix(_TAG) for tag in lv.tags.split(",") if tag.startswith(_TAG)]
        if lv.is_thin and owner_of(lv.name) and tagged:
            origin = group.volumes.get(lv.origin)
            if name == (origin.name if origin and origin.pool == lv.pool else tagged[0]):
                found.append(lv)
    return found


def create(lv: Lv, pool: Lv, name: str) -> None:
    """It is read-only and active, and is not activated again with its group."""
    try:
        commands.run(
            f"take a snapshot of {lv.label}",
            *("lvm", "lvcreate", "--snapshot", "--name", name, "--permission=r"),
            *("--setactivationskip=y", "--ignoreactivationskip", "--activate=y"),
            *("--addtag", _TAG + lv.name, lv.label),
        )
    except CommandError as error:
        if "suspend ioctl" in error.reason and "busy" in error.reason:
            raise VolumeError(
                f"cannot take a snapshot of {lv.label}, because its filesystem is frozen already; "
                "LVM freezes it by itself, so leave fsfreeze out of the pre-command"
            ) from None
        if pool.fullness < 100 and "threshold" not in error.reason:
            raise
        raise VolumeError(
            f"cannot take a snapshot of {lv.label}, because its pool is too full ({error.reason}); "
            f"grow {pool.label} with lvextend, or back up the device /dev/{lv.label}"
        ) from None


def deactivate(lv: Lv) -> None:
    commands.run(f"deactivate {lv.label}", "lvm", "lvchange", "--activate=n", lv.label)


def remove(group: Group, names: Sequence[str]) -> None:
    """Those of them that exist."""
    # lvremove takes a volume's classic snapshots with it, and all that have it as external origin.
    needed = {
        lv.origin: lv
        for lv in group.volumes.values()
        if lv.origin in names and lv.pool != group.volumes[lv.origin].pool
    }
    if labels := [group.volumes[n].label for n in names if n in group.volumes and n not in needed]:
        commands.run(f"remove {', '.join(labels)}", "lvm", "lvremove", "--yes", *labels)
    for name, user in needed.items():
        raise VolumeError(f"cannot remove {group.name}/{name}; remove {user.label}, which needs it")

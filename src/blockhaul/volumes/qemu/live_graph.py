"""Finding a disk among a running QEMU's block nodes, and the names of the nodes that a run adds."""

import os
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.qemu.bitmaps import ImageInfo, chain_of, details_of
from blockhaul.volumes.qemu.qmp import Json, Qmp

_PART = re.compile(r"(blockhaul-[0-9a-f]{12})-([a-z]+)")  # a node's name has at most 31 characters
_FILTERS = ("throttle", "copy-on-read", "copy-before-write", "compress", "preallocate")


def new_run() -> str:
    """A run's nodes, exports and job are called `RUN-ROLE`."""
    return f"blockhaul-{secrets.token_hex(6)}"


def run_of(name: str, role: str | None = None) -> str | None:
    match = _PART.fullmatch(name)
    return match[1] if match and role in (None, match[2]) else None


@dataclass(frozen=True)
class Device:
    path: str
    """For `qom-set`. Empty for a drive that no device uses."""
    names: tuple[str, ...]
    chain: tuple[str, ...]
    """Its nodes from the top: the filters of runs, then the user's node."""


@dataclass(frozen=True)
class Disk:
    node: str
    info: Json

    @property
    def size(self) -> int:
        return int(self.info["image"]["virtual-size"])

    @property
    def bitmaps(self) -> dict[str, Json]:
        return {each["name"]: each for each in self.info.get("dirty-bitmaps", ()) if "name" in each}

    @property
    def can_store_bitmaps(self) -> bool:
        compat = details_of(self.info["image"]).get("compat", "0.10")
        return self.info["drv"] == "qcow2" and compat != "0.10" and not self.info["ro"]


def nodes(qmp: Qmp) -> dict[str, Json]:
    return {node["node-name"]: node for node in qmp.call("query-named-block-nodes")}


def image_chain(qmp: Qmp, disk: Disk) -> list[ImageInfo]:
    """Without the filters, and with paths that do not depend on QEMU's working directory."""
    chain = [each for each in chain_of(disk.info["image"]) if each["format"] not in _FILTERS]
    here = f"/proc/{qmp.pid}/cwd"
    found = [{**each, "filename": os.path.join(here, each["filename"])} for each in chain]
    return [*found] or [disk.info["image"]]


def devices(qmp: Qmp) -> Iterator[Device]:
    for top in qmp.call("query-blockstats"):
        level, chain = top, [top.get("node-name", "")]
        while run_of(chain[-1]) and "parent" in level:  # QMP's word for the node below
            level = level["parent"]
            chain.append(level.get("node-name", ""))
        path = top.get("qdev", "")
        given_id = path.removeprefix("/machine/peripheral/").removesuffix("/virtio-backend")
        names = (top.get("device", ""), given_id, path)
        yield Device(path, tuple(filter(None, names)), tuple(chain))


def find_disk(qmp: Qmp, name: str, label: str) -> Disk:
    """`name` is that of a node, a drive or a device."""
    known = {node: info for node, info in nodes(qmp).items() if not run_of(node)}
    if name in known:
        return Disk(name, known[name])
    attached = list(devices(qmp))
    for device in attached:
        if name in device.names:
            if (node := device.chain[-1]) not in known:
                raise VolumeError(f"{label} has no medium; insert one, or choose another disk")
            return Disk(node, known[node])
    choices = [device.names[0] for device in attached if device.names]
    choices += sorted(node for node in known if not node.startswith("#"))
    raise VolumeError(
        f"there is no disk {label}; after the #, give one of: {', '.join(choices) or '(none)'}"
    )


def refuse_if_covered(qmp: Qmp, disk: Disk, label: str) -> None:
    """After an external snapshot, the guest writes to an overlay, and its old node stands still."""
    for node, info in nodes(qmp).items() if disk.info["ro"] else ():
        below = info["image"].get("backing-image", {}).get("filename")
        is_overlay = not (run_of(node) or info["drv"] in _FILTERS)
        if is_overlay and below == disk.info["image"]["filename"]:
            raise VolumeError(
                f"{label} is now the backing image of {node}, so it gets no more writes; after "
                "the #, give that node, or the id of the drive or device"
            )

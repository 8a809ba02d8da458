"""What a domain's XML says about its disks, its agent and its QEMU."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.libvirt.virsh import Domain, virsh


@dataclass(frozen=True)
class Disk:
    name: str
    """Its target, such as vda."""
    format: str
    path: str | None
    """None unless it is a file or a device on this host."""
    backing: tuple[str, ...] | None
    """The paths below it. None if the XML leaves them to the images' headers."""
    is_plain: bool
    """Neither encrypted nor a slice of its file."""


@dataclass(frozen=True)
class Description:
    root: Element
    disks: tuple[Disk, ...]
    """Those to back up."""

    @property
    def is_active(self) -> bool:
        return "id" in self.root.attrib

    @property
    def has_agent(self) -> bool:
        channel = "devices/channel/target[@name='org.qemu.guest_agent.0'][@state='connected']"
        return self.root.find(channel) is not None

    @property
    def qemu_user(self) -> tuple[int, int] | None:
        label = self.root.findtext("seclabel[@model='dac']/label", "")
        match = re.fullmatch(r"\+(\d+):\+(\d+)", label)
        return (int(match[1]), int(match[2])) if match else None


def describe(domain: Domain, warn: Callable[[str], None] = lambda _: None) -> Description:
    root, disks = domain.xml("dumpxml"), []
    for element in root.iterfind("devices/disk"):
        name, source = attribute(element, "target", "dev"), element.find("source")
        device = element.get("device", "disk")
        if device in ("cdrom", "floppy") or element.find("readonly") is not None or source is None:
            continue
        if device == "lun" or element.get("type") in ("vhostuser", "dir"):
            warn(f"libvirt cannot hold {name} of {domain.label} still, so it is not backed up")
        else:
            disks.append(_disk(domain, name, element, source))
    if root.find("devices/filesystem") is not None:
        warn(f"the host directories that {domain.label} shares are not backed up")
    return Description(root, tuple(disks))


def require_disks(domain: Domain, description: Description) -> None:
    if not description.disks:
        raise VolumeError(f"{domain.label} has no disk that it can write; there is nothing to keep")


def attribute(parent: Element, path: str, name: str, default: str = "") -> str:
    element = parent.find(path)
    return default if element is None else element.get(name, default)


def _disk(domain: Domain, name: str, element: Element, source: Element) -> Disk:
    path = source.get("file") or source.get("dev")
    if element.get("type") == "volume":
        which = f"--pool={source.get('pool')}", f"--vol={source.get('volume')}"
        path = virsh("vol-path", *which, uri=domain.uri).rstrip("\n")
    below = element.findall(".//backingStore")
    sources = [each for store in below if (each := store.find("source")) is not None]
    return Disk(
        name,
        attribute(element, "driver", "type", "raw"),
        path if path and path.startswith("/") else None,
        tuple(each.get("file") or each.get("dev") or "" for each in sources) if below else None,
        is_plain=not any(element.find(f".//{tag}") is not None for tag in ("encryption", "slices")),
    )

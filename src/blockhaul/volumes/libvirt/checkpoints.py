"""Change tracking through libvirt's checkpoints.

Each disk has a checkpoint of its own, so a bitmap's name stands for one disk even if disks swap
places. The bitmap in the image is what counts. libvirt's record of it is lost when a domain is
defined anew, and is never made while it is shut off, so it is defined again when needed.
"""

import os
import subprocess
import time
from collections.abc import Sequence
from xml.etree import ElementTree

from blockhaul.runtime.environment import for_tool
from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.libvirt.description import Disk
from blockhaul.volumes.libvirt.virsh import TIMEOUT, Domain, RefusedError
from blockhaul.volumes.qemu.bitmaps import ImageInfo, details_of, owner_of
from blockhaul.volumes.qemu.replies import parse_chain


def image_chain(disk: Disk) -> list[ImageInfo] | None:
    """None unless this user can read the images, and their headers agree with the domain."""
    if disk.path is None:
        return None
    options = ["--force-share", "--backing-chain", "--output=json", "-f", disk.format]
    try:
        done = subprocess.run(
            ["qemu-img", "info", *options, disk.path],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=for_tool(),
            timeout=TIMEOUT,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise VolumeError(
            "qemu-img is not on PATH; install qemu-utils (Debian) or qemu-img (Fedora)"
        ) from None
    except subprocess.TimeoutExpired:
        return None
    if done.returncode:
        return None
    chain: list[ImageInfo] = parse_chain(done.stdout, disk.name)
    below = [os.path.realpath(image["filename"]) for image in chain[1:]]
    agrees = disk.backing is None or below == [os.path.realpath(path) for path in disk.backing]
    return chain if agrees else None


def stored_bitmaps(chain: Sequence[ImageInfo] | None) -> set[str]:
    """Ours. While QEMU runs, those that it has made since it started are not among them."""
    names = (each["name"] for image in chain or () for each in details_of(image).get("bitmaps", ()))
    return set(filter(owner_of, names))


def recorded(domain: Domain) -> set[str]:
    """Our checkpoints."""
    return set(filter(owner_of, domain.run("checkpoint-list", "--name").split("\n")))


def create(domain: Domain, disk: Disk, name: str) -> None:
    domain.run("checkpoint-create", "--xmlfile=/dev/stdin", text=_xml(disk, name))


def is_usable(domain: Domain, disk: Disk, name: str) -> bool:
    """Whether the disk has that bitmap, recording and consistent. If so, it is recorded for it."""
    try:
        _redefine(domain, disk, name, "--redefine-validate")
    except RefusedError:
        return False
    return True


def remove(domain: Domain, name: str, holders: Sequence[Disk]) -> None:
    """Remove a bitmap from disks of an active domain. With none given, its record tells."""
    for disk in holders:
        _redefine(domain, disk, name)
        _delete(domain, name)
    if not holders:
        _delete(domain, name)


def _delete(domain: Domain, name: str) -> None:
    try:
        domain.run("checkpoint-delete", f"--checkpointname={name}")
    except RefusedError as error:
        if "not found in backing chain" not in error.reason:
            raise
        forget(domain, name)


def forget(domain: Domain, name: str) -> None:
    domain.run("checkpoint-delete", f"--checkpointname={name}", "--metadata")


def _redefine(domain: Domain, disk: Disk, name: str, *options: str) -> None:
    text = _xml(disk, name, int(time.time()))
    domain.run("checkpoint-create", "--xmlfile=/dev/stdin", "--redefine", *options, text=text)


def _xml(disk: Disk, name: str, created: int | None = None) -> str:
    root = ElementTree.Element("domaincheckpoint")
    ElementTree.SubElement(root, "name").text = name
    if created:
        ElementTree.SubElement(root, "creationTime").text = str(created)
    disks = ElementTree.SubElement(root, "disks")
    ElementTree.SubElement(disks, "disk", name=disk.name, checkpoint="bitmap", bitmap=name)
    return ElementTree.tostring(root, encoding="unicode")

"""A domain's one backup job, and the private folder that holds a run's socket and scratch files.

Runs on one host take turns at a domain. So to the run whose turn it is, any other job or folder
of ours is left over. Run as a program, this clears up after a run that has just been killed.
"""

import contextlib
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from blockhaul.runtime.errors import BlockhaulError, BusyError, VolumeError
from blockhaul.runtime.text import path_text
from blockhaul.volumes.claims import claim_on_host
from blockhaul.volumes.file import explained
from blockhaul.volumes.libvirt.description import Description, Disk, attribute
from blockhaul.volumes.libvirt.freeze import thaw_if_left_frozen
from blockhaul.volumes.libvirt.virsh import TIMEOUT, Domain, RefusedError
from blockhaul.volumes.qemu.live_scratch import Scratch, scratch_directory
from blockhaul.volumes.source import Request

LONGEST_WAIT = 4 * 3600
_QUIET_WAIT = 5
_LONGEST_ADDRESS = 107


def turn(domain: Domain) -> contextlib.AbstractContextManager[None]:
    return claim_on_host("anyone", domain.label, f"libvirt job {domain.uuid}")


@contextlib.contextmanager
def wait_for_turn(domain: Domain, request: Request) -> Iterator[None]:
    started, has_warned = time.monotonic(), False
    with contextlib.ExitStack() as stack:
        while True:
            with contextlib.suppress(BusyError):
                stack.enter_context(turn(domain))
                break
            waited = time.monotonic() - started
            if waited > LONGEST_WAIT:
                raise VolumeError(
                    f"another blockhaul has been reading {domain.label} for over "
                    f"{LONGEST_WAIT // 3600} hours; let it end, or stop it"
                )
            if waited > _QUIET_WAIT and not has_warned:
                request.warn(f"waiting for another blockhaul that is reading {domain.label}")
                has_warned = True
            request.sleep(0.1)
        yield


def make_folder(domain: Domain, scratch: Scratch) -> Path:
    with explained(f"create a folder in {scratch.label}"):
        folder = Path(tempfile.mkdtemp(prefix=_prefix(domain), dir=scratch.directory))
    if len(os.fsencode(socket_in(folder))) > _LONGEST_ADDRESS or path_text(folder) != str(folder):
        folder.rmdir()
        raise VolumeError(f"{scratch.label} cannot hold a socket; choose a short path in UTF-8")
    return folder


def open_to_qemu(folder: Path, description: Description) -> None:
    """QEMU gets a folder within ours, so it cannot plant a link where we write."""
    with explained("make a folder for the VM's QEMU"):
        socket_in(folder).parent.mkdir(0o700)
        if (user := description.qemu_user) and user[0] != os.geteuid():
            os.chown(socket_in(folder).parent, *user)
            folder.chmod(0o711)


def socket_in(folder: Path) -> Path:
    return folder / "q" / "nbd"


def scratch_used(folder: Path) -> int:
    return sum(file.lstat().st_blocks * 512 for file in socket_in(folder).parent.iterdir())


def job_xml(folder: Path, disks: Sequence[Disk], since: Mapping[str, str]) -> bytes:
    """`since` has the checkpoint of each disk that has one."""
    root = ElementTree.Element("domainbackup", mode="pull")
    ElementTree.SubElement(root, "server", transport="unix", socket=str(socket_in(folder)))
    parent = ElementTree.SubElement(root, "disks")
    for disk in disks:
        options = {"backup": "yes", "type": "file", "backupmode": "full"}
        if name := since.get(disk.name):
            options |= {"backupmode": "incremental", "incremental": name, "exportbitmap": name}
        element = ElementTree.SubElement(parent, "disk", options, name=disk.name)
        file = socket_in(folder).with_name(f"{disk.name}.qcow2")
        ElementTree.SubElement(element, "scratch", file=str(file))
    return bytes(ElementTree.tostring(root))


def current_socket(domain: Domain) -> str | None:
    """Of the backup job that runs, if one does. Empty if that has none."""
    try:
        return attribute(domain.xml("backup-dumpxml"), "server", "socket")
    except RefusedError as error:
        absent = ("no domain backup job", "not running", "failed to get domain")
        if any(words in error.reason for words in absent):
            return None
        raise


def end_job(domain: Domain) -> bool:
    """End a job of ours. False if the one that runs is someone else's, which is left alone."""
    deadline, has_asked = time.monotonic() + TIMEOUT, False
    while (path := current_socket(domain)) is not None:
        if not Path(path).parent.parent.name.startswith(_prefix(domain)):
            return False
        if time.monotonic() > deadline:
            raise VolumeError(
                f"libvirt did not end the backup job of {domain.label}; see `virsh domjobinfo`"
            )
        if has_asked:
            time.sleep(0.02)
        with contextlib.suppress(RefusedError):  # it is ending already
            domain.run("domjobabort")
        has_asked = True
    return True


def clear(domain: Domain) -> bool:
    """Thaw, end our job and remove our folders. False if someone else's job runs."""
    folders = list(_folders(domain))
    for folder in folders:
        thaw_if_left_frozen(domain, folder)
    is_free = end_job(domain)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    return is_free


def _folders(domain: Domain) -> Iterator[Path]:
    for path in Path(scratch_directory()).glob(f"{_prefix(domain)}*"):
        with contextlib.suppress(OSError):
            status = path.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid():
                yield path


def _prefix(domain: Domain) -> str:
    return f"blockhaul-{domain.uuid.replace('-', '')}-"


def _main(name: str, uuid: str, uri: str) -> None:
    domain = Domain(name, uuid, uri)
    try:
        with contextlib.suppress(BusyError), turn(domain):  # or else the next run is at it
            clear(domain)
    except BlockhaulError as error:
        sys.exit(f"blockhaul: cannot clear up after a killed backup: {error}")


if __name__ == "__main__":
    _main(*sys.argv[1:])

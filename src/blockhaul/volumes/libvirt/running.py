"""Capturing a domain that runs or is paused, with a pull-mode backup job."""

import contextlib
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.file import explained
from blockhaul.volumes.libvirt import checkpoints, job
from blockhaul.volumes.libvirt.attachments import definitions, firmware_state
from blockhaul.volumes.libvirt.description import Description, Disk, describe
from blockhaul.volumes.libvirt.freeze import frozen
from blockhaul.volumes.libvirt.virsh import Domain, RefusedError, reason_in
from blockhaul.volumes.nbd.volume import connect
from blockhaul.volumes.qemu.bitmaps import (
    can_track,
    details_of,
    make_token,
    new_bitmap_name,
    owner_of,
)
from blockhaul.volumes.qemu.live_cleanup import if_killed, tidying
from blockhaul.volumes.qemu.live_held import Tracking, held_member, parent_bitmaps
from blockhaul.volumes.qemu.live_scratch import Scratch, Watchdog
from blockhaul.volumes.source import Capture, Request

_UNUSABLE = "its bitmap is missing, disabled, or inconsistent after a crash of QEMU"


@contextlib.contextmanager
def capture_running(
    domain: Domain, description: Description, request: Request
) -> Iterator[Capture]:
    scratch, bitmaps = Scratch(), _Bitmaps(domain, request)
    was_running = domain.state().startswith("running")
    is_committed = False

    def let_go() -> None:
        job.end_job(domain)
        if watchdog.reason and was_running and domain.state() == "paused (I/O error)":
            domain.run("resume")

    def finish() -> None:
        with tidying(request, domain.label):
            let_go()
            job.clear(domain)
            bitmaps.settle(is_committed)

    def check() -> None:
        if watchdog.reason:
            raise VolumeError(watchdog.reason)

    def confirm() -> None:
        # libvirt ends the hold a moment before it ends the exports, and nothing tells us in time.
        if watchdog.reason or not describe(domain).is_active:
            return  # the reads that succeeded came before that
        if job.current_socket(domain) != str(job.socket_in(folder)):
            raise VolumeError(
                f"the backup job of {domain.label} was aborted, so the last blocks read may be "
                "newer than the rest; back up again"
            )

    with contextlib.ExitStack() as stack:
        # One guard from here on, and one that waits for the job to begin before it ends that.
        guarded = (job.__name__, domain.name, domain.uuid, domain.uri)
        stack.enter_context(if_killed(*guarded))
        folder = job.make_folder(domain, scratch)
        watchdog = Watchdog(scratch, lambda: job.scratch_used(folder))
        stack.callback(finish)
        job.open_to_qemu(folder, description)
        tracking = bitmaps.start(description.disks)
        attachments = definitions(domain, description)
        begin = _begin_command(domain, folder, description, tracking)
        with frozen(domain, description, folder, request.warn) as freeze:
            with if_killed(*guarded, first=begin) as status:
                if status:
                    said = reason_in((folder / "begin.log").read_text(errors="replace"))
                    raise VolumeError(
                        f"libvirt did not begin a backup of {domain.label}: {said}; see its log"
                    )
            stack.enter_context(watchdog.watch(let_go))
            attachments |= firmware_state(domain, description, request.warn)
        if describe(domain).disks != description.disks:
            raise VolumeError(f"the disks of {domain.label} changed just now; back up again")
        volumes = []
        for disk in description.disks:
            each = tracking.get(disk.name)
            view = connect(
                str(job.socket_in(folder)),
                disk.name,
                label=f"{disk.name} of {domain.label}",
                bitmaps=each.exported if each else (),
                sleep=request.sleep,
                holes_are_certain=True,
            )
            volumes.append(held_member(disk.name, stack.enter_context(view), check, each))
        yield Capture(
            volumes, attachments=attachments, held=True, frozen=freeze.worked, confirm=confirm
        )
        is_committed = True


def _begin_command(
    domain: Domain, folder: Path, description: Description, tracking: Mapping[str, Tracking]
) -> str:
    since = {disk: name for disk, each in tracking.items() for name in each.exported}
    with explained(f"write to {folder}"):
        (folder / "job.xml").write_bytes(job.job_xml(folder, description.disks, since))
    command = domain.shell("backup-begin", [f"--backupxml={folder / 'job.xml'}"])
    return f"{command} >{shlex.quote(str(folder / 'begin.log'))} 2>&1"


class _Bitmaps:
    """One run's moves from the old checkpoints to the new."""

    def __init__(self, domain: Domain, request: Request) -> None:
        self._domain = domain
        self._request = request
        self._new: list[str] = []
        self._old: dict[str, list[Disk]] = {}

    def start(self, disks: Iterable[Disk]) -> dict[str, Tracking]:
        """New bitmaps start before the instant, so they may name too much and never too little."""
        domain, owner = self._domain, self._request.owner
        if owner is None:
            return {}
        wanted, tracking = parent_bitmaps(self._request), {}
        self._old = {name: [] for name in checkpoints.recorded(domain) if owner_of(name) == owner}
        for disk in (disk for disk in disks if disk.format == "qcow2"):
            chain = checkpoints.image_chain(disk)
            if chain is None:
                self._request.warn(
                    f"{disk.name} of {domain.label} is read in full each time, because qemu-img "
                    "cannot open it here, or finds other backing files than the domain has"
                )
                continue
            if details_of(chain[0]).get("compat") == "0.10":
                continue
            usable = next((n for n in wanted if checkpoints.is_usable(domain, disk, n)), None)
            for name in {*checkpoints.stored_bitmaps(chain), *filter(None, [usable])}:
                if owner_of(name) == owner:
                    self._old.setdefault(name, []).append(disk)
            new = new_bitmap_name(owner)
            token = make_token(new, chain)
            if can_track(chain):
                checkpoints.create(domain, disk, new)
                self._new.append(new)
            exported = [usable] if usable else []
            wanted = [name for name in wanted if name != usable]
            tracking[disk.name] = Tracking(chain, token, exported, {}, _UNUSABLE)
        self._remove(lambda name: name not in parent_bitmaps(self._request))  # of killed runs
        return tracking

    def settle(self, is_committed: bool) -> None:
        try:
            if is_committed:
                self._remove(lambda _: True)
            else:
                for name in self._new:
                    checkpoints.remove(self._domain, name, [])
        except RefusedError:
            if describe(self._domain).is_active:  # if not, the next backup finds them in the image
                raise

    def _remove(self, is_meant: Callable[[str], bool]) -> None:
        for name in list(filter(is_meant, self._old)):
            checkpoints.remove(self._domain, name, self._old.pop(name))

"""`libvirt:DOMAIN`: all of a VM's disks as the members of one snapshot."""

import contextlib
import fnmatch
from collections.abc import Iterator, Sequence

from blockhaul.runtime.errors import UsageError, VolumeError
from blockhaul.runtime.text import path_text
from blockhaul.volumes.backend import Backend
from blockhaul.volumes.claims import claim_on_host
from blockhaul.volumes.libvirt import checkpoints, job
from blockhaul.volumes.libvirt.description import Disk, describe, require_disks
from blockhaul.volumes.libvirt.running import capture_running
from blockhaul.volumes.libvirt.stopped import capture_stopped
from blockhaul.volumes.libvirt.virsh import Domain, domain_names, find_domain
from blockhaul.volumes.locator import open_source
from blockhaul.volumes.qemu.bitmaps import owner_of
from blockhaul.volumes.qemu.live_scratch import Scratch
from blockhaul.volumes.source import Capture, Request, Source

_PREFIX = "libvirt:"


class LibvirtSource(Source):
    _domain: Domain

    def __init__(self, locator: str) -> None:
        self._name = locator.removeprefix(_PREFIX)
        if not self._name or "/" in self._name:
            raise UsageError(
                f"{path_text(locator)} names no domain; write libvirt:DOMAIN, and choose the "
                "connection with LIBVIRT_DEFAULT_URI"
            )
        self.identity = path_text(locator)

    @contextlib.contextmanager
    def claim(self, request: Request) -> Iterator[None]:
        Scratch()  # so that a wrong setting is refused before the pre-command
        self._domain = domain = find_domain(self._name)
        with _claim(request.owner, domain), job.wait_for_turn(domain, request):
            if not job.clear(domain):
                raise VolumeError(
                    f"another program has a backup job on {domain.label}, and libvirt allows "
                    "one; let it end, or see `virsh domjobinfo`"
                )
            request.parent_tokens()  # asks the store now, and not while the user's hooks wait
            yield

    def capture(self, request: Request) -> contextlib.AbstractContextManager[Capture]:
        description = describe(self._domain, request.warn)
        require_disks(self._domain, description)
        how = capture_running if description.is_active else capture_stopped
        return how(self._domain, description, request)

    def untrack(self, owner: str | None, *, dry_run: bool = False) -> Sequence[str]:
        domain = find_domain(self._name)
        with _claim(owner, domain), job.turn(domain):
            description, recorded = describe(domain), checkpoints.recorded(domain)
            holders: dict[str, list[Disk]] = {name: [] for name in recorded}
            for disk in (disk for disk in description.disks if disk.format == "qcow2"):
                for name in checkpoints.stored_bitmaps(checkpoints.image_chain(disk)):
                    holders.setdefault(name, []).append(disk)
            names = sorted(name for name in holders if owner in (None, owner_of(name)))
            if dry_run:
                return names
            job.clear(domain)
            if description.is_active:
                for name in names:
                    checkpoints.remove(domain, name, holders[name])
                return names
            for path in {disk.path for name in names for disk in holders[name]}:
                open_source(f"qcow2:{path}").untrack(owner)
            for name in recorded.intersection(names):
                checkpoints.forget(domain, name)
            return names


def _claim(owner: str | None, domain: Domain) -> contextlib.AbstractContextManager[None]:
    return claim_on_host(owner, domain.label, f"{_PREFIX}{domain.uuid}")


def _matches(pattern: str) -> list[str]:
    wanted = pattern.removeprefix(_PREFIX)
    names = domain_names().values()
    return [_PREFIX + name for name in names if name == wanted or fnmatch.fnmatchcase(name, wanted)]


BACKEND = Backend(LibvirtSource, matches=_matches)

"""A thin volume as a source. Each repository keeps one snapshot of it: that of its last backup."""

import contextlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from blockhaul.runtime.errors import BusyError, VolumeError
from blockhaul.runtime.text import host_name
from blockhaul.volumes.claims import claim_on_host
from blockhaul.volumes.file import FileVolume, open_file_volume
from blockhaul.volumes.lvm import commands, snapshots
from blockhaul.volumes.lvm.inventory import Group, Lv, parse_locator
from blockhaul.volumes.lvm.snapshots import TEMPORARY, owner_of
from blockhaul.volumes.lvm.thin import ThinVolume, Token
from blockhaul.volumes.source import Capture, CapturedVolume, Request, Source

_NEARLY_FULL = 90
# LVM freezes one of these while it takes the snapshot, if it is mounted straight from the volume.
_FREEZABLE = ("ext3", "ext4", "xfs")


def identity_of(locator: str) -> str:
    return f"{host_name()}:{locator}"


class LvmSource(Source):
    _claimed: Group

    def __init__(self, locator: str) -> None:
        self._vg, self._name = parse_locator(locator)
        snapshots.refuse_ours(self._vg, self._name)
        self._locator = locator
        self.identity = identity_of(locator)

    @contextlib.contextmanager
    def claim(self, request: Request) -> Iterator[None]:
        commands.check_host()
        with claim_on_host(request.owner, self._locator):
            self._claimed = group = Group.read(self._vg)
            pool = group.pool_of(group.thin(self._name))
            if pool.fullness >= _NEARLY_FULL:
                request.warn(
                    f"the pool {pool.label} is {pool.fullness:.0f}% full, and a snapshot keeps "
                    "what is overwritten; grow the pool with lvextend"
                )
            with _tidying(request):
                self._clear_leftovers(group, request)
            yield

    @contextlib.contextmanager
    def capture(self, request: Request) -> Iterator[Capture]:
        name = snapshots.new_name(request.owner)
        with self._hold(name):
            try:
                mounted = _freezable_mounts()
                lv = self._claimed.thin(self._name)
                snapshots.create(lv, self._claimed.pool_of(lv), name)
                mounted &= _freezable_mounts()
                group = Group.read(self._vg)
                lv, snapshot = group.thin(self._name), group.thin(name)
                with _opened(snapshot) as data:
                    volume = ThinVolume(data, group, snapshot, lv, request.warn, request.sleep)
                    captured = CapturedVolume(
                        lv.name, volume, token=volume.token, changes_since=volume.changes_since
                    )
                    yield Capture([captured], held=True, frozen=_was_frozen(lv, mounted))
            except BaseException:
                with _tidying(request):
                    now = Group.read(self._vg)  # a failed lvcreate may have made it or not
                    snapshots.remove(now, [name])
                raise
            if request.owner is None:
                unwanted = [name]
            else:
                with _tidying(request):
                    snapshots.deactivate(snapshot)
                unwanted = [old.name for old in self._kept(group, request.owner) if old != snapshot]
            with _tidying(request):
                snapshots.remove(group, unwanted)

    def untrack(self, owner: str | None, *, dry_run: bool = False) -> Sequence[str]:
        commands.check_host("lvm")
        with contextlib.ExitStack() as stack:
            stack.enter_context(claim_on_host(owner, self._locator))
            group = Group.read(self._vg)
            kept = snapshots.kept_for(group, self._name)
            if not kept:
                group.thin(self._name)  # they outlive their volume, so only now is that an error
            if owner is None:
                for each in {owner_of(lv.name) for lv in kept} - {TEMPORARY}:
                    stack.enter_context(claim_on_host(each, self._locator))
            unwanted = self._unheld(
                stack,
                [lv for lv in kept if owner is None or owner_of(lv.name) in (owner, TEMPORARY)],
            )
            if not dry_run:
                snapshots.remove(group, unwanted)
            return [f"{self._vg}/{name}" for name in unwanted]

    def _clear_leftovers(self, group: Group, request: Request) -> None:
        """What killed runs left. It goes first, lest runs that are always killed fill the pool."""
        unwanted = self._kept(group, TEMPORARY)
        if request.owner and len(ours := self._kept(group, request.owner)) > 1:
            needed = {
                token.snapshot for token in map(Token.parse, request.parent_tokens()) if token
            }
            unwanted += [lv for lv in ours if lv.uuid not in needed]
        with contextlib.ExitStack() as stack:
            snapshots.remove(group, self._unheld(stack, unwanted))

    def _kept(self, group: Group, owner: str) -> list[Lv]:
        return [lv for lv in snapshots.kept_for(group, self._name) if owner_of(lv.name) == owner]

    def _hold(self, snapshot: str) -> AbstractContextManager[None]:
        """Tells other jobs that a snapshot is in use, even before it is open."""
        return claim_on_host("snapshot", f"lvm:{self._vg}/{snapshot}")

    def _unheld(self, stack: contextlib.ExitStack, candidates: Sequence[Lv]) -> list[str]:
        """The names of those that no job uses. They are ours until `stack` closes."""
        names = []
        for lv in candidates:
            with contextlib.suppress(BusyError):
                stack.enter_context(self._hold(lv.name))
                names.append(lv.name)
        return names


@contextlib.contextmanager
def _tidying(request: Request) -> Iterator[None]:
    try:
        yield
    except VolumeError as error:
        request.warn(f"{error}. The next backup tries again")


def _opened(snapshot: Lv) -> AbstractContextManager[FileVolume]:
    if not snapshot.is_active:
        raise VolumeError(
            f"LVM did not activate {snapshot.label}; allow that in volume_list in lvm.conf"
        )
    return open_file_volume(snapshot.device, snapshot.label)


def _was_frozen(lv: Lv, mounted: set[str]) -> bool:
    # Of one that has classic snapshots, LVM suspends only a layer below the filesystem.
    return lv.attributes[0] == "V" and f"{lv.major}:{lv.minor}" in mounted


def _freezable_mounts() -> set[str]:
    """Their devices, as MAJOR:MINOR."""
    lines = Path("/proc/self/mountinfo").read_text(errors="replace").split("\n")
    return {
        line.split(" ")[2]
        for line in lines
        if line.partition(" - ")[2].partition(" ")[0] in _FREEZABLE
    }

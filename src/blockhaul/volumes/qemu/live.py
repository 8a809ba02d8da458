"""`qmp:SOCKET#NODE`: one disk of a running QEMU, as it was at one instant."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence

from blockhaul.runtime.errors import UsageError, VolumeError
from blockhaul.runtime.text import host_name, path_text
from blockhaul.volumes.backend import Backend
from blockhaul.volumes.claims import claim_on_host
from blockhaul.volumes.file import explained
from blockhaul.volumes.nbd.volume import connect
from blockhaul.volumes.qemu import live_sweep
from blockhaul.volumes.qemu.bitmaps import (
    GRANULARITY,
    can_track,
    make_token,
    new_bitmap_name,
    owner_of,
)
from blockhaul.volumes.qemu.live_cleanup import if_killed, tidying
from blockhaul.volumes.qemu.live_graph import (
    Disk,
    find_disk,
    image_chain,
    new_run,
    nodes,
    refuse_if_covered,
)
from blockhaul.volumes.qemu.live_held import Tracking, held_member, parent_bitmaps
from blockhaul.volumes.qemu.live_scratch import Scratch, Watchdog
from blockhaul.volumes.qemu.live_server import start_server
from blockhaul.volumes.qemu.live_view import hold
from blockhaul.volumes.qemu.qmp import GoneError, Json, Qmp, RefusedError, session
from blockhaul.volumes.source import Capture, Request, Source

_OLDEST_QEMU = (7, 1)  # the first whose filter can give up a backup and spare the guest


class QmpSource(Source):
    def __init__(self, locator: str) -> None:
        # The names that QEMU makes up begin with a #.
        path, _, name = locator.removeprefix("qmp:").rpartition("#")
        if path.endswith("#"):
            path, name = path[:-1], f"#{name}"
        if not (path and name):
            raise UsageError(
                f"{path_text(locator)} lacks a socket or a disk; write qmp:SOCKET#NODE, "
                "such as qmp:/run/vm.qmp#drive0"
            )
        self._path, self._name = os.path.abspath(path), name
        self._label = path_text(f"qmp:{self._path}#{name}")
        self._claimed: str | None = None
        self.identity = f"{host_name()}:{self._label}"

    @contextlib.contextmanager
    def claim(self, request: Request) -> Iterator[None]:
        Scratch()  # so that a wrong setting is refused before the pre-command
        with session(self._path, request.sleep) as qmp:
            if qmp.version < _OLDEST_QEMU:
                raise VolumeError(
                    "{} is in QEMU {}.{}; ".format(self._label, *qmp.version)
                    + "upgrade to 7.1 or later, or shut the VM down and back up its image"
                )
            self._claimed = find_disk(qmp, self._name, self._label).node
        with self._claim(request.owner, self._claimed):
            request.parent_tokens()  # asks the store now, and not while the user's hooks wait
            yield

    @contextlib.contextmanager
    def capture(self, request: Request) -> Iterator[Capture]:
        run, scratch = new_run(), Scratch()
        new = new_bitmap_name(request.owner) if request.owner else None
        wanted = parent_bitmaps(request)
        is_committed = False

        def finish() -> None:
            with (
                tidying(request, self._label),
                contextlib.suppress(GoneError),
                session(self._path) as qmp,
            ):
                let_go(qmp)
                if new and is_committed:
                    _remove_bitmaps(qmp, disk.node, lambda b: _is_of(request.owner, b) and b != new)
                elif new:
                    _remove_bitmaps(qmp, disk.node, lambda name: name == new)

        def let_go(qmp: Qmp) -> None:
            live_sweep.sweep(qmp, run)
            if watchdog.reason and was_running and _status(qmp) == "io-error":
                qmp.call("cont")

        def give_up() -> None:
            with session(self._path) as qmp:
                let_go(qmp)

        def check() -> None:
            try:
                probe.read_into(memoryview(bytearray(min(512, probe.size))), 0)
            except VolumeError as error:
                raise VolumeError(
                    watchdog.look()
                    or f"QEMU stopped holding {self._label} still: it ended, our job was "
                    f"cancelled, or a write to {scratch.label} failed; back up again"
                ) from error

        with contextlib.ExitStack() as stack:
            with explained(f"create a file in {scratch.label}"):
                file = stack.enter_context(tempfile.TemporaryFile(dir=scratch.directory)).fileno()
            watchdog = Watchdog(scratch, lambda: os.fstat(file).st_blocks * 512)
            stack.enter_context(if_killed(live_sweep.__name__, self._path, run))
            with session(self._path, request.sleep) as qmp:
                disk = find_disk(qmp, self._name, self._label)
                refuse_if_covered(qmp, disk, self._label)
                if disk.node != self._claimed:  # the pre-command may have changed the medium
                    stack.enter_context(self._claim(request.owner, disk.node))
                was_running = _status(qmp) == "running"
                stack.callback(finish)
                live_sweep.sweep(qmp)
                address = start_server(qmp)
                tracking = _start_tracking(qmp, disk, request.owner, new, wanted)
                hold(qmp, run, disk, scratch, file, tracking.exported)
                # Within the session, or another run would take us for dead.
                view, probe = [
                    stack.enter_context(
                        connect(
                            address,
                            f"{run}-{role}",
                            label=self._label,
                            bitmaps=bitmaps,
                            sleep=request.sleep,
                            holes_are_certain=True,
                        )
                    )
                    for role, bitmaps in [("view", tracking.exported), ("probe", ())]
                ]
            stack.enter_context(watchdog.watch(give_up))
            name = path_text(self._name).strip("#/.").replace("/", "-") or "disk"
            yield Capture([held_member(name, view, check, tracking)], held=True)
            is_committed = True

    def untrack(self, owner: str | None, *, dry_run: bool = False) -> Sequence[str]:
        with contextlib.ExitStack() as stack:
            qmp = stack.enter_context(session(self._path))
            disk = find_disk(qmp, self._name, self._label)
            names = sorted(name for name in disk.bitmaps if _is_of(owner, name))
            for each in {owner, *map(owner_of, names)}:
                stack.enter_context(self._claim(each, disk.node))
            if not dry_run:
                live_sweep.sweep(qmp)
                _remove_bitmaps(qmp, disk.node, names.__contains__)
            return names

    def _claim(self, owner: str | None, node: str) -> contextlib.AbstractContextManager[None]:
        return claim_on_host(owner, self._label, f"qmp:{os.path.realpath(self._path)}#{node}")


def _start_tracking(
    qmp: Qmp, disk: Disk, owner: str | None, new: str | None, wanted: Sequence[str]
) -> Tracking:
    """The new bitmap starts before the instant, so it may name too much and never too little."""
    chain = image_chain(qmp, disk)
    if new is None:
        return Tracking(chain, None, ())
    _remove_bitmaps(qmp, disk.node, lambda name: _is_of(owner, name) and name not in wanted)
    token = make_token(new, chain)
    if not can_track(chain):
        return Tracking(chain, token, ())
    options = {"granularity": GRANULARITY, "persistent": disk.can_store_bitmaps}
    qmp.call("block-dirty-bitmap-add", {"node": disk.node, "name": new, **options})
    found = {name: _fault(info) for name, info in disk.bitmaps.items() if name in wanted}
    missing = "its bitmap is missing"
    if not disk.can_store_bitmaps:
        missing += ", as it is on such a disk after QEMU restarts"
    return Tracking(
        chain,
        token,
        [name for name, fault in found.items() if not fault],
        {name: fault for name, fault in found.items() if fault},
        missing,
    )


def _fault(bitmap: Json) -> str | None:
    if bitmap.get("inconsistent"):
        return "its bitmap is inconsistent, as QEMU did not shut down cleanly"
    if bitmap["busy"]:
        return "another job is using its bitmap"
    return None if bitmap["recording"] else "its bitmap is disabled"


def _is_of(owner: str | None, bitmap: str) -> bool:
    """None stands for every owner."""
    return owner_of(bitmap) is not None and owner in (None, owner_of(bitmap))


def _remove_bitmaps(qmp: Qmp, node: str, is_meant: Callable[[str], bool]) -> None:
    if (info := nodes(qmp).get(node)) is None:  # the medium has gone
        return
    for name, bitmap in Disk(node, info).bitmaps.items():
        is_stuck = bitmap["busy"] or (bitmap["persistent"] and info["ro"])
        if is_meant(name) and not is_stuck:
            qmp.call("block-dirty-bitmap-remove", {"node": node, "name": name})


def _status(qmp: Qmp) -> str | None:
    """None for qemu-storage-daemon, which runs no guest."""
    try:
        return str(qmp.call("query-status")["status"])
    except RefusedError:
        return None


BACKEND = Backend(QmpSource)

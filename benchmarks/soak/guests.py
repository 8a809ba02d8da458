"""Three kinds of volume, and the guests that keep changing them."""

import json
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.soak.lab import Lab
from benchmarks.soak.model import KIB, SIZE, Change, Model, State, first_changes, next_change
from benchmarks.soak.run import PATIENCE, Run, SoakError
from tests.support.qemu import Qemu, bitmaps_in, blockdev, qemu_img, traces

_BURST = 8
_HALT = b"\xf4"


class Guest:
    kind: str
    source: str
    kept = 1
    """How many snapshots or bitmaps tracking needs."""

    def __init__(self, run: Run, lab: Lab, side: str) -> None:
        self.side, self.name = side, f"{side}:{self.kind}"
        self.model, self.hold = Model(), lab.times / f"{self.name}.hold"
        self._run, self._chance = run, run.chance(self.name)
        self._times = lab.times / self.name
        self._times.touch()
        self._folder = lab.folder / f"{self.kind}-{side}"
        self._create(lab)
        self._change(first_changes(self._chance))

    def _create(self, lab: Lab) -> None:
        raise NotImplementedError

    def write(self, changes: Sequence[Change]) -> bool:
        raise NotImplementedError

    def traces(self) -> list[str]:
        """What blockhaul has left on the volume."""
        raise NotImplementedError

    def live(self) -> None:
        """A change a second, and a burst at the instant of a snapshot and just after it."""
        seen, burst, due = 0, 0, 0.0
        while not self._run.over.wait(0.02):
            if (size := self._times.stat().st_size) > seen:
                seen, burst = size, _BURST
            if burst or time.monotonic() > due:
                self._change([next_change(self._chance)])
                burst, due = max(0, burst - 1), time.monotonic() + 1

    def states_of_job(self, start: float, end: float) -> list[State]:
        """What the volume held from a job's first pre-command to its last post-command."""
        times = [each for each in map(float, self._times.read_text().split()) if start < each < end]
        return self.model.states_between(min(times), max(times)) if times else []

    def _change(self, changes: Sequence[Change]) -> None:
        if self.model.change(changes, self.write):
            for each in changes:
                self._run.count("discards" if each.is_discard else "writes")


class RbdGuest(Guest):
    """It holds the image open, and so owns its exclusive lock."""

    kind = "rbd"

    def _create(self, lab: Lab) -> None:
        self._ceph, self.image = lab.ceph, f"rbd/{self.side}"
        self.source = f"rbd:{self.image}"
        self._ceph.call("rbd/", "create", self.side, SIZE, order=20, old_format=False)
        self._ceph.call(self.image, "hold")

    def write(self, changes: Sequence[Change]) -> bool:
        for offset, data, is_discard in changes:
            if is_discard:
                self._ceph.call(self.image, "discard", offset, len(data))
            else:
                self._ceph.call(self.image, "write", data, offset)
        return True

    def traces(self) -> list[str]:
        return [each["name"] for each in self._ceph.call(self.image, "list_snaps")]


class RunningGuest(Guest):
    """A qcow2 in a running QEMU. Its processor halts, and its monitor writes."""

    kind = "qmp"

    def _create(self, lab: Lab) -> None:
        node = json.dumps(blockdev("disk", _new_image(self._folder)))
        devices = ["-device", "virtio-scsi", "-device", "scsi-hd,drive=disk,id=hd"]
        (self._folder / "bios").write_bytes(_HALT * (64 * KIB))
        self.qemu = Qemu(self._folder, ["-blockdev", node, *devices, "-bios", "bios"])
        lab.stack.callback(self.qemu.kill)
        self.qemu.start()
        self.qemu.call("cont")
        self.source = f"qmp:{self.qemu.socket}#disk"

    def write(self, changes: Sequence[Change]) -> bool:
        for each in changes:
            self.qemu.io("hd", _qemu_io(each, self._folder / "data"))
        return True

    def traces(self) -> list[str]:
        return traces(self.qemu.call)


class StoppedGuest(Guest):
    """A qcow2 that is open only now and then. QEMU's locks keep that apart from backups."""

    kind = "qcow2"
    kept = 2

    def _create(self, lab: Lab) -> None:
        self._image = _new_image(self._folder)
        self.source = f"qcow2:{self._image}"

    def live(self) -> None:
        while not self._run.over.wait(self._chance.uniform(2, 10)):
            self._change([next_change(self._chance) for _ in range(_BURST)])

    def write(self, changes: Sequence[Change]) -> bool:
        command = ["qemu-io", "-f", "qcow2", "-d", "unmap", str(self._image)]
        for number, each in enumerate(changes):
            command += ["-c", _qemu_io(each, self._folder / f"data-{number}")]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        if done.returncode and not ("can't open" in done.stderr and " lock" in done.stderr):
            raise SoakError(f"qemu-io failed on {self._image}: {done.stdout}{done.stderr}")
        return not done.returncode

    def traces(self) -> list[str]:
        return bitmaps_in(self._image)


KINDS = (RbdGuest, RunningGuest, StoppedGuest)


def _new_image(folder: Path) -> Path:
    folder.mkdir()
    qemu_img("create", "-f", "qcow2", folder / "disk.qcow2", SIZE)
    return folder / "disk.qcow2"


def _qemu_io(change: Change, data_file: Path) -> str:
    if change.is_discard:
        return f"discard -q {change.offset} {len(change.data)}"
    data_file.write_bytes(change.data)
    return f"write -q -s {data_file} {change.offset} {len(change.data)}"

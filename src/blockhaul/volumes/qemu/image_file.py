"""One image file, in the format that the user named. QEMU is never left to guess that."""

import contextlib
import fcntl
import json
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from blockhaul.runtime.diskio import FLOCK
from blockhaul.runtime.errors import BusyError, UsageError, VolumeError
from blockhaul.runtime.shared_memory import memory_file
from blockhaul.runtime.text import path_text
from blockhaul.volumes.base import Extent
from blockhaul.volumes.claims import claim_on_host
from blockhaul.volumes.file import explained
from blockhaul.volumes.nbd.volume import NbdVolume, connect
from blockhaul.volumes.qemu import bitmaps
from blockhaul.volumes.qemu.bitmaps import GRANULARITY, ImageInfo, details_of
from blockhaul.volumes.qemu.image_tools import ToolError, path_of, qemu_nbd, run
from blockhaul.volumes.qemu.replies import parse_chain
from blockhaul.volumes.source import UntrackedError

# QEMU locks byte 100 + n of a file for its permission n.
WRITERS, ALL_USERS = Extent(101, 1), Extent(0, 0)

_LOCK_PATIENCE = 1.0  # the server of a run that was just killed is on its way out
_TURN_PATIENCE = 3600
_SILENCE = 600.0  # a local disk may be slow, but no link can drop


@dataclass(frozen=True)
class Image:
    format: str
    path: str
    """Absolute, so that QEMU cannot take it for an option or a protocol."""
    label: str
    locking: bool = True

    @classmethod
    def parse(cls, locator: str) -> "Image":
        kind, _, path = locator.partition(":")
        if not path:
            raise UsageError(f"{kind}: needs a path after it, as in {kind}:disk.{kind}")
        return cls(kind, str(Path(path).absolute()), path_text(os.path.abspath(path)))

    @property
    def key(self) -> str:
        """The same for all paths to it."""
        with explained(f"open {self.label}"):
            status = os.stat(self.path)
        if not (stat.S_ISREG(status.st_mode) or stat.S_ISBLK(status.st_mode)):
            raise VolumeError(f"{self.label} is no file or block device; give an image file")
        return f"image {status.st_rdev or (status.st_dev, status.st_ino)}"

    @property
    def arguments(self) -> list[str]:
        if self.locking:
            return ["-f", self.format, self.path]
        driver = "host_device" if Path(self.path).is_block_device() else "file"
        file = {"driver": driver, "filename": self.path, "locking": "off"}
        return ["-f", self.format, "json:" + json.dumps({"file": file})]

    @contextlib.contextmanager
    def turn(self, warn: Callable[[str], None], sleep: Callable[[float], None]) -> Iterator[None]:
        """Our jobs take turns, since a bitmap cannot be added or removed while another reads."""
        deadline = time.monotonic() + _TURN_PATIENCE
        with contextlib.ExitStack() as stack:
            while True:
                with contextlib.suppress(BusyError):
                    stack.enter_context(claim_on_host("turn", self.label, self.key))
                    break
                if time.monotonic() > deadline:
                    raise VolumeError(f"another job has had {self.label} for an hour; let it end")
                warn(f"waiting for another blockhaul job to finish with {self.label}")
                sleep(0.2)
            yield

    def is_locked_by(self, users: Extent) -> bool:
        deadline = time.monotonic() + _LOCK_PATIENCE
        probe = FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, *users, 0)
        with explained(f"open {self.label}"), open(self.path, "rb") as file:
            with contextlib.suppress(OSError):  # a filesystem without locks
                while FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, probe))[0] != fcntl.F_UNLCK:
                    if time.monotonic() > deadline:
                        return True
                    time.sleep(0.02)
            return False

    def chain(self) -> list[ImageInfo]:
        """What QEMU says of it and of its backing files, top first."""
        command = ["qemu-img", "info", "--output=json", "--backing-chain", *self.arguments]
        try:
            output = run(f"open {self.label} as {self.format}", *command)
        except ToolError as error:
            step = "check its format and its backing files with `qemu-img info`"
            if '" lock' in error.words:
                step = "stop what writes to it, or back that up with qmp: or libvirt:"
            message = f"cannot open {self.label} as {self.format}: {error.words}; {step}"
            raise VolumeError(message) from None
        chain: list[ImageInfo] = parse_chain(output, self.label)
        if any(image.get("encrypted") for image in chain):
            raise VolumeError(
                f"{self.label} is encrypted; export it with qemu-nbd and its secret, and give "
                "that export's URI"
            )
        return chain

    @contextlib.contextmanager
    def serve(
        self, options: Sequence[str], names: Sequence[str], sleep: Callable[[float], None]
    ) -> Iterator[NbdVolume]:
        """While this lasts, QEMU's locks keep other writers out."""
        exported = [f"--bitmap={name}" for name in names]
        arguments = ["--persistent", "--shared=4", *options, *exported, *self.arguments]
        with (
            qemu_nbd(f"serve {self.label}", arguments) as address,
            connect(
                address,
                label=self.label,
                bitmaps=names,
                timeout=_SILENCE,
                sleep=sleep,
                holes_are_certain=True,  # qemu-nbd answers reads from the same map
            ) as volume,
        ):
            yield volume

    def add_bitmap(self, name: str, info: ImageInfo) -> None:
        """With its seed bit and its ruler, which only a merge from another image can set."""
        action, size = f"add a bitmap to {self.label}", info["virtual-size"]
        add = ["qemu-img", "bitmap", "--add", f"-g{GRANULARITY}"]
        marks = {"ruler": bitmaps.ruler_offsets(size), "seed": [bitmaps.seed_offset(size)]}
        with open(memory_file(), "rb") as file:
            model, cluster = path_of(file.fileno()), max(info["cluster-size"], GRANULARITY)
            options = f"compat=1.1,cluster_size={cluster}"
            run(action, "qemu-img", "create", "-f", "qcow2", "-o", options, model, str(size))
            for kind, offsets in marks.items():
                run(action, *add, "-f", "qcow2", model, kind)
                writes = [f"--cmd=write -q {offset} 512" for offset in offsets]
                run(action, "qemu-io", "-f", "qcow2", *writes, model)
            add += ["-b", model, "-F", "qcow2"]
            run(action, *add, "--merge=seed", *self.arguments, name)
            run(action, *add, "--merge=ruler", "--disable", *self.arguments, bitmaps.ruler_of(name))

    def remove_bitmap(self, name: str) -> None:
        action = f"remove the bitmap {name} from {self.label}"
        run(action, "qemu-img", "bitmap", "--remove", *self.arguments, name)


def our_bitmaps(info: ImageInfo, owner: str | None = None) -> dict[str, str | None]:
    """Those of one owner or of all, each with what is wrong with it."""
    found: dict[str, str | None] = {}
    for bitmap in details_of(info).get("bitmaps", ()):
        name, flags = bitmap["name"], bitmap["flags"]
        if (its := bitmaps.owner_of(name)) and owner in (None, its):
            found[name] = None
            if ("auto" in flags) == bitmaps.is_ruler(name):
                found[name] = f"its bitmap was {'enabled' if 'auto' in flags else 'disabled'}"
            if "in-use" in flags:
                found[name] = "its bitmap is inconsistent, as the image was not closed cleanly"
    return found


def sound_bitmaps(info: ImageInfo, owner: str | None = None) -> list[str]:
    return [name for name, fault in our_bitmaps(info, owner).items() if fault is None]


def changes_since(volume: NbdVolume, chain: Sequence[ImageInfo], token: str) -> list[Extent]:
    name, _, seeded = bitmaps.check_token(token, chain)
    # Backups of a running machine start neither a seed nor a ruler.
    ruler, present = bitmaps.ruler_of(name) if seeded else None, our_bitmaps(chain[0])
    for each in filter(None, [name, ruler]):
        if fault := present.get(each, "the bitmap of the last backup is not in the image"):
            raise UntrackedError(fault)
    cluster_size = chain[0]["cluster-size"]
    return bitmaps.changes(volume, name, cluster_size=cluster_size, seeded=seeded, ruler=ruler)


def data_estimate(chain: Sequence[ImageInfo]) -> int | None:
    """None where a device is part of it, which has no such figure."""
    sizes: list[int] = [image.get("actual-size", 0) for image in chain]
    return sum(sizes) if all(sizes) else None

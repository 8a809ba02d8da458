"""`qcow2:`, `vmdk:` and `vhdx:`: image files that no machine is running on.

A backup of a qcow2 adds its new bitmap first, and then opens the image for reading. A write between
the two is both read and marked, so none can be missed. Older bitmaps go once it is committed.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from functools import partial

from blockhaul.runtime.errors import VolumeError
from blockhaul.volumes.backend import Backend
from blockhaul.volumes.base import Extent
from blockhaul.volumes.claims import claim_on_host
from blockhaul.volumes.file import file_identity
from blockhaul.volumes.nbd.volume import NbdVolume
from blockhaul.volumes.qemu import bitmaps
from blockhaul.volumes.qemu.bitmaps import ImageInfo
from blockhaul.volumes.qemu.image_file import (
    ALL_USERS,
    WRITERS,
    Image,
    changes_since,
    data_estimate,
    our_bitmaps,
    sound_bitmaps,
)
from blockhaul.volumes.qemu.image_target import open_image
from blockhaul.volumes.qemu.image_tools import ToolError, require_tools
from blockhaul.volumes.source import Capture, CapturedVolume, Request, Source, UntrackedError

_NO_BITMAP = "qemu"


class ImageSource(Source):
    is_file = True

    def __init__(self, locator: str) -> None:
        self._image = image = Image.parse(locator)
        self._key = image.key
        self.identity = file_identity(locator.partition(":")[2])
        require_tools()

    @contextlib.contextmanager
    def claim(self, request: Request) -> Iterator[None]:
        image = self._image
        with (
            claim_on_host(request.owner, image.label, self._key),
            image.turn(request.warn, request.sleep),
        ):
            self._refuse_if_running()
            yield

    @contextlib.contextmanager
    def capture(self, request: Request) -> Iterator[Capture]:
        image, owner = self._image, request.owner
        self._refuse_if_running()
        before = image.chain()
        surroundings = bitmaps.surroundings(before)
        is_tracked = owner is not None and image.format == "qcow2"
        new, obstacle = self._start_bitmap(owner, before) if owner and is_tracked else (None, "")
        usable = sound_bitmaps(before[0], owner) if is_tracked else []
        name = os.path.basename(image.label)
        is_committed = False

        def confirm() -> None:
            if bitmaps.surroundings(before) != surroundings:
                raise VolumeError(
                    f"a backing file of {image.label} changed while it was read; stop its writer, "
                    "and back up again"
                )

        try:
            with image.serve(["--read-only"], usable, request.sleep) as volume:
                chain = image.chain()  # only now can it no longer change
                if bitmaps.surroundings(chain) != surroundings:
                    raise VolumeError(f"{image.label} changed as it was opened; back it up again")
                volume.data_estimate = data_estimate(chain)
                captured = CapturedVolume(name, volume)
                if is_tracked:
                    token = _NO_BITMAP
                    if new and new in sound_bitmaps(chain[0]):
                        token = bitmaps.make_token(new, chain, seeded=True)
                    changes = partial(_changes, volume, chain, obstacle)
                    captured = CapturedVolume(name, volume, token=token, changes_since=changes)
                if obstacle and usable:
                    request.warn(f"the next backup will read all of {name}, because {obstacle}")
                yield Capture([captured], confirm=confirm)
                is_committed = True
        except ToolError as error:
            if not is_committed:
                raise
            request.warn(str(error))
        finally:
            if is_committed and is_tracked and not obstacle:
                self._tidy(list(our_bitmaps(before[0], owner)), request)
            elif new:
                self._tidy([new, bitmaps.ruler_of(new)], request)

    def untrack(self, owner: str | None, *, dry_run: bool = False) -> Sequence[str]:
        image = self._image
        with contextlib.ExitStack() as stack:
            stack.enter_context(claim_on_host(owner, image.label, self._key))
            self._refuse_if_running("use qmp: or libvirt: while it runs")
            names = list(our_bitmaps(image.chain()[0], owner))
            for other in {bitmaps.owner_of(name) for name in names} - {owner}:
                stack.enter_context(claim_on_host(other, image.label, self._key))
            if names and not dry_run and image.is_locked_by(ALL_USERS):
                raise VolumeError(f"{image.label} is being read by QEMU; try again after that")
            for name in [] if dry_run else names:
                image.remove_bitmap(name)
        return names

    def _refuse_if_running(self, step: str = "back it up with qmp: or libvirt:") -> None:
        if self._image.is_locked_by(WRITERS):
            raise VolumeError(
                f"{self._image.label} is open for writing in QEMU; shut that down, or {step}"
            )

    def _start_bitmap(self, owner: str, chain: Sequence[ImageInfo]) -> tuple[str | None, str]:
        """Its name, or else what keeps us from changing the image."""
        path, info = self._image.path, chain[0]
        if bitmaps.details_of(info).get("compat") != "1.1":
            return None, "qcow2 version 2 holds no bitmaps (see `qemu-img amend -o compat=1.1`)"
        if not (os.access(path, os.W_OK) and os.stat(path).st_mode & 0o222):  # also for root
            return None, "the image is read-only, so it cannot be given a bitmap"
        if not info["virtual-size"]:
            return None, "the image is empty"
        if not bitmaps.can_track(chain):
            return None, ""
        name = bitmaps.new_bitmap_name(owner)
        try:
            self._image.add_bitmap(name, info)
        except ToolError as error:
            with contextlib.suppress(ToolError):  # only its ruler may have failed
                self._image.remove_bitmap(name)
            return None, f"the image could not be given a bitmap ({error.words})"
        return name, ""

    def _tidy(self, names: Sequence[str], request: Request) -> None:
        for name in names:
            try:
                self._image.remove_bitmap(name)
            except ToolError as error:
                request.warn(
                    f"the bitmap {name} stays in {self._image.label} until the next backup: "
                    f"{error.words}"
                )


def _changes(
    volume: NbdVolume, chain: Sequence[ImageInfo], obstacle: str, token: str
) -> list[Extent]:
    if obstacle and token == _NO_BITMAP:
        raise UntrackedError(obstacle)
    return changes_since(volume, chain, token)


BACKEND = Backend(ImageSource, open_image)

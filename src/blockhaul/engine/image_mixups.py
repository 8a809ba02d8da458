"""Refusing a restore that would mistake an image file for the disk inside it, or the reverse.

Nothing is ever read as an image because of its first bytes. They only stop an overwrite.
"""

import contextlib
import os

from blockhaul.runtime.errors import VolumeError
from blockhaul.runtime.text import path_text
from blockhaul.volumes.base import Volume
from blockhaul.volumes.locator import Locator, image_path

_MAGICS = {b"QFI\xfb": "qcow2", b"KDMV": "vmdk", b"vhdx": "vhdx"}


def refuse_mixup(volume: Volume, target: Locator) -> None:
    inside = image_path(target)
    path, existing = inside or target, None
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb", buffering=0) as file:
                existing = _MAGICS.get(file.read(4))
    if existing is None:
        return
    start = bytearray(min(4, volume.size))
    volume.read_into(memoryview(start), 0)
    label, holds_image = path_text(path), bytes(start) in _MAGICS
    if inside and holds_image:
        raise VolumeError(
            f"the snapshot is of an image file, and not of the disk in one; restore it to {label} "
            f"without {existing}:, or to a new image"
        )
    if not (inside or holds_image):
        raise VolumeError(
            f"{label} is a {existing} image, and the snapshot is of a raw disk; restore it to "
            f"{existing}:{label}, or delete the file first"
        )

"""Recognises Velero's block volumes: a made-up directory that holds the device as one file."""

from blockhaul.importers.base import Node
from blockhaul.importers.kopia.directories import DirectoryEntry, read_directory, to_node
from blockhaul.importers.kopia.manifests import Manifest
from blockhaul.importers.kopia.objects import Objects
from blockhaul.importers.kopia.parsing import damaged

_SIZE_TAG = "bdev-source-size"


def find_device(objects: Objects, manifest: Manifest, root: DirectoryEntry) -> Node | None:
    """Sends no request for an ordinary snapshot."""
    tags = manifest.tags or {}
    # The mover that tracks changed blocks says who it is. The older one names both the
    # directory and the file after the device's path, which no real file can be called.
    is_tracked = (
        _SIZE_TAG in tags
        or tags.get("snapshot-uploader") == "velero-block"
        or (not root.name and manifest.description == "Block Uploader")
    )
    is_streamed = root.name.startswith("/") and root.name != "/"
    if root.type != "d" or not (is_tracked or is_streamed):
        return None
    entries = read_directory(objects, root.obj)
    if len(entries) != 1 or entries[0].type != "f":
        return None
    device = entries[0]
    if not is_tracked and device.name != root.name:
        return None
    size = tags.get(_SIZE_TAG, str(device.size))  # the file is padded to whole MiB
    if not (size.isdecimal() and len(size) < 20 and int(size) <= device.size):
        raise damaged(f"volume {device.name!r}", f"its tag {_SIZE_TAG} does not fit its data")
    return to_node(objects, device, int(size))

"""Making QEMU hold a disk still, and export it as it was.

    guest ─▶ filter ─▶ disk ◀─ backing ─ view (qcow2 in a scratch file) ─▶ NBD
               ├─ copies old data before each write ─▶ view
               └◀─ probe ─▶ NBD

A read of the probe fails once a copy has failed or the filter has gone. The data is read from the
view, because through the probe QEMU cannot tell holes in a backing chain, and some releases abort
on requests that overlap.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Sequence

from blockhaul.volumes.file import explained
from blockhaul.volumes.qemu.empty_qcow2 import write_empty_qcow2
from blockhaul.volumes.qemu.live_graph import Device, Disk, devices, run_of
from blockhaul.volumes.qemu.live_scratch import Scratch
from blockhaul.volumes.qemu.qmp import Json, Qmp, RefusedError


def hold(
    qmp: Qmp, run: str, disk: Disk, scratch: Scratch, file: int, bitmaps: Sequence[str]
) -> None:
    """Export `RUN-view` with a still copy of each of `bitmaps`, and `RUN-probe`."""
    view, probe, top = f"{run}-view", f"{run}-probe", f"{run}-filter"
    device = _sole_user(qmp, disk)
    below = device.chain[0] if device else disk.node
    with explained(f"write to {scratch.label}"):
        taken = write_empty_qcow2(file, disk.size)
        if device:
            os.ftruncate(file, taken + scratch.limit)
    with _passed(qmp, run, file) as filename:
        storage: Json = {"driver": "file", "filename": filename, "locking": "off"}
        if device:
            storage = {"driver": "raw", "size": taken + scratch.limit, "file": storage}
        options: Json = {"backing": below, "file": storage, "cache": {"no-flush": True}}
        qmp.call("blockdev-add", {"driver": "qcow2", "node-name": view, **options})
    if device:
        options = {"file": below, "target": view, "on-cbw-error": "break-snapshot"}
        options |= {"discard": "unmap", "read-only": False}
        qmp.call("blockdev-add", {"driver": "copy-before-write", "node-name": top, **options})
        qmp.call("qom-set", {"path": device.path, "property": "drive", "value": top})
        _pin(qmp, run, top, disk, scratch)
    else:
        # A job can put its filter anywhere, but that one fails the guest's write if a copy fails.
        top = f"{run}-copy"
        options = {"device": below, "target": view, "sync": "none", "filter-node-name": top}
        qmp.call("blockdev-backup", {"job-id": f"{run}-job", **options})
    qmp.call("blockdev-add", {"driver": "snapshot-access", "node-name": probe, "file": top})
    # Copied after the instant, so they may name too much and never too little.
    for name in bitmaps:
        empty = {"node": view, "name": name, "disabled": True}
        merge = {"node": view, "target": name, "bitmaps": [{"node": disk.node, "name": name}]}
        qmp.transaction([("block-dirty-bitmap-add", empty), ("block-dirty-bitmap-merge", merge)])
    qmp.call("block-export-add", {"type": "nbd", "id": view, "node-name": view, "bitmaps": bitmaps})
    qmp.call("block-export-add", {"type": "nbd", "id": probe, "node-name": probe})


def _pin(qmp: Qmp, run: str, top: str, disk: Disk, scratch: Scratch) -> None:
    """QEMU refuses to snapshot or mirror a node that backs another. An overlay on our filter would
    name that as its backing format, and could never be opened again."""
    with contextlib.ExitStack() as stack:
        with explained(f"write to {scratch.label}"):
            file = stack.enter_context(tempfile.TemporaryFile(dir=scratch.directory)).fileno()
            write_empty_qcow2(file, disk.size)
        filename = stack.enter_context(_passed(qmp, run, file))
        storage = {"driver": "file", "filename": filename, "locking": "off"}
        options = {"node-name": f"{run}-pin", "backing": top, "file": storage}
        qmp.call("blockdev-add", {"driver": "qcow2", **options})


def _sole_user(qmp: Qmp, disk: Disk) -> Device | None:
    """The device through which all writes reach the disk, if it can be pointed at a filter."""
    users = [device for device in devices(qmp) if device.chain[-1] == disk.node]
    if len(users) != 1 or not users[0].path or disk.info["ro"]:
        return None
    exported = {export["node-name"] for export in qmp.call("query-block-exports")}
    # Others' jobs have filters that QMP does not show, and that the device must not bypass.
    has_jobs = any(not run_of(job["device"]) for job in qmp.call("query-block-jobs"))
    is_plain = all(run_of(node, "filter") for node in users[0].chain[:-1])
    return users[0] if is_plain and not has_jobs and disk.node not in exported else None


@contextlib.contextmanager
def _passed(qmp: Qmp, run: str, file: int) -> Iterator[str]:
    """A name under which QEMU can open a file of ours, whoever it runs as."""
    try:
        number = qmp.call("add-fd", {"opaque": f"{run}-file"}, [file])["fdset-id"]
    except RefusedError as error:
        if not error.is_unknown_command:  # as it is to qemu-storage-daemon
            raise
        number = None
    if number is None:
        yield f"/proc/{os.getpid()}/fd/{file}"
        return
    try:
        yield f"/dev/fdset/{number}"
    finally:
        qmp.call("remove-fd", {"fdset-id": number})

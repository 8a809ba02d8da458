"""What a host's QEMU, Ceph and kernel report, and what a mover is ordered to do there."""

import json
import struct
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec

from blockhaul import Budget, Keep
from blockhaul.kubernetes import orders
from blockhaul.kubernetes.mover import tasks
from blockhaul.kubernetes.mover.move import Move
from blockhaul.runtime import machine
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.units import parse_zone
from blockhaul.volumes.libvirt.checkpoints import stored_bitmaps
from blockhaul.volumes.qemu import bitmaps, image_file, live, live_graph, live_sweep, live_view
from blockhaul.volumes.qemu.qmp import Qmp, RefusedError
from blockhaul.volumes.qemu.replies import checked_result, parse_chain
from blockhaul.volumes.rbd.claim import _acknowledgements
from tests.fuzz.registry import each_of, target
from tests.kubernetes.mover.rig import back_up, source_volume

BITMAP, RUN = f"blockhaul-{'a' * 16}-12", f"blockhaul-{'b' * 12}"
BASE = {"filename": "/base", "format": "vmdk", "virtual-size": MIB, "actual-size": 512}
BASE["format-specific"] = {"type": "vmdk", "data": {"extents": [{"filename": "/base-1"}]}}
TOP = {"filename": "/top", "format": "qcow2", "virtual-size": MIB, "cluster-size": 65536}
TOP["format-specific"] = {"data": {"compat": "1.1", "bitmaps": [{"name": BITMAP, "flags": []}]}}


def use_chain(chain):
    """The files that it names are not looked at."""
    with mock.patch.object(bitmaps, "_stamp", lambda path: (len(path.encode()),)):
        bitmaps.make_token(BITMAP, chain)
    stored_bitmaps(chain)
    image_file.data_estimate(chain)
    bitmaps.ruler_offsets(chain[0]["virtual-size"])
    if image_file.our_bitmaps(chain[0]):
        assert chain[0]["cluster-size"] > 0


@target(json.dumps([TOP | {"backing-filename": "/base"}, BASE]))
def qemu_img_info(data):
    use_chain(parse_chain(data, "the image"))


NODE = {"node-name": "top", "drv": "qcow2", "ro": False, "image": TOP | {"backing-image": BASE}}
NODE["dirty-bitmaps"] = [{"name": BITMAP, "busy": False, "recording": True, "persistent": True}]
FILTER = {"node-name": f"{RUN}-filter", "drv": "copy-before-write", "ro": True, "image": BASE}
RESULTS = {
    "query-named-block-nodes": [NODE, FILTER],
    "query-blockstats": [
        {"qdev": "/disk", "node-name": f"{RUN}-filter", "parent": {"node-name": "top"}}
    ],
    "query-block-exports": [{"id": "theirs", "type": "nbd", "node-name": "other"}],
    "query-jobs": [{"id": "theirs"}],
    "query-block-jobs": [{"device": f"{RUN}-job"}],
    "query-fdsets": [{"fdset-id": 1, "fds": [{"opaque": f"{RUN}-file"}]}],
    "query-status": {"status": "running"},
}


class Monitor(Qmp):
    """It answers the queries, takes every change, and has no object."""

    pid = 0

    def __init__(self, results):
        self._results = results

    def call(self, command, arguments=None, fds=()):
        if command == "qom-get":
            raise RefusedError(command, "DeviceNotFound", "there is none")
        return checked_result(command, self._results.get(command, {}))

    def until(self, what, is_done):
        is_done()


@target(json.dumps(RESULTS), rounds=40)
def qemu_queries(data):
    try:
        monitor = Monitor(dict(json.loads(data)))
    except (ValueError, TypeError, RecursionError):  # that is for the target `qmp`
        monitor = Monitor({})

    def use_disk():
        disk = live_graph.find_disk(monitor, "/disk", "the disk")
        live_graph.refuse_if_covered(monitor, disk, "the disk")
        use_chain(live_graph.image_chain(monitor, disk))
        live_view._sole_user(monitor, disk)
        live._remove_bitmaps(monitor, disk.node, bool)
        return disk.size, disk.can_store_bitmaps, [*map(live._fault, disk.bitmaps.values())]

    each_of(use_disk, lambda: live._status(monitor), lambda: live_sweep.sweep(monitor))


def acknowledgement(client, answer):
    return struct.pack("<QQI", client, 1, len(answer)) + answer


@target(b"\2\0\0\0" + acknowledgement(7, b"holding *") + acknowledgement(8, b"") + bytes(4))
def rados_notify(data):
    answers = _acknowledgements(data)
    assert len(answers) == int.from_bytes(data[:4], "little")


MOUNTS = """\
30 1 0:26 /pod /v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw
31 1 0:27 / /v\\0401 rw - cgroup cgroup rw,cpu,memory
"""
GROUP = {"cgroup": "3:cpu,memory:/a/b\n0::/pod/c\n", "mountinfo": MOUNTS}
GROUP |= {"cpu.max": "150000 100000\n", "memory.max": "536870912\n", "memory.high": "max\n"}
GROUP_V1 = {"cpu.max": "", "cpu.cfs_quota_us": "50000\n", "cpu.cfs_period_us": "100000\n"}
GROUP_V1 |= {"memory.limit_in_bytes": "9223372036854771712\n"}
FILES = list(GROUP | GROUP_V1)


@target(*("\f".join(each.values()) for each in (GROUP, GROUP | GROUP_V1)), rounds=40)
def cgroup_files(data):
    """Every group has the same files. Whatever they hold, a job gets a budget."""
    files = dict(zip(FILES, data.split(b"\f"), strict=False))
    files["cgroup"] = files["cgroup"][:512]  # memory goes with the square of a group's depth
    with (
        mock.patch.object(Path, "read_bytes", lambda path: files.get(path.name, b"")),
        mock.patch.object(machine, "_groups", machine._groups.__wrapped__),
    ):
        assert 0 < machine.available_cpus() <= machine.core_count()
        assert Budget().workers > 0


def order_seeds():
    service = orders.MetadataService(address="csi:1", audience="a", ca_cert="")
    volume = orders.TargetVolume(member="disk", mode="Block", path="/volumes/0")
    for task in (
        back_up(source_volume("/volumes/0", tracker=service)),
        orders.Restore(snapshot="ab", volumes=[volume]),
        orders.Forget(tag="a", keep=Keep(last=1, within=1.5), zone="Europe/Oslo"),
    ):
        resources = orders.Resources(cpus=0.5, memory=512 * MIB, upload=MIB, download=MIB)
        order = orders.Order(repository=orders.Location(url="b"), resources=resources, task=task)
        yield msgspec.json.encode({"spec": {"order": order}, "status": {"result": None}})


@target(order_seeds, rounds=40)
def mover_order(data):
    if order := Move.order(SimpleNamespace(_path="", _insist=lambda *_: data)):
        assert tasks.budget_for(order.resources).workers > 0
        parse_zone(getattr(order.task, "zone", "UTC"))

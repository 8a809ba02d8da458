"""What QEMU, libvirt, LVM and a CSI driver say, and the tokens that we keep about them."""

import contextlib
import json
from unittest import mock

from google.protobuf.message import DecodeError

from blockhaul import UntrackedError
from blockhaul.kubernetes.mover import csi, csi_messages
from blockhaul.kubernetes.mover.marks import Marks
from blockhaul.kubernetes.mover.rbd import _Handle
from blockhaul.volumes.libvirt.description import describe
from blockhaul.volumes.libvirt.virsh import Domain
from blockhaul.volumes.lvm import thin
from blockhaul.volumes.lvm.inventory import Group, parse_report
from blockhaul.volumes.lvm.mappings import parse_delta, parse_dump
from blockhaul.volumes.lvm.snapshots import kept_for
from blockhaul.volumes.qemu import bitmaps
from blockhaul.volumes.qemu.qmp import Qmp, RefusedError
from blockhaul.volumes.rbd import tokens
from tests.fuzz.peers import Peer
from tests.fuzz.registry import target, typed
from tests.sources.lvm.samples import CHUNK, DELTA, DUMP, row

QMP = [
    {"QMP": {"version": {"qemu": {"micro": 0, "minor": 2, "major": 8}}, "capabilities": ["oob"]}},
    {"return": {}, "id": 1},
    {"event": "JOB_STATUS_CHANGE", "data": {"status": "created", "id": "a"}},
    {"id": 2, "error": {"class": "GenericError", "desc": "no"}},
    {"return": [], "id": 3},
]


@target("".join(json.dumps(each) + "\r\n" for each in QMP), rounds=100)
def qmp(data):
    monitor = Qmp(Peer(data), "the monitor")
    monitor.greet(float("inf"), lambda seconds: None)
    with contextlib.suppress(RefusedError):
        monitor.call("block-dirty-bitmap-remove")
    monitor.call("query-jobs")


DOMAIN = """<domain type="kvm" id="1"><name>vm</name>
<seclabel type="dynamic" model="dac"><label>+107:+107</label></seclabel><devices>
<disk type="file" device="disk"><driver name="qemu" type="qcow2"/><source file="/vm/top"/>
<backingStore type="file"><source file="/vm/base"/></backingStore><target dev="vda"/></disk>
<disk type="volume" device="disk"><source pool="p" volume="v"/><target dev="vdb"/></disk>
<disk type="file" device="cdrom"><target dev="sda"/><readonly/></disk>
<channel type="unix"><target name="org.qemu.guest_agent.0" state="connected"/></channel>
</devices></domain>"""


@target(DOMAIN, '<?xml version="1.0" encoding="UTF-8"?>' + DOMAIN)
def libvirt_domain(data):
    class Said(Domain):
        def run(self, *_):
            return typed(data)

    with mock.patch("blockhaul.volumes.libvirt.description.virsh", return_value="/vm/v\n"):
        found = describe(Said("vm", "", ""))
    return found.has_agent, found.qemu_user


def check_map(found):
    for ranges in found.mapped, found.changed:
        extents = list(ranges.within(0, 1 << 64))
        assert sum(extent.length for extent in extents) == ranges.total
        assert extents == sorted(extents)


@target(DUMP, '<?xml version="1.0" encoding="UTF-8"?>' + DUMP, rounds=60)
def thin_dump(data):
    check_map(parse_dump([data[:99], data[99:]], "3", CHUNK))


@target(DELTA, rounds=60)
def thin_delta(data):
    check_map(parse_delta([data], "2", "3", CHUNK))


POOL = row("pool", segtype="thin-pool", pool_lv="", data_percent="1.50", metadata_percent="10.00")
KEPT = row(f"blockhaul-{'a' * 16}-{'b' * 12}", origin="a", lv_tags="blockhaul.of=a")


@target(json.dumps({"report": [{"lv": [row("a"), POOL, KEPT]}]}), rounds=60)
def lvm_report(data):
    group = Group("vg", parse_report(data.decode(errors="replace")))
    kept_for(group, "a")
    for lv in group.thin("a"), group.pool_of(group.thin("a")):
        _ = lv.is_read_only, lv.is_open, lv.zeroes_new_chunks, lv.fullness, lv.device


@target(
    "rbd 0a1b/2/ab12 7 4096 3",
    "lvm1:volume:snapshot:3:4194304:",
    f"qemu blockhaul-{'a' * 16}-12 abcd seeded",
    rounds=100,
)
def change_token(data):
    bitmaps.parse_token(text := data.decode(errors="replace"))
    for kind in tokens.Token, thin.Token:
        if token := kind.parse(text):
            assert kind.parse(str(token)) == token


@target("0001-0004-ceph-0000000000000002-6f0b7c52-3d0e-4b8a-9a57-1c2e8d5b40f1", rounds=100)
def csi_handle(data):
    assert _Handle.parse(data.decode(errors="replace")).pool_id < 1 << 63


def csi_seeds():
    ranges = [{"byte_offset": at, "size_bytes": 4096} for at in (0, 8192, 61440)]
    reply = csi_messages.Reply(
        block_metadata_type=1, volume_capacity_bytes=65536, block_metadata=ranges
    )
    later = csi_messages.Reply(block_metadata_type=1, volume_capacity_bytes=65536)
    return [reply.SerializeToString() + b"\0\0\0" + later.SerializeToString()]


@target(csi_seeds, rounds=100)
def csi_stream(data):
    """Every range that is accepted is marked."""
    try:
        replies = [csi_messages.Reply.FromString(each) for each in data.split(b"\0\0\0")]
    except DecodeError as error:  # gRPC makes a status of it
        raise UntrackedError(str(error)) from None
    csi._Ranges(marks := Marks(1 << 17, 4096)).take(replies)
    for each in (each for reply in replies for each in reply.block_metadata):
        assert not list(marks.unmarked(each.byte_offset, each.size_bytes))

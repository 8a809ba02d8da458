"""Harm that the soak must notice, to show that its checks can fail."""

import subprocess

from benchmarks.soak.guests import Guest
from benchmarks.soak.lab import PREFIX, Lab
from benchmarks.soak.model import SIZE, Change
from blockhaul.volumes.qemu.qmp import session
from tests.support.gateway import BUCKET


def damage_a_pack(lab: Lab, guests: list[Guest]) -> None:
    client = lab.minio.client()
    packs = client.list_objects_v2(Bucket=BUCKET, Prefix=f"{PREFIX}/data/")["Contents"]
    key = max(packs, key=lambda each: each["Size"])["Key"]
    content = bytearray(client.get_object(Bucket=BUCKET, Key=key)["Body"].read())
    content[len(content) // 2] ^= 1
    client.put_object(Bucket=BUCKET, Key=key, Body=bytes(content))


def make_the_model_wrong(lab: Lab, guests: list[Guest]) -> None:
    guests[0].model.change([Change(SIZE - 1, b"!")], lambda changes: True)


def leave_things(lab: Lab, guests: list[Guest]) -> None:
    lab.ceph.call(guests[0].image, "create_snap", "left")
    with session(str(guests[1].qemu.socket)) as monitor:  # the other one is its writer's
        monitor.call("block-dirty-bitmap-add", {"node": "disk", "name": "blockhaul-left"})
    (lab.temporary / "left").touch()
    process = subprocess.Popen(["sleep", "infinity"], env=lab.environment())
    lab.stack.enter_context(process)
    lab.stack.callback(process.kill)


SABOTAGE = {"pack": damage_a_pack, "model": make_the_model_wrong, "leaks": leave_things}

"""Every operation, through the REST API of the real services."""

import base64
import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.cinder import file_content
from tests.support.cinder_api import wait_for
from tests.support.volumes import noise

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cinder"), pytest.mark.timeout(900)]

MIB, GIB = 1 << 20, 1 << 30


def summary(cinder, backup):
    """The MiB that were read, and whether changes were tracked."""
    pattern = rf"backup {backup}: read ([\d.]+) (\w+) .* change tracking: (.*)"
    read, unit, tracking = re.search(pattern, cinder.log()).groups()
    return float(read) * {"B": 0, "KiB": 1 / 1024, "MiB": 1, "GiB": 1024}[unit], tracking


def assert_tracked(cinder, backup, changed):
    read, tracking = summary(cinder, backup)
    assert tracking == "used"
    assert changed <= read <= changed + 2  # some blocks are read to check the diff


def test_an_available_volume_is_tracked_restored_and_deleted(cloud, cinder, api):
    used = api.start("volume", size=2)
    volume = api.volume(name="Datenbank ✓", metadata={"role": "db"})
    api.act("volume", volume, "os-set_image_metadata", metadata={"os_type": "linux"})
    cinder.write(volume, 4 * MIB, noise(24 * MIB, 1))
    cinder.write(volume, GIB - 100, noise(100, 2))
    first = api.backup(volume, name="first")
    assert summary(cinder, first)[0] < 30  # the holes are skipped
    assert re.search(f'createprogress.*{first}.*"backup_percent": 100', cinder.log())

    cinder.write(volume, 8 * MIB, noise(MIB, 3))
    cinder.ceph.call(f"rbd/volume-{volume}", "discard", 16 * MIB, 12 * MIB)
    second = api.backup(volume)  # a full one, as far as the user has asked
    assert_tracked(cinder, second, 1)
    assert cinder.rbd_snapshots(volume) == [f"backup.{second}.snap.blockhaul"]
    size, blocks = cinder.content(volume)

    before = cloud.stored(api)
    api.delete("backup", first)
    wait_for("the prune", lambda: cloud.stored(api) < before - 10 * MIB)
    new = api.restore(second)
    assert cinder.content(new) == (size, blocks)
    shown = api.show("volume", new)
    assert (shown["name"], shown["metadata"]["role"]) == ("Datenbank ✓", "db")
    assert (shown["volume_image_metadata"], shown["bootable"]) == ({"os_type": "linux"}, "true")

    api.expect("volume", used)
    for offset in (0, 7 * MIB, 20 * MIB, GIB - MIB, 2 * GIB - 2 * MIB):
        cinder.write(used, offset, b"\xff" * 2 * MIB)
    assert cinder.content(api.restore(second, used)) == (2 * GIB, blocks)

    api.delete("backup", second)
    assert cinder.rbd_snapshots(volume) == []
    cloud.wait_until_empty(api)


def test_snapshots_and_in_use_volumes_are_tracked_and_the_volume_can_go(cinder, api):
    volume, target = api.volume(), api.start("volume", size=1)
    api.attach(volume)
    cinder.ceph.call(f"rbd/volume-{volume}", "hold")  # with the exclusive lock, as a guest has it
    cinder.write(volume, 0, noise(24 * MIB, 1))
    snapshot = api.create("snapshot", volume_id=volume, force=True)
    at_the_snapshot = cinder.content(volume)
    cinder.write(volume, 4 * MIB, noise(MIB, 2))  # before the base is taken, so no diff has it
    of_snapshot = api.backup(volume, snapshot_id=snapshot)
    api.delete("snapshot", snapshot)

    cinder.write(volume, 12 * MIB, noise(MIB, 3))
    in_use = api.backup(volume, force=True, incremental=True)
    assert_tracked(cinder, in_use, 2)
    cinder.write(volume, 20 * MIB, noise(MIB, 4))
    again = api.backup(volume, force=True)
    assert_tracked(cinder, again, 1)
    assert cinder.content(api.restore(of_snapshot, target)) == at_the_snapshot
    assert cinder.content(api.restore(again, target)) == cinder.content(volume)

    only_the_base = [f"backup.{again}.snap.blockhaul"]
    wait_for("the clone's snapshot to go", lambda: cinder.rbd_snapshots(volume) == only_the_base)
    cinder.ceph.call(f"rbd/volume-{volume}", "release")
    api.detach(volume)
    api.delete("volume", volume)
    assert volume not in cinder.ceph.rbd("ls") + cinder.ceph.rbd("trash", "ls")


@pytest.mark.skipif(os.geteuid() != 0, reason="Cinder's NFS driver would call sudo")
def test_a_file_is_read_in_full_and_deduped(cloud, cinder, api):
    larger, volume = api.start("volume", size=2, volume_type="file"), api.volume(kind="file")
    cinder.write(volume, 3 * MIB, noise(8 * MIB, 1))
    api.backup(volume)
    cinder.write(volume, 5 * MIB, noise(MIB, 2))
    second = api.backup(volume, incremental=True)
    assert summary(cinder, second) == (8, "the source does not track changes")
    assert cloud.stored(api) < 10 * MIB

    api.expect("volume", larger)
    cinder.write(larger, 0, b"\xff" * 20 * MIB)
    assert cinder.content(api.restore(second, larger)) == (2 * GIB, cinder.content(volume)[1])
    on_rbd = api.volume(backup_id=second)
    assert cinder.content(on_rbd) == cinder.content(volume)


def test_an_encrypted_volume_comes_back_with_its_key_and_only_to_its_type(cinder, api):
    kind = {"name": "luks", "extra_specs": {"volume_backend_name": "rbd"}}
    kind = api.call("POST", "types", {"volume_type": kind})["volume_type"]["id"]
    cipher = {"provider": "luks", "cipher": "aes-xts-plain64", "key_size": 256}
    encryption = {"encryption": {**cipher, "control_location": "front-end"}}
    api.call("POST", f"types/{kind}/encryption", encryption)
    volume, restored = (api.start("volume", size=1, volume_type=kind) for _ in range(2))
    plain = api.volume()
    api.expect("volume", volume)
    cinder.write(volume, GIB, noise(MIB, 1))  # its header makes it longer than Cinder says
    backup = api.backup(volume)

    api.expect("volume", restored)
    key = "select encryption_key_id from volumes where id = %s"
    cinder.sql("update volumes set encryption_key_id = null where id = %s", restored)
    assert cinder.content(api.restore(backup, restored)) == cinder.content(volume)
    assert cinder.sql(key, restored) == cinder.sql(key, volume) != ((None,),)

    cinder.write(plain, 0, b"precious")
    before = cinder.content(plain)
    api.expect("volume", api.start_restore(backup, plain), "error_restoring")
    assert f"restore it to one of the volume type {kind}" in cinder.log()
    assert cinder.content(plain) == before


def test_a_backup_outlives_the_database(cloud, cinder, api, minio, monkeypatch, tmp_path):
    volume = api.volume(name="web")
    cinder.write(volume, MIB, noise(3 * MIB, 1))
    backup, expected = api.backup(volume, name="nightly", container="mine"), cinder.content(volume)
    record = api.call("GET", f"backups/{backup}/export_record")["backup-record"]
    cinder.sql("delete from backups where id = %s", backup)

    minio.configure(monkeypatch)
    location = f"s3://{cloud.bucket}/blockhaul/projects/{api.project}"
    command = [sys.executable, "-m", "blockhaul", "-r", location, "--key-file", cinder.key_file]
    (found,) = json.loads(subprocess.check_output([*command, "snapshots", "--json"]))
    assert found["name"] == f"cinder:{volume}/{backup}"
    assert found["tags"] == [f"project:{api.project}", "name:nightly"]
    subprocess.run([*command, "restore", found["name"], f"{tmp_path}/out/"], check=True)
    assert file_content(tmp_path / "out" / volume) == expected
    metadata = json.loads((tmp_path / "out/cinder-metadata.json").read_text())
    assert metadata["volume-base-metadata"]["display_name"] == "web"

    text = base64.b64decode(record["backup_url"]).decode()
    assert cinder.key_file.read_text().strip() not in text
    elsewhere = text.replace(found["snapshot"], "0" * 32)
    wrong = {**record, "backup_url": base64.b64encode(elsewhere.encode()).decode()}
    other = cinder.api("the-new-owner")
    other.call("POST", "backups/import_record", {"backup-record": wrong})
    assert "has no snapshot 0000" in other.expect("backup", backup, "error")["fail_reason"]
    other.delete("backup", backup)
    other.call("POST", "backups/import_record", {"backup-record": record})
    assert other.expect("backup", backup)["container"] == "mine"
    assert cinder.content(other.restore(backup)) == expected

"""What Cinder's own drivers wrote before the switch."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cinder import BLOCKHAUL, CEPH_DRIVER

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cinder"), pytest.mark.timeout(900)]


def old_data(cloud, chain):
    names = [*cloud.objects("volume_"), *cloud.cinder.ceph.call("backups/", "list")]
    return [name for name in names if chain.volume in name]


@pytest.mark.parametrize("driver", ["s3", "ceph"])
def test_they_are_restored_and_deleted_with_no_migration(cloud, cinder, driver):
    api, chain = cinder.api(f"old-{driver}"), cloud.old[driver][0]
    full, incremental = chain.backups
    if driver == "s3":  # importing a record overwrites the name of its driver
        record = api.call("GET", f"backups/{incremental}/export_record")
        cinder.sql("delete from backups where id = %s", incremental)
        api.call("POST", "backups/import_record", record)
        api.expect("backup", incremental)
    restored = api.restore(incremental)
    assert cinder.content(restored)[1] == chain.contents[1]
    assert api.show("volume", restored)["metadata"]["from"] == driver

    ours = api.backup(chain.volume, incremental=True)  # Cinder gives it the old one as its parent
    assert old_data(cloud, chain)
    for backup in (ours, incremental, full):
        api.delete("backup", backup)
    assert not old_data(cloud, chain)


def test_a_backup_with_no_image_is_deleted_without_that_of_a_snapshots_backup(cinder, api):
    volume, snapshot, whole, failed = (str(uuid.uuid4()) for _ in range(4))
    image = f"volume-{volume}.backup.base"
    cinder.ceph.call("backups/", "create", image, 1 << 20)
    for backup, status in ((whole, "available"), (failed, "error")):  # as the Ceph driver has them
        cinder.sql(
            "insert into backups set id = %s, status = %s, volume_id = %s, snapshot_id = %s, "
            "project_id = %s, service = %s, user_id = 'admin', host = 'rig', size = 1, "
            "availability_zone = 'nova', container = 'backups', created_at = now(), deleted = 0",
            *(backup, status, volume, snapshot, api.project, CEPH_DRIVER),
        )
    api.delete("backup", failed)
    assert image in cinder.ceph.call("backups/", "list")
    api.delete("backup", whole)
    assert image not in cinder.ceph.call("backups/", "list")


def test_the_migration_moves_them_and_deletes_the_old_data(cloud, cinder):
    chains = {driver: chains[1] for driver, chains in cloud.old.items()}
    (s3_full, s3_child), (ceph_full, ceph_child) = (each.backups for each in chains.values())

    def migrate(*arguments):
        return cinder.run("blockhaul.cinder.command", "migrate", *arguments)

    with ThreadPoolExecutor() as threads, cloud.holding("PUT") as wait_for_a_request:
        overtaken = threads.submit(migrate, s3_full, ceph_child)
        wait_for_a_request()
        cloud.proxy.hook = None
        assert f"moved {ceph_child}" in migrate(ceph_child).stdout
    assert overtaken.result().returncode == 1
    assert f"{s3_full}: backup {s3_child} builds on it" in overtaken.result().stderr
    assert f"{ceph_child}: it was restored, deleted or moved meanwhile" in overtaken.result().stderr
    listed = migrate("--dry-run").stdout
    assert listed.index(s3_child) < listed.index(s3_full)
    assert (ceph_full in listed, ceph_child in listed) == (True, False)
    rest = migrate(s3_full, s3_child, ceph_full, ceph_child)
    assert (rest.returncode, rest.stdout.splitlines()[-1]) == (0, "moved 3 backups; 0 failed")

    restores = []
    for driver, chain in chains.items():
        assert not old_data(cloud, chain)
        query = "select distinct service from backups where volume_id = %s"
        assert cinder.sql(query, chain.volume) == ((BLOCKHAUL,),)
        api = cinder.api(f"old-{driver}")
        for backup, blocks in zip(chain.backups, chain.contents, strict=True):
            restores.append((driver, api, api.start("volume", size=1, backup_id=backup), blocks))
    for driver, api, volume, blocks in restores:
        assert api.expect("volume", volume)["metadata"]["from"] == driver
        assert cinder.content(volume)[1] == blocks

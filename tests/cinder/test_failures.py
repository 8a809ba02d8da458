"""Aborts and faults. Each strikes while the store holds a request back, so it is never too late."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.cinder_api import wait_for
from tests.support.s3_proxy import DROP
from tests.support.volumes import noise

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cinder"), pytest.mark.timeout(900)]

MIB = 1 << 20


@pytest.fixture
def volume(cinder, api):
    volume = api.volume()
    cinder.write(volume, 0, noise(12 * MIB, 1))
    return volume


def test_an_abort_leaves_nothing_and_a_restore_can_be_cancelled(cloud, cinder, api, volume):
    with cloud.holding("PUT", after=1) as wait_for_a_request:
        aborted = api.start("backup", volume_id=volume)
        wait_for_a_request()
        progress = rf'createprogress.*{aborted}.*"backup_percent": \d\d?\b'
        wait_for("news of its progress", lambda: re.search(progress, cinder.log()))
        beats = cinder.heartbeats()
        api.act("backup", aborted, "os-force_delete")
        api.expect("backup", aborted, "gone")
        wait_for("a heartbeat", lambda: cinder.heartbeats() > beats)
    api.expect("volume", volume)
    assert f"Create backup aborted. backup: {aborted}" in cinder.log()
    assert cinder.rbd_snapshots(volume) == []
    cloud.wait_until_empty(api)

    backup = api.backup(volume)
    cinder.write(volume, 0, noise(MIB, 2))
    with cloud.holding("GET") as wait_for_a_request:
        api.start_restore(backup, volume)
        wait_for_a_request()
        api.act("backup", backup, "os-reset_status", status="available")
        wait_for(
            "the driver to notice", lambda: f"stopping the restore of {backup}" in cinder.log()
        )
    api.expect("volume", volume, "error")
    wait_for("the end", lambda: f"Canceled restoring backup {backup}" in cinder.log())


def test_an_aborted_backup_whose_delete_fails_is_not_called_available(cloud, cinder, api, volume):
    is_noticed = threading.Event()
    with cloud.holding("PUT") as wait_for_a_request:
        backup = api.start("backup", volume_id=volume)
        wait_for_a_request()
        cloud.proxy.hook = lambda _: is_noticed.wait(120) and DROP
        api.act("backup", backup, "os-force_delete")
        wait_for("the driver to notice", lambda: f"stopping backup {backup}" in cinder.log())
        is_noticed.set()
        wait_for(
            "the end", lambda: re.search(rf"Create backup \w+. backup: {backup}", cinder.log())
        )
        api.expect("backup", backup, "error")


def test_an_outage_is_named_and_a_delete_clears_what_it_left(cloud, cinder, api, volume):
    packs = []

    def fail_after_one_pack(request):
        packs.extend([request] * ("/data/" in request.path and request.method == "PUT"))
        return DROP if packs and request is not packs[0] else None

    cloud.proxy.hook = fail_after_one_pack
    backup = api.start("backup", volume_id=volume)
    reason = api.expect("backup", backup, "error")["fail_reason"]
    assert "gave up after" in reason
    assert cloud.proxy.endpoint.removeprefix("http://") in reason
    assert cinder.rbd_snapshots(volume) == []

    cloud.proxy.hook = None
    assert cloud.stored(api) > 0
    api.delete("backup", backup)
    cloud.wait_until_empty(api)


def test_a_killed_child_is_named_and_a_delete_clears_what_it_left(cloud, cinder, api, volume):
    with cloud.holding("PUT", after=1) as wait_for_a_request:
        backup = api.start("backup", volume_id=volume)
        wait_for_a_request()
        wait_for("a pack", lambda: cloud.stored(api))
        os.kill(cinder.engine_pid(), signal.SIGKILL)
        assert "killed by SIGKILL" in api.expect("backup", backup, "error")["fail_reason"]
    api.expect("volume", volume)
    assert cinder.rbd_snapshots(volume) == []
    api.delete("backup", backup)
    cloud.wait_until_empty(api)


def test_after_a_restart_the_next_backup_clears_what_was_left(cloud, cinder, api, volume):
    """The service comes back with native threads, so the later tests run on those.

    Its first set-up check fails, and it must recover by itself. So must a delete that Cinder
    resumes meanwhile.
    """
    doomed = api.backup(api.volume())
    cinder.sql("update backups set status = 'deleting' where id = %s", doomed)
    with cloud.holding("PUT", after=1) as wait_for_a_request, ThreadPoolExecutor() as threads:
        interrupted = api.start("backup", volume_id=volume)
        wait_for_a_request()
        wait_for("a pack", lambda: cloud.stored(api))
        child = psutil.Process(cinder.engine_pid())
        away = cinder.key_file.rename(cinder.folder / "key")
        try:
            restart = threads.submit(cloud.switch, native_threads=True)
            wait_for("a failed check", lambda: "repeated: there is no key file" in cinder.log())
            api.expect("backup", doomed, "error_deleting")
        finally:
            away.rename(cinder.key_file)
        restart.result()
        wait_for(
            "the old child to end", lambda: not child.is_running() or child.status() == "zombie"
        )
    wait_for("the delete", lambda: f"backup {doomed} deleted" in cinder.log())
    assert "manager restart" in api.expect("backup", interrupted, "error")["fail_reason"]
    assert cinder.rbd_snapshots(volume) == [f"backup.{interrupted}.snap.blockhaul"]

    cinder.ceph.call(f"rbd/volume-{volume}", "discard", 0, 12 * MIB)
    cinder.write(volume, 0, noise(MIB, 2))
    backup, expected = api.backup(volume), cinder.content(volume)
    assert cinder.rbd_snapshots(volume) == [f"backup.{backup}.snap.blockhaul"]
    wait_for("the prune", lambda: cloud.stored(api) < 2 * MIB)
    cinder.write(volume, 0, noise(2 * MIB, 3))
    assert cinder.content(api.restore(backup, volume)) == expected

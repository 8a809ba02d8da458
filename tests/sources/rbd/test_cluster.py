"""Reaching a cluster: settings, rights, silence, patterns, and claims between hosts."""

import contextlib
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockhaul import BusyError, CancelledError, Request, VolumeError, open_source
from blockhaul.runtime.buffers import MIB
from blockhaul.volumes.locator import find_sources, source_sizes
from blockhaul.volumes.rbd import claim
from tests.sources.contract import _KILLED_AT_COMMIT, Mirrored, tracking
from tests.sources.rbd.disks import RbdDisk
from tests.support.volumes import noise

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ceph")]

OURS, THEIRS = Request("a" * 16, pytest.fail), Request("b" * 16, pytest.fail)

_KILLED_WITH_THE_LOCK = """
import os, sys
from blockhaul.cli.main import main
from blockhaul.volumes.rbd.image import Image
create = Image.create_snapshot
def die(*arguments):
    create(*arguments)
    os.kill(os.getpid(), 9)
Image.create_snapshot = die
main(sys.argv[1:])
"""


@pytest.fixture
def many_hosts(monkeypatch):
    """Only the cluster can tell two runs of each other."""
    monkeypatch.setattr(
        "blockhaul.volumes.rbd.source.claim_on_host", lambda *_: contextlib.nullcontext()
    )


@pytest.fixture
def configure(ceph, tmp_path, monkeypatch):
    """Not by CEPH_ARGS, whose options librados reads once in a process."""

    def add(line):
        (tmp_path / "ceph.conf").write_text(f"{ceph.conf.read_text()}\n[client]\n{line}\n")
        monkeypatch.setenv("CEPH_CONF", str(tmp_path / "ceph.conf"))

    return add


@pytest.fixture
def become(ceph, tmp_path, monkeypatch, configure):
    def user(rights):
        name = f"user-{tmp_path.name}"
        caps = ["mon", "profile rbd", "osd", rights]
        key = ceph.ask_monitor("auth get-or-create", entity=f"client.{name}", caps=caps)
        (tmp_path / "keyring").write_text(key)
        configure(f"keyring = {tmp_path}/keyring")
        monkeypatch.setenv("CEPH_ARGS", f"--id {name}")

    return user


@pytest.mark.parametrize(
    ("locator", "message"),
    [
        ("rbd:absent/disk", "there is no pool absent"),
        ("rbd:rbd/absent/disk", "there is no namespace rbd/absent"),
        ("rbd:rbd/absent", "there is no image rbd:rbd/absent"),
        ("{}@absent", "has no snapshot absent"),
    ],
)
def test_what_is_missing_is_named(site, disk, locator, message):
    with pytest.raises(VolumeError, match=message):
        site.repo.backup(locator.format(disk.locator))


def test_a_user_confined_to_a_namespace_backs_up_and_restores(site, ceph, namespace, become, disk):
    volume = Mirrored(RbdDisk(ceph, namespace).create())
    volume.write(noise(MIB), MIB)
    become(f"profile rbd pool=rbd namespace={namespace.partition('/')[2]}")
    site.backup(volume)
    result = site.backup(volume)
    assert (tracking(result), result.warnings) == ("used", ())
    site.repo.restore(result.snapshot, f"rbd:{namespace}/copy")
    assert RbdDisk(ceph, namespace, "copy").read(MIB, MIB) == noise(MIB)
    with pytest.raises(VolumeError, match="key and capabilities"):
        site.repo.backup(disk.locator)


def test_a_user_who_may_only_read_backs_up_a_snapshot_and_compares(site, volume, become):
    disk = volume.disk
    disk.call("create_snap", "s")
    become("profile rbd-read-only pool=rbd")
    with pytest.raises(VolumeError, match="key and capabilities"):
        site.repo.backup(disk.locator)
    result = site.repo.backup(f"{disk.locator}@s")
    assert "may only read" in result.warnings[0]
    assert site.repo.verify(result.snapshot, against=disk.locator).ok


def test_a_wrong_key_is_named_and_not_repeated(site, ceph, disk, monkeypatch):
    key = ceph.run("ceph-authtool", "--gen-print-key").strip()
    monkeypatch.setenv("CEPH_ARGS", f"--key={key}")
    done = site.command("backup", disk.locator)
    assert (done.returncode, key in done.stderr) == (1, False)
    assert "as client.admin" in done.stderr
    assert "key and capabilities" in done.stderr


def test_a_silent_monitor_ends_in_a_time_out(site, ceph, disk, configure):
    configure("client_mount_timeout = 1")
    with ceph.stalled("mon"), pytest.raises(VolumeError, match="no monitor answers"):
        site.repo.backup(disk.locator)


def test_waiting_for_a_silent_cluster_can_be_cancelled(ceph, disk):
    def cancelled(_):
        raise CancelledError("stopped")

    request = Request(OURS.owner, pytest.fail, sleep=cancelled)
    with ceph.stalled("mon"), pytest.raises(CancelledError):
        open_source(disk.locator).claim(request).__enter__()


def test_an_osd_that_falls_silent_fails_the_backup_and_the_next_is_right(
    site, ceph, volume, configure
):
    configure("rados_osd_op_timeout = 2")
    with contextlib.ExitStack() as stack:
        site.store.once(
            "after", "put", "leases/", lambda _: stack.enter_context(ceph.stalled("osd"))
        )
        with pytest.raises(VolumeError, match="does not answer"):
            site.repo.backup(volume.disk.locator)
    configure("")
    site.backup(volume)
    assert len(volume.disk.leftovers()) == 1


def test_a_pattern_finds_images_in_a_pool_or_in_namespaces(site, ceph, namespace):
    ceph.call("rbd/", "namespace_create", namespace.partition("/")[2] + "x")
    paths = [("rbd", "vm-0"), (namespace, "vm-1"), (namespace, "db"), (f"{namespace}x", "vm-2")]
    top, first, other, second = (RbdDisk(ceph, *path).create(MIB).locator for path in paths)
    assert find_sources("rbd:rbd/vm-*") == [top]
    assert find_sources("rbd:rbd/*/vm-?@s") == [f"{first}@s", f"{second}@s"]
    missing = [f"{top}x", f"{top}@none", "rbd:no-pool/a", "/a/file"]
    assert dict(source_sizes([*missing, top, first])) == {top: MIB, first: MIB}
    done = site.command("backup", "--each", f"rbd:{namespace}/*", "--jobs", "2")
    assert done.returncode == 0, done.stderr
    listed = json.loads(site.command("snapshots", "--json").stdout)
    assert sorted(snapshot["name"] for snapshot in listed) == [other, first]


def test_a_claim_holds_across_hosts_for_its_owner_alone(disk, many_hosts):
    with open_source(disk.locator).claim(OURS), open_source(disk.locator).claim(THEIRS):
        for locator in (disk.locator, f"{disk.locator}@s"):
            with pytest.raises(BusyError):
                open_source(locator).claim(OURS).__enter__()
        for owner in (OURS.owner, None):
            with pytest.raises(BusyError):
                open_source(disk.locator).untrack(owner)
    with open_source(disk.locator).claim(OURS):
        assert not disk.leftovers()


def test_of_runs_that_ask_at_one_moment_exactly_one_goes_on(disk, many_hosts, monkeypatch):
    def watch(self):
        real(self)
        watching.wait(30)

    def run(_):
        with contextlib.ExitStack() as stack:
            stack.callback(decided.wait, 30)
            try:
                with open_source(disk.locator).claim(OURS):
                    stack.close()
                    return True
            except BusyError:
                return False

    real, watching, decided = claim._Claim.watch, threading.Barrier(3), threading.Barrier(3)
    monkeypatch.setattr(claim._Claim, "watch", watch)
    with ThreadPoolExecutor(3) as threads:
        assert sorted(threads.map(run, range(3))) == [False, False, True]


def test_a_claim_comes_back_after_the_osd_has_dropped_its_watch(disk, many_hosts, monkeypatch):
    def watch(self):
        real(self)
        claims.append(self)

    real, claims = claim._Claim.watch, []
    monkeypatch.setattr(claim._Claim, "watch", watch)
    with open_source(disk.locator).claim(OURS):
        claims[0]._unwatch()
        claims[0]._lapsed()
        claims[0]._cluster.run("wait", lambda: None)
        with pytest.raises(BusyError):
            open_source(disk.locator).claim(OURS).__enter__()


def test_runs_that_are_all_killed_do_not_pile_snapshots_up(site, volume):
    site.backup(volume)
    (base,) = volume.disk.leftovers()
    for _ in range(2):
        python = ("-c", _KILLED_AT_COMMIT, "before")
        killed = site.command("backup", volume.disk.locator, python=python)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert (volume.disk.leftovers()[0], len(volume.disk.leftovers())) == (base, 2)
    assert len(volume.disk.call("watchers_list")) == 1  # the client that asks


def test_a_run_straight_after_one_was_killed_with_the_images_lock_works(site, volume):
    site.backup(volume)
    killed = site.command("backup", volume.disk.locator, python=("-c", _KILLED_WITH_THE_LOCK))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert tracking(site.backup(volume)) == "used"
    assert len(volume.disk.leftovers()) == 1


def test_an_image_of_the_old_format_is_refused(site, ceph):
    create = ["rbd", "create", "--image-format", "1", "--size", "1", "rbd/old"]
    ceph.run("env", "RBD_FORCE_ALLOW_V1=1", *create)
    with pytest.raises(VolumeError, match="old format 1"):
        site.repo.backup("rbd:rbd/old")

"""Image files as sources and targets, tracking aside."""

import contextlib
import os
import signal
import time
from pathlib import Path

import pytest

from blockhaul import StoreError, UsageError, VolumeError, open_source
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.volumes.file import file_identity
from blockhaul.volumes.qemu.image_tools import qemu_nbd
from tests.sources.contract import BLOCK, Mirrored, tracking
from tests.sources.image.images import Qcow2, content_of, qemu
from tests.support.programs import require
from tests.support.volumes import PlainSource, SparseVolume, noise

pytestmark = pytest.mark.slow

CONTENT = noise(MIB) + bytes(30 * MIB) + noise(MIB + 512, 1)

_KILLED_IN = """
import os, sys
from blockhaul.cli.main import main
from blockhaul.volumes.nbd.connection import Connection
from blockhaul.volumes.nbd.volume import NbdVolume
where = Connection if sys.argv[1] == "__init__" else NbdVolume
setattr(where, sys.argv[1], lambda *_: os.kill(os.getpid(), 9))
main(sys.argv[2:])
"""


@pytest.fixture
def folder(tmp_path):
    require("qemu-img")
    (tmp_path / "images").mkdir()
    return tmp_path / "images"


@pytest.fixture
def snapshot(site):
    return site.repo.backup(PlainSource(SparseVolume.of(CONTENT))).snapshot


@pytest.mark.parametrize("kind", ["qcow2", "vmdk", "vhdx"])
@pytest.mark.parametrize("name", ["disk", "-a,file.driver=b: 'c' $d \udcff"])
def test_a_new_image_is_sound_and_reads_back(site, snapshot, folder, monkeypatch, kind, name):
    monkeypatch.chdir(folder)
    locator, path = f"{kind}:{name}", folder / name
    assert site.repo.restore(snapshot, locator, dry_run=True).bytes_written == 2 * MIB + 512
    assert not os.listdir()
    site.repo.restore(snapshot, locator)
    assert (os.listdir(), path.stat().st_mode & 0o777) == ([name], 0o600)
    assert path.stat().st_blocks * 512 < 8 * MIB
    qemu("img", "check", "-f", kind, path)
    assert content_of(path, kind) == CONTENT
    result = site.repo.backup(locator)
    assert (result.snapshot.name, result.warnings) == (file_identity(name), ())
    assert result.snapshot.members[0].root == snapshot.members[0].root


def test_a_new_vmdk_knows_its_own_name(site, snapshot, folder):
    site.repo.restore(snapshot, f"vmdk:{folder}/disk.vmdk")
    assert b'SPARSE "disk.vmdk"' in (folder / "disk.vmdk").read_bytes()[: 4 * KIB]


@pytest.mark.parametrize("variant", ["streamOptimized", "twoGbMaxExtentSparse", "monolithicFlat"])
def test_the_variants_of_vmdk_are_read(site, snapshot, folder, variant):
    (folder / "raw").write_bytes(CONTENT)
    path = folder / "disk.vmdk"
    qemu("img", "convert", "-Ovmdk", f"-osubformat={variant}", folder / "raw", path)
    assert site.repo.backup(f"vmdk:{path}").snapshot.members[0].root == snapshot.members[0].root


@pytest.mark.parametrize(("size", "exists"), [(0, False), (1, False), (4097, True)])
def test_a_volume_is_filled_up_to_a_whole_sector(site, folder, size, exists):
    snapshot = site.repo.backup(PlainSource(SparseVolume.of(noise(size)))).snapshot
    if exists:
        Qcow2(folder / "disk").write(noise(MIB, 1), 0)
    result = site.repo.restore(snapshot, f"qcow2:{folder}/disk", overwrite=exists)
    assert content_of(folder / "disk") == noise(size) + bytes(-size % 512)
    assert len(result.warnings) == bool(size)
    assert site.repo.backup(f"qcow2:{folder}/disk").snapshot.size == size + -size % 512


def test_a_restore_that_fails_leaves_no_image(site, snapshot, folder):
    def fail(name):
        raise StoreError("injected")

    site.store.once("before", "get", "data/", fail)
    with pytest.raises(StoreError, match="injected"):
        site.repo.restore(snapshot, f"qcow2:{folder}/disk")
    assert not os.listdir(folder)


def users_of(text):
    def mentions(path):
        try:
            return text.encode() in path.read_bytes()
        except OSError:
            return False

    return [path for path in Path("/proc").glob("[0-9]*/cmdline") if mentions(path)]


@pytest.mark.parametrize(
    ("command", "moment"), [("backup", "__init__"), ("backup", "read_into"), ("restore", "flush")]
)
def test_no_server_outlives_a_kill_and_the_bitmap_survives(site, folder, command, moment):
    volume = Mirrored(disk := Qcow2(folder / "disk"))
    volume.write(noise(MIB), MIB)
    wanted = site.backup(volume).snapshot.id
    if command == "restore":
        disk.write(noise(BLOCK, 1), MIB)
    arguments = [wanted, "--overwrite"] if command == "restore" else []
    killed = site.command(command, *arguments, disk.locator, python=("-c", _KILLED_IN, moment))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    deadline = time.monotonic() + 60
    while users_of(str(disk.path)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert tracking(site.backup(volume)) == "used"
    assert len(disk.leftovers()) == 2


def test_a_server_that_misses_a_signal_is_asked_again(folder, monkeypatch):
    script = f"trap 'trap - TERM' TERM; touch {folder}/ready; while :; do sleep 0.01; done"
    (folder / "qemu-nbd").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "qemu-nbd").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    with contextlib.suppress(VolumeError), qemu_nbd("serve", []):
        while not (folder / "ready").exists():
            time.sleep(0.01)
    assert not users_of(f"{folder}/qemu-nbd")


def test_a_killed_restore_leaves_no_image(site, snapshot, folder):
    python = ("-c", _KILLED_IN, "flush")
    killed = site.command("restore", snapshot.id, f"qcow2:{folder}/disk", python=python)
    assert (killed.returncode, os.listdir(folder)) == (-signal.SIGKILL, [])


def test_an_image_that_qemu_writes_to_is_refused(site, servers, snapshot, folder):
    disk = Qcow2(folder / "disk")
    top = Qcow2(folder / "top", "-b", "disk", "-F", "qcow2")
    servers.qemu_nbd("-f", "qcow2", disk.path)
    before = disk.path.read_bytes()
    for locator in (disk.locator, top.locator):
        with pytest.raises(VolumeError, match="qmp: or libvirt:"):
            site.repo.backup(locator)
    with pytest.raises(VolumeError, match="qmp: or libvirt:"):
        site.repo.untrack(disk.locator)
    with pytest.raises(VolumeError, match="--force-in-use"):
        site.repo.restore(snapshot, disk.locator, overwrite=True)
    assert disk.path.read_bytes() == before


def test_an_image_that_qemu_reads_is_overwritten_only_by_force(site, servers, snapshot, folder):
    Qcow2(folder / "base")
    disk = Qcow2(folder / "disk", "-b", "base", "-F", "qcow2")
    servers.qemu_nbd("-r", "-f", "qcow2", disk.path)
    with pytest.raises(VolumeError, match="--force-in-use"):
        site.repo.restore(snapshot, disk.locator, overwrite=True)
    site.repo.restore(snapshot, disk.locator, overwrite=True, force_in_use=True)
    assert content_of(disk.path) == CONTENT


def test_a_dry_run_counts_what_a_rollback_writes_and_changes_nothing(site, folder):
    volume = Mirrored(disk := Qcow2(folder / "disk"))
    volume.write(noise(4 * MIB), 12 * MIB)
    wanted = site.backup(volume).snapshot
    disk.resize(15 * MIB)
    before = disk.path.read_bytes()
    with pytest.raises(VolumeError, match="pass --overwrite"):
        site.repo.restore(wanted, disk.locator)
    trial = site.repo.restore(wanted, disk.locator, overwrite=True, dry_run=True)
    assert disk.path.read_bytes() == before
    real = site.repo.restore(wanted, disk.locator, overwrite=True)
    assert [(tracking(r), r.bytes_written) for r in (trial, real)] == [("used", MIB)] * 2
    assert content_of(disk.path) == volume.model.bytes()


@pytest.mark.parametrize("kind", ["vmdk", "vhdx"])
def test_an_image_that_cannot_be_resized_keeps_its_tail(site, snapshot, folder, kind):
    for name, size in [("small", "32M"), ("large", "40M")]:
        qemu("img", "create", "-f", kind, folder / name, size)
    qemu("io", "-f", kind, "-c", "write -P 255 0 40M", folder / "large")
    with pytest.raises(VolumeError, match="choose a larger target"):
        site.repo.restore(snapshot, f"{kind}:{folder}/small", overwrite=True)
    site.repo.restore(snapshot, f"{kind}:{folder}/large", overwrite=True)
    assert content_of(folder / "large", kind) == CONTENT.ljust(40 * MIB, b"\xff")


def test_a_volume_too_large_for_the_format_is_refused(site, folder):
    snapshot = site.repo.backup(PlainSource(SparseVolume(1 << 41))).snapshot
    with pytest.raises(VolumeError, match="a new vmdk holds at most"):
        site.repo.restore(snapshot, f"vmdk:{folder}/disk")


def test_the_format_is_never_guessed(site, snapshot, folder):
    Qcow2(folder / "disk")
    (folder / "raw").write_bytes(noise(MIB))
    for kind, name in [("vmdk", "disk"), ("vhdx", "disk"), ("qcow2", "raw")]:
        with pytest.raises(VolumeError, match=f"cannot open .* as {kind}"):
            site.repo.backup(f"{kind}:{folder / name}")
    with pytest.raises(VolumeError, match="not in qcow2 format"):
        site.repo.restore(snapshot, f"qcow2:{folder}/raw", overwrite=True)
    assert (folder / "raw").read_bytes() == noise(MIB)


def test_an_image_that_cannot_be_opened_is_explained(site, snapshot, folder):
    Qcow2(folder / "orphan", "-u", "-b", "lost", "-F", "raw")
    secret = ["--object", "secret,id=s,data=x", "-o", "encrypt.format=aes,encrypt.key-secret=s"]
    Qcow2(folder / "sealed", *secret)
    os.mkfifo(folder / "pipe")
    for name, complaint in [
        ("orphan", "lost.*No such file"),
        ("sealed", "is encrypted"),
        ("absent", "check the path"),
        ("pipe", "no file or block device"),
    ]:
        with pytest.raises(VolumeError, match=complaint):
            site.repo.backup(f"qcow2:{folder / name}")
    with pytest.raises(VolumeError, match="no file or block device"):
        site.repo.restore(snapshot, f"qcow2:{folder}/pipe", overwrite=True)
    with pytest.raises(UsageError, match="needs a path"):
        open_source("qcow2:")


def test_a_server_that_cannot_start_says_why_and_leaves_no_bitmap(site, folder, monkeypatch):
    disk = Qcow2(folder / "disk")
    (folder / "qemu-nbd").write_text("#!/bin/sh\necho 'qemu-nbd: no luck' >&2; exit 1\n")
    (folder / "qemu-nbd").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")
    with pytest.raises(VolumeError, match=r"cannot serve .*: no luck"):
        site.repo.backup(disk.locator)
    assert not disk.leftovers()


def test_a_missing_program_names_its_package(folder, monkeypatch):
    (folder / "disk").touch()
    monkeypatch.setenv("PATH", str(folder))
    with pytest.raises(VolumeError, match="install the package qemu-utils"):
        open_source(f"qcow2:{folder}/disk")

"""The pool's one metadata snapshot, and tools that fail."""

import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from blockhaul.runtime.buffers import MIB
from blockhaul.volumes.lvm import reservation
from blockhaul.volumes.lvm.mappings import MapError
from blockhaul.volumes.lvm.reservation import PoolDevices, metadata_snapshot
from tests.sources.contract import BLOCK, tracking
from tests.sources.lvm.rig import IN_GUEST
from tests.support.volumes import noise

pytestmark = IN_GUEST


@pytest.fixture
def devices(pool, disk):
    return PoolDevices(pool.target, Path("/dev/mapper", pool.target.replace("-tpool", "_tmeta")))


@pytest.fixture
def replace_tool(tmp_path, monkeypatch):
    """In the script, $TOOL is the real one."""

    def replace(program, script):
        path = tmp_path / program
        path.write_text(f"#!/bin/sh\nTOOL={shutil.which(program)}\n{script}\n")
        path.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return replace


def test_the_snapshot_of_another_program_is_left_alone(site, volume, pool, monkeypatch):
    monkeypatch.setattr(reservation, "PATIENCE", 0)
    site.backup(volume)
    volume.write(noise(BLOCK, 1), 3 * MIB)
    pool.message("reserve_metadata_snap")
    theirs = pool.held_root()
    result = site.backup(volume)
    assert pool.held_root() == theirs
    pool.message("release_metadata_snap")
    assert "another program holds" in tracking(result)
    assert f"dmsetup message {pool.target} 0 release_metadata_snap" in result.warnings[0]


def test_another_program_that_soon_lets_go_is_waited_for(pool, devices):
    pool.message("reserve_metadata_snap")
    with metadata_snapshot(devices, lambda _: pool.message("release_metadata_snap")):
        assert pool.held_root() != "-"


def test_a_snapshot_that_took_the_place_of_ours_is_neither_trusted_nor_released(
    pool, disk, devices
):
    def take_it():
        pool.message("release_metadata_snap")
        disk.write(noise(BLOCK), 0)
        pool.message("reserve_metadata_snap")

    with (
        pytest.raises(MapError, match="another program released"),
        metadata_snapshot(devices, time.sleep),
    ):
        take_it()
    assert pool.held_root() != "-"
    pool.message("release_metadata_snap")


def test_a_job_waits_its_turn_for_as_long_as_it_takes(pool, devices, monkeypatch):
    monkeypatch.setattr(reservation, "PATIENCE", 0)
    waits = threading.Semaphore(0)

    def second():
        with metadata_snapshot(devices, lambda seconds: (waits.release(), time.sleep(seconds))):
            return pool.held_root()

    with ThreadPoolExecutor() as threads:
        with metadata_snapshot(devices, time.sleep):
            waiting = threads.submit(second)
            assert all(waits.acquire(timeout=60) for _ in range(3))
            assert not waiting.done()
        assert waiting.result() != "-"


@pytest.mark.parametrize("guard_too", [False, True])
def test_ours_is_released_after_kill_9(site, volume, pool, replace_tool, tmp_path, guard_too):
    os.mkfifo(tmp_path / "started")
    replace_tool("thin_dump", f"echo $$ >{tmp_path}/started; exec sleep 600")
    argv = [sys.executable, "-m", "blockhaul", "backup", volume.disk.locator, *site.options]
    with subprocess.Popen(argv) as job:
        tool = int((tmp_path / "started").read_text())
        lists = Path(f"/proc/{job.pid}/task").glob("*/children")
        children = [int(pid) for path in lists for pid in path.read_text().split()]
        (guard,) = (n for n in children if "-guard" in Path(f"/proc/{n}/cmdline").read_text())
        ends = [os.pidfd_open(pid) for pid in (tool, guard)]
        if guard_too:
            os.kill(guard, signal.SIGKILL)
        job.kill()
    for end in ends:
        assert select.select([end], [], [], 60)[0]
        os.close(end)
    assert (pool.held_root() != "-") == guard_too
    (tmp_path / "thin_dump").unlink()
    assert site.backup(volume).warnings == ()
    assert len(volume.disk.leftovers()) == 1


def test_a_tool_that_fails_or_leaves_a_range_out_leads_to_a_right_backup(
    site, volume, replace_tool
):
    replace_tool("thin_dump", "echo 'bad checksum in btree node' >&2; exit 1")
    assert "bad checksum in btree node" in site.backup(volume).warnings[0]
    volume.write(noise(BLOCK, 1), 8 * MIB)
    replace_tool("thin_delta", '"$TOOL" "$@" | grep -v right_only')
    assert "thin_delta and the kernel disagree" in tracking(site.backup(volume))

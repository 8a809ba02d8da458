"""`blockhaul export --nvme` as a process, with Linux's host and with Ceph."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from blockhaul.runtime.buffers import GIB, KIB, MIB
from tests.export.nvme.rig import NQN, OTHER_NQN
from tests.sources.rbd.disks import LAYERING, RbdDisk
from tests.support import guest, nvme
from tests.support.ceph import PROGRAMS, run_ceph
from tests.support.programs import require

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("nvme")]

BLOCKHAUL = sys.executable, "-m", "blockhaul"
FIRST = random.Random(0).randbytes(256 * KIB)


class Export:
    def __init__(self, stack, *arguments):
        self._stack, self._arguments = stack, arguments
        self.address = "127.0.0.1:0"
        self.start()
        self.port = self.address.split(":")[1]

    def start(self):
        command = [*BLOCKHAUL, "export", *self._arguments, "--nvme", self.address, "--json"]
        self._process = self._stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self._stack.callback(self.kill)
        text = b""
        while not text.endswith(b"\n}\n"):
            text += (line := self._process.stdout.readline())
            assert line, "the export has ended"
        document = json.loads(text)
        self.address, self.nqn = document["address"], document["disks"][0]["nqn"]

    def kill(self):
        self._process.kill()
        self._process.wait()


@pytest.fixture(scope="module")
def running_ceph(tmp_path_factory):
    require(*PROGRAMS)
    # A killed export keeps an image's exclusive lock until its watch times out.
    with run_ceph(tmp_path_factory.mktemp("ceph"), 10 * GIB, watch_timeout=3) as ceph:
        yield ceph


@pytest.fixture
def snapshot(tmp_path, isolated_environment):
    """In the default repository. It is of 64 MiB, and starts with FIRST."""
    with open(tmp_path / "original", "wb") as file:
        file.write(FIRST)
        file.truncate(64 * MIB)
    subprocess.run([*BLOCKHAUL, "backup", file.name, "--name", "vm"], check=True)
    return "vm"


def test_a_file_of_subsystems_is_served(stack, connect, snapshot, tmp_path):
    raw, layout = tmp_path / "raw", tmp_path / "nvme.toml"
    raw.write_bytes(bytes(8192))
    layout.write_text(
        f"""
        [[subsystems]]
        nqn = "{NQN}"
        namespaces = [{{source = "vm", writable = true}}, {{source = "vm", nsid = 5}}]
        [[subsystems]]
        nqn = "{OTHER_NQN}"
        hosts = ["{nvme.HOST_NQN}"]
        namespaces = [{{source = "{raw}", writable = true, block-size = 4096}}]
        """
    )
    address = Export(stack, "--subsystems", layout).address
    assert [nqn for nqn, *_ in nvme.discover(address, name=f"{nvme.HOST_NQN}2")] == [NQN]
    host, old, new = connect(address), FIRST[:512], b"n" * 512
    changed, unchanged = host.io_queue(1), host.io_queue(5)
    assert changed.compare_and_write(0, old, new) == (0, 0)
    assert unchanged.compare_and_write(0, old, new) == (0, 0x20)
    assert (changed.read(0, 2), unchanged.read(0)) == (new + FIRST[512:1024], old)
    connect(address, OTHER_NQN).io_queue().write(1, new * 8)
    assert raw.read_bytes() == bytes(4096) + new * 8


def test_two_targets_on_one_rbd_image_lose_no_step(stack, connect, ceph):
    image = RbdDisk(ceph).create(features=LAYERING)
    exports = [Export(stack, image.locator, "--writable") for _ in range(2)]
    hosts = [connect(export.address, export.nqn) for export in exports]
    assert hosts[0].admin.identify(3, 1) == hosts[1].admin.identify(3, 1)
    queues, block = [host.io_queue() for host in hosts for _ in range(2)], 4 * MIB // 512 + 1
    with ThreadPoolExecutor(4) as pool:
        misses = sum(pool.map(lambda queue: nvme.count_up(queue, block, 40), queues))
    assert int.from_bytes(image.call("read", block * 512, 512), "little") == 160
    assert misses
    assert queues[0].compare_and_write(block - 2, bytes(1024), b"x" * 1024) == (0x14, 0x09)


@pytest.mark.timeout(600)  # the first guest also waits for the kernel's download
def test_linux_uses_a_snapshot_and_an_rbd_image_across_a_restart(stack, ceph, snapshot, tmp_path):
    require("nvme", "fio", "mkfs.ext4", "debugfs")
    share, file = tmp_path / "share", random.Random(1).randbytes(1_200_000)
    share.mkdir()
    (share / "first").write_bytes(FIRST)
    (share / "file").write_bytes(file)
    image = RbdDisk(ceph).create(64 * MIB)
    image.write(FIRST, 0)
    exports = [Export(stack, source, "--writable") for source in (snapshot, image.locator)]
    targets = [word for export in exports for word in (export.nqn, export.port)]
    command = "bash", Path(__file__).with_name("linux-host.sh"), *targets
    ports = [export.port for export in exports]
    with guest.started(command, share=share, forward=ports, stdout=subprocess.PIPE) as linux:
        assert linux.stdout.readline() == b"restart\n"
        for export in exports:
            export.kill()
        for export in exports:
            export.start()
        assert linux.wait() == 0
    log = (share / "dmesg").read_text()
    assert log.count("Successfully reconnected") >= 2
    assert log.count("creating 2 I/O queues") >= 4
    assert "I/O error" not in log
    ceph.rbd("export", image.path, tmp_path / "image")
    assert subprocess.check_output(["debugfs", "-R", "cat file", tmp_path / "image"]) == file

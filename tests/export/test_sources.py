"""Volumes that are served as they are."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from blockhaul import Listening, NbdServer, UsageError, VolumeError, open_disk
from blockhaul.export.ranges import RangeLock
from blockhaul.runtime.buffers import MIB
from tests.export.disks import by_extents, read, write
from tests.support.devices import loop_device
from tests.support.programs import require
from tests.support.qemu import Qemu, blockdev, qemu_img, traces, until
from tests.support.volumes import PlainSource, SparseVolume, noise

CONTENT = noise(64 << 10) + bytes(MIB)
IMAGES = ["qcow2", "vmdk", "vhdx"]


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "disk").write_bytes(CONTENT)
    return path


@pytest.fixture
def device(file):
    with loop_device(file) as path:
        yield path


def image_of(file, kind):
    qemu_img("convert", "-O", kind, file, path := file.with_suffix(f".{kind}"))
    return f"{kind}:{path}"


@pytest.fixture
def remote(file, tmp_path):
    with open_disk(file, writable=True) as disk:
        server = NbdServer({"": disk}, Listening("127.0.0.1:0"))
        yield server.uri
        server.close()


@pytest.mark.parametrize(
    "kind",
    ["file", "device", "remote", *(pytest.param(each, marks=pytest.mark.slow) for each in IMAGES)],
)
def test_a_source_is_changed_in_place_and_keeps_its_identity(request, file, kind):
    source = image_of(file, kind) if kind in IMAGES else request.getfixturevalue(kind)
    model = SparseVolume.of(CONTENT)
    with open_disk(source, writable=True) as disk:
        write(500_001, b"new", disk, model)
        disk.zero(100, 9000)
        model.zero(100, 9000)
        assert not disk.compare_and_write(memoryview(b"old"), memoryview(b"bad"), 500_001)
        assert disk.compare_and_write(memoryview(b"new"), memoryview(b"won"), 500_001)
        write(500_001, b"won", model)
        assert by_extents(disk) == model.bytes()
        with pytest.raises(UsageError, match="within"):
            write(disk.size - 1, b"xx", disk)
    with open_disk(source) as again:
        assert (read(again), again.identity) == (model.bytes(), disk.identity)
        with pytest.raises(VolumeError, match="read-only"):
            again.zero(0, 1)


@pytest.mark.slow
def test_a_running_machines_disk_is_served_as_it_was(file, tmp_path):
    node = json.dumps(blockdev("disk", image_of(file, "qcow2").removeprefix("qcow2:")))
    qemu = Qemu(
        tmp_path,
        ["-blockdev", node, "-device", "virtio-scsi", "-device", "scsi-hd,drive=disk,id=hd"],
    )
    try:
        qemu.start()
        with open_disk(f"qmp:{qemu.socket}#disk") as disk:
            qemu.io("hd", "write -P 7 0 128k")
            assert by_extents(disk) == CONTENT
        assert traces(qemu.call) == []
    finally:
        qemu.kill()


def test_compare_and_write_is_atomic_among_threads(file):
    def count(_):
        for _ in range(100):
            while True:
                old = read(disk, MIB, 8)
                new = (int.from_bytes(old) + 1).to_bytes(8)
                if disk.compare_and_write(memoryview(old), memoryview(new), MIB):
                    break

    with open_disk(file, writable=True) as disk, ThreadPoolExecutor(8) as threads:
        list(threads.map(count, range(8)))
        assert int.from_bytes(read(disk, MIB, 8)) == 800


def test_a_waiting_writer_is_not_overtaken_and_holds_up_no_other_range():
    lock, order = RangeLock(), []

    def start(turn, name):
        def run():
            with turn:
                order.append(name)

        (thread := threading.Thread(target=run)).start()
        until(lambda: turn in lock._turns)
        return thread

    with lock.shared(0, 10), lock.shared(0, 10):
        threads = [start(lock.alone(5, 10), "writer"), start(lock.shared(14, 1), "reader")]
        with lock.alone(15, 5):
            order.append("beside")
    for thread in threads:
        thread.join()
    assert order == ["beside", "writer", "reader"]


def test_a_file_has_one_writer_and_any_number_of_readers(file):
    require("qemu-io")
    with open_disk(file, writable=True):
        with pytest.raises(VolumeError, match="--force-in-use"), open_disk(file, writable=True):
            pass
        with open_disk(file), open_disk(file, writable=True, force_in_use=True):
            qemu = subprocess.run(["qemu-io", "-f", "raw", "-c", "q", file], capture_output=True)
    assert b"lock" in qemu.stderr


def test_one_volume_of_several_is_chosen_by_name():
    source = PlainSource({name: SparseVolume.of(name.encode()) for name in "ab"})
    with open_disk(source, member="a") as first, open_disk(source, member="b") as second:
        assert (read(first), read(second)) == (b"a", b"b")
        assert first.identity != second.identity
    with pytest.raises(UsageError, match="one of: a, b"), open_disk(source):
        pass


@pytest.mark.parametrize("source", ["rbd:pool/image@snap", "libvirt:db", "ebs:snap-0123abcd"])
def test_what_cannot_be_written_is_refused_before_it_is_reached(source):
    with pytest.raises(UsageError, match="cannot be written"):
        open_disk(source, writable=True)

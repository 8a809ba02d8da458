"""Real clients, against a real file."""

import ctypes
import json
import os
import subprocess

import pytest

from blockhaul.export.file_disk import file_disk
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.volumes.nbd.volume import connect
from tests.export.nbd.rig import MemoryDisk
from tests.sources.nbd.test_tls import make_certificates
from tests.support.programs import require
from tests.support.volumes import noise

pytestmark = pytest.mark.slow

SIZE = 48 * MIB
DATA = {0: noise(MIB, 1), 4 * MIB: noise(34 * MIB, 2), SIZE - 64 * KIB: noise(64 * KIB, 3)}


def run(*command, cwd=None):
    require(command[0])
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def image(path, data):
    with path.open("wb") as file:
        file.truncate(SIZE)
        for offset, content in data.items():
            os.pwrite(file.fileno(), content, offset)
    return path


@pytest.fixture
def source(tmp_path):
    return image(tmp_path / "source", DATA)


@pytest.fixture(params=["tcp", "unix", "tls"])
def serve(rig, sockets, tmp_path, request):
    """Serves a file, and returns what libnbd and what QEMU call it."""

    def serve(path, writable=False):
        disk = rig.stack.enter_context(file_disk(path, writable=writable))
        if request.param != "tls":
            uri = rig.serve(disk, ":0" if request.param == "tcp" else next(sockets)).uri
            return uri, [uri]
        pki = make_certificates(tmp_path / "pki", "localhost")
        port = rig.serve(disk, tls=pki).address.split(":")[1]
        server = {"type": "inet", "host": "127.0.0.1", "port": port}
        node = {"driver": "nbd", "server": server, "tls-creds": "t", "tls-hostname": "localhost"}
        return f"nbds://localhost:{port}/?tls-certificates={pki}", [
            f"--object=tls-creds-x509,id=t,endpoint=client,dir={pki}",
            f"json:{json.dumps({'driver': 'raw', 'file': node})}",
        ]

    yield serve
    assert not rig.warnings


def test_nbdinfo_sees_the_features_and_the_holes(serve, source):
    uri, _ = serve(source, writable=True)
    info = json.loads(run("nbdinfo", "--json", "--no-content", "--list", uri))
    (export,) = info["exports"]
    assert (info["protocol"], info["structured"]) == ("newstyle-fixed", True)
    assert info["TLS"] == uri.startswith("nbds")
    assert (export["export-name"], export["export-size"]) == ("disk", SIZE)
    assert (export["contexts"], export["is_read_only"]) == (["base:allocation"], False)
    assert all(export[f"can_{what}"] for what in ("flush", "fua", "multi_conn", "trim", "zero"))
    runs = json.loads(run("nbdinfo", "--json", "--map", uri))
    data = {each["offset"]: each["length"] for each in runs if each["type"] == 0}
    assert data == {offset: len(content) for offset, content in DATA.items()}


def test_nbdcopy_and_qemu_img_read_the_same_bytes(serve, source, tmp_path):
    uri, qemu = serve(source)
    for options in (
        ["--connections=4", "--threads=4"],
        ["--no-extents", f"--request-size={32 * MIB}"],
    ):
        run("nbdcopy", *options, uri, copy := tmp_path / "copy")
        assert copy.read_bytes() == source.read_bytes()
        copy.unlink()
    assert "identical" in run("qemu-img", "compare", *qemu, source)


def test_nbdcopy_replaces_what_a_disk_held(serve, source, tmp_path):
    uri, _ = serve(target := image(tmp_path / "target", {0: b"old" * 3 * MIB}), writable=True)
    run("nbdcopy", "--flush", "--connections=4", "--threads=4", source, uri)
    assert target.read_bytes() == source.read_bytes()


def test_qemu_writes_zeroes_trims_and_flushes(serve, source):
    wanted = bytearray(source.read_bytes())
    wanted[3 : 20 * MIB + 3] = b"\7" * 20 * MIB
    for start in (1, 3, 5):
        wanted[start * MIB : (start + 1) * MIB] = bytes(MIB)
    steps = ["write -f -P 7 3 20M", "write -z 1M 1M", "write -z -u 3M 1M", "discard 5M 1M", "flush"]
    _, qemu = serve(source, writable=True)
    assert "fail" not in run("qemu-io", "-d", "unmap", *(f"--cmd={step}" for step in steps), *qemu)
    assert source.read_bytes() == wanted
    with source.open("rb") as file:
        assert os.lseek(file.fileno(), 0, os.SEEK_HOLE) == 3 * MIB


@pytest.mark.parametrize("serve", ["tcp", "unix"], indirect=True)  # fio reads no certificates
def test_fio_verifies_random_writes_on_several_connections(serve, source, tmp_path):
    uri, _ = serve(source, writable=True)
    options = ["--rw=randrw", "--bsrange=512-128k", "--iodepth=32", "--fsync=200", "--size=12M"]
    options += ["--numjobs=4", "--offset_increment=12M", "--verify=crc32c", "--verify_fatal=1"]
    options += ["--output-format=json", "--output=report.json"]
    run("fio", "--name=check", "--ioengine=nbd", f"--uri={uri}", *options, cwd=tmp_path)
    jobs = json.loads((tmp_path / "report.json").read_text())["jobs"]
    assert [job["error"] for job in jobs] == [0] * 4
    assert all(job["read"]["io_bytes"] > job["write"]["io_bytes"] > MIB for job in jobs)


@pytest.mark.parametrize("handshake_flags", [0, 3])
def test_libnbd_reads_by_simple_replies(rig, handshake_flags):
    require("nbdinfo")  # which brings the library
    uri = rig.serve(MemoryDisk(SIZE, {0: (data := noise(6 * MIB))})).uri
    libnbd = ctypes.CDLL("libnbd.so.0")
    libnbd.nbd_create.restype = ctypes.c_void_p
    handle, buffer = ctypes.c_void_p(libnbd.nbd_create()), ctypes.create_string_buffer(len(data))
    rig.stack.callback(libnbd.nbd_close, handle)
    libnbd.nbd_set_handshake_flags(handle, handshake_flags)
    libnbd.nbd_set_request_structured_replies(handle, False)
    assert libnbd.nbd_connect_uri(handle, uri.encode()) == 0
    assert libnbd.nbd_get_structured_replies_negotiated(handle) == 0
    assert libnbd.nbd_pread(handle, buffer, ctypes.c_size_t(len(data)), ctypes.c_uint64(0), 0) == 0
    assert buffer.raw == data


def test_our_own_client_reads_and_writes(rig, sockets):
    server = rig.serve(disk := MemoryDisk(MIB), next(sockets))
    with connect(server.address, label="export") as volume:
        volume.write(memoryview(noise(64 * KIB)), 64 * KIB)
        volume.read_into(buffer := memoryview(bytearray(MIB)), 0)
        assert list(volume.extents(0, MIB)) == [(64 * KIB, 64 * KIB)]
    assert buffer == disk.volume.bytes() != bytes(MIB)

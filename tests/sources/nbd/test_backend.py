"""Backups from and restores to qemu-nbd and nbdkit."""

import random
import time

import pytest

from blockhaul import VolumeError
from blockhaul.runtime.buffers import GIB, KIB, MIB
from blockhaul.volumes.nbd.volume import connect
from tests.sources.contract import BLOCK, Mirrored, tracking
from tests.sources.image.images import Qcow2
from tests.sources.nbd.servers import free_port, unix_uri
from tests.support.volumes import PlainSource, SparseVolume, noise
from tests.volumes.test_contract import read

pytestmark = pytest.mark.slow

CONTENT = noise(MIB) + bytes(6 * MIB) + noise(MIB + 1, 1)


@pytest.fixture
def snapshot(site):
    return site.repo.backup(PlainSource(SparseVolume.of(CONTENT))).snapshot


def test_a_thin_terabyte_over_tcp_costs_its_data(site, servers):
    servers.nbdkit("data", "1 @0x8000000000 2", "size=1T", port=(port := free_port()))
    result = site.repo.backup(f"nbd://127.0.0.1:{port}")
    assert (result.snapshot.size, result.bytes_read, result.warnings) == (1024 * GIB, 2 * BLOCK, ())
    assert read(site.repo.volume(result.snapshot), 512 * GIB, 2) == b"\2\0"


def test_a_server_that_ends_with_its_first_client_is_enough(site, servers, tmp_path):
    (tmp_path / "disk").write_bytes(content := noise(MIB))
    path = servers.qemu_nbd("-r", "-f", "raw", "-x", "pool/a b", tmp_path / "disk")
    result = site.repo.backup(unix_uri(path, "pool/a b"))
    assert result.snapshot.members[0].name == "a b"
    assert read(site.repo.volume(result.snapshot), 0, MIB) == content
    assert servers.last.wait() == 0


def test_a_wrong_export_or_socket_is_refused_before_the_pre_command(site, servers, tmp_path):
    path = servers.qemu_nbd("-t", "-f", "raw", "-x", "disk", "null-co://")
    for uri, complaint in [
        (unix_uri(path, "other"), "export's name"),
        (unix_uri(path + "x"), "runs"),
    ]:
        with pytest.raises(VolumeError, match=complaint):
            site.repo.backup(uri, pre_command=f"touch {tmp_path}/ran")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("fault", ["error-pread-rate=1", "error-extents-rate=1"])
def test_an_error_of_the_server_makes_no_snapshot(site, servers, fault):
    path = servers.nbdkit("--log=null", "--filter=error", "data", "1", "size=8M", fault)
    with pytest.raises(VolumeError, match="Input/output error"):
        site.repo.backup(unix_uri(path))
    assert not site.repo.snapshots()


def test_a_server_that_dies_or_stalls_makes_no_snapshot(site, servers):
    stalling = ("--log=null", "--filter=delay", "pattern", "8M", "rdelay=100")
    path = servers.nbdkit(*stalling)
    with pytest.raises(VolumeError, match=r"silent for 1 s"):
        site.repo.backup(unix_uri(path, x_timeout=1))
    path = servers.nbdkit(*stalling)  # nbdkit may abort once a client has left it mid-read
    site.store.once("after", "put", "leases/", lambda _: servers.last.kill())
    with pytest.raises(VolumeError, match="lost nbd"):
        site.repo.backup(unix_uri(path))
    assert not site.repo.snapshots()


def test_a_connection_with_nothing_to_wait_for_does_not_time_out(servers):
    with connect(servers.nbdkit("data", "7"), label="x", timeout=3) as volume:
        time.sleep(3.5)
        assert read(volume, 0, 1) == b"\7"


def test_a_comparison_reads_what_the_server_wrongly_calls_holes(site, servers, tmp_path):
    (tmp_path / "extents").write_text("0 1M\n")
    path = servers.nbdkit("--filter=extentlist", "pattern", "2M", f"extentlist={tmp_path}/extents")
    snapshot = site.repo.backup(unix_uri(path)).snapshot
    (differing,) = site.repo.verify(snapshot, against=unix_uri(path)).differing
    assert differing.extents == ((MIB, MIB),)


def test_a_second_run_exits_11(site, servers):
    uri, statuses = unix_uri(servers.nbdkit("pattern", "1M")), []
    overlap = lambda _: statuses.append(site.command("backup", uri).returncode)  # noqa: E731
    site.store.once("before", "put", "snapshots/", overlap)
    site.repo.backup(uri)
    assert statuses == [11]


@pytest.mark.parametrize(
    ("options", "parameters"),
    [
        ([], []),
        (["--filter=nozero"], []),
        (["--filter=blocksize-policy"], ["blocksize-minimum=512", "blocksize-error-policy=error"]),
    ],
)
def test_a_restore_zeroes_the_holes_and_keeps_the_tail(
    site, servers, snapshot, tmp_path, options, parameters
):
    (disk := tmp_path / "disk").write_bytes(b"\xff" * 9 * MIB)
    log = f"logfile={tmp_path}/log"
    uri = unix_uri(servers.nbdkit("--filter=log", *options, "file", disk, log, *parameters))
    assert site.repo.restore(snapshot, uri, overwrite=True, dry_run=True).bytes_zeroed == 6 * MIB
    assert disk.read_bytes() == b"\xff" * 9 * MIB
    assert site.repo.restore(snapshot, uri, overwrite=True).tail_kept == MIB - 1
    assert disk.read_bytes() == CONTENT + b"\xff" * (MIB - 1)
    assert " Flush " in (tmp_path / "log").read_text().rpartition("Write")[2]


@pytest.mark.parametrize(
    ("arguments", "overwrite", "complaint"),
    [
        (["memory", "9M"], False, "pass --overwrite"),
        (["-r", "memory", "9M"], True, "read-only"),
        (["memory", "8M"], True, "choose a larger target"),
        (["--log=null", "full", "9M"], True, "No space left on device.*; free some space"),
    ],
)
def test_an_unfit_target_is_refused(site, servers, snapshot, arguments, overwrite, complaint):
    with pytest.raises(VolumeError, match=complaint):
        site.repo.restore(snapshot, unix_uri(servers.nbdkit(*arguments)), overwrite=overwrite)


class TestBitmapsNamedInTheUri:
    @pytest.fixture
    def volume(self, tmp_path):
        volume = Mirrored(Qcow2(tmp_path / "disk.qcow2"))
        volume.write(noise(5 * MIB), MIB)
        return volume

    @pytest.fixture
    def backup(self, site, servers, volume, tmp_path_factory):
        link = tmp_path_factory.mktemp("s") / "link"

        def backup(exported, options=("-r",), export="", **parameters):
            bitmaps = [f"-B{name}" for name in exported]
            with servers:
                link.unlink(missing_ok=True)
                arguments = [*options, *bitmaps, "-x", export, "-f", "qcow2", volume.disk.path]
                link.symlink_to(servers.qemu_nbd(*arguments))
                volume.disk.locator = unix_uri(link, export, **parameters)
                return site.backup(volume, name="disk")

        return backup

    def test_each_backup_counts_from_the_bitmap_that_the_last_saw_empty(self, volume, backup):
        rng = random.Random(1)
        volume.disk.bitmap("--add", "b0")
        backup(["b0"], x_next_bitmap="b0")
        for step in range(6):
            for _ in range(3):
                volume.change_at_random(rng)
            old, new = f"b{step}", f"b{step + 1}"
            volume.disk.bitmap("--add", new)
            result = backup([old, new], x_dirty_bitmap=old, x_next_bitmap=new)
            assert (tracking(result), result.warnings) == ("used", ())

    def test_a_cut_is_found_from_the_data_under_later_writes_and_written_zeros(
        self, volume, backup
    ):
        volume.disk.bitmap("--add", "a")
        backup(["a"], x_next_bitmap="a")
        volume.resize(3 * MIB)
        volume.resize(8 * MIB)
        volume.disk.bitmap("--disable", "a")
        volume.write(bytes(MIB), 7 * MIB)  # as preallocation leaves them
        volume.disk.bitmap("--enable", "a")
        volume.resize(16 * MIB)
        for offset in (5 * MIB, 16 * MIB - KIB):
            volume.write(noise(KIB), offset)
        assert tracking(backup(["a"], x_dirty_bitmap="a")) == "used"

    def test_a_bitmap_that_started_after_the_parent_is_not_used(self, volume, backup):
        volume.disk.bitmap("--add", "a")
        backup(["a"], x_next_bitmap="a")
        volume.write(noise(KIB), 9 * MIB)
        volume.disk.bitmap("--add", "late")
        (warning,) = backup(["late"], x_dirty_bitmap="late").warnings
        assert "nothing shows that the bitmap late counts from the parent" in warning

    @pytest.mark.parametrize(
        ("exported", "options", "complaint"),
        [(["a"], ["-r"], "not empty"), ([], ["-r"], "does not export"), (["a"], [], "writable")],
    )
    def test_only_an_empty_bitmap_on_a_still_export_can_be_next(
        self, volume, backup, exported, options, complaint
    ):
        volume.disk.bitmap("--add", "a")
        volume.write(noise(KIB), 9 * MIB)
        (warning,) = backup(exported, options, x_next_bitmap="a").warnings
        assert complaint in warning
        assert "nothing shows" in tracking(backup(["a"], x_dirty_bitmap="a"))

    @pytest.mark.parametrize(
        ("exported", "export", "reason"), [([], "", "does not export"), (["a"], "x", "this export")]
    )
    def test_a_bitmap_that_is_missing_or_on_another_export_is_not_used(
        self, volume, backup, exported, export, reason
    ):
        volume.disk.bitmap("--add", "a")
        backup(["a"], x_next_bitmap="a")
        assert reason in tracking(backup(exported, export=export, x_dirty_bitmap="a"))

"""`export` and `commit` on the command line."""

import shlex
import subprocess
from pathlib import Path

import pytest

from tests.cli.conftest import bare, cli, saved  # noqa: F401
from tests.cli.harness import BLOCK, CONTENT, REPO, holds
from tests.export.disks import client_of, exported, read, stop, write
from tests.support.nvme import HOST_NQN, Host, StatusError
from tests.support.programs import require
from tests.support.qemu import until
from tests.support.volumes import SparseVolume, noise

NQN = "nqn.2026-01.com.example:disks"
ANOTHER_BOOT = "import blockhaul.export.grains as g; g.boot_id = lambda: b'another'"

BAD_INPUT = [
    ("export db", 2, "either --nbd"),
    ("export db --nbd 0 --nvme 0", 2, "either --nbd"),
    ("export --nbd 0", 2, "SNAPSHOT"),
    ("export db --nbd 0 --nqn x", 2, "--nqn is for --nvme"),
    ("export db --nvme 0 --tls-certificates x", 2, "is for --nbd"),
    ("export --nvme 0 --subsystems x --writable", 2, "in the file"),
    ("export --nvme 0 --subsystems absent", 2, "cannot read"),
    ("export db --nvme 0 --nqn x --restore-to out", 2, "not an NQN"),
    ("export db --nvme 0 --block-size 1K", 2, "512 or 4096"),
    ("export db --nvme ./socket --restore-to out", 2, "not a socket"),
    ("export db --nbd 127.0.0.1:99999 --restore-to out", 2, "65535"),
    ("export db --nbd 0 --tls-certificates absent --restore-to out", 2, "ca-cert.pem"),
    ("export db --nbd ./disk --restore-to out", 2, "already in use"),
    ("export db --nbd 0 --allow everyone", 2, "cannot allow"),
    ("export db --nbd 0 --max-connections 0", 2, "above 0"),
    ("export db --nbd 0 --cache-size 0", 2, "8 MiB"),
    ("export db --nbd 0 --overwrite", 2, "--restore-to"),
    ("export db --nbd 0 --member absent", 2, "one of: disk"),
    ("export db --nbd 0 --overlay repo", 2, "not empty"),
    ("export db --nbd 0 --overlay disk", 1, "Not a directory"),
    ("export db --nbd 0 --restore-to disk", 1, "--overwrite"),
    ("export ./absent --nbd 0", 1, "no file or device, and no snapshot fits"),
    ("export snapshot:disk --nbd 0", 1, "no snapshot fits"),
    ("export /dev/null --nbd 0", 1, "character device"),
    ("commit repo", 2, "is no overlay"),
]


@pytest.fixture
def run(cli, saved):  # noqa: F811
    return cli


@pytest.mark.slow
def test_bad_input_ends_in_one_clear_line_and_changes_nothing(run):
    before = set(Path().rglob("*"))
    for line, status, message in BAD_INPUT:
        outcome = run(*shlex.split(line))
        assert outcome.failed(status, message), (line, outcome)
        assert outcome.err.count("\n") == 1, (line, outcome)
        assert set(Path().rglob("*")) == before, line


@pytest.mark.parametrize("protocol", ["--nbd", "--nvme"])
def test_an_address_beyond_loopback_is_refused_before_anything_is_opened(run, protocol):
    # The snapshot does not exist, so nothing would be bound even if the guard failed.
    assert run("export", "absent", protocol, "0.0.0.0:0").failed(2, "--insecure")


@pytest.mark.slow
def test_writes_outlast_kill_9_and_are_committed(run):
    model, argv = SparseVolume.of(CONTENT), [*REPO, "db", "--nbd", "socket", "--writable"]
    with exported(*argv) as process, client_of(process) as client:
        write(100, b"flushed", client, model)
        client.flush()
        write(BLOCK + 1, b"only acknowledged", client, model)
        process.kill()
    with exported(*argv) as process, client_of(process) as client:
        assert read(client) == model.bytes()
        client.flush()
        write(2 * BLOCK, b"lost with the machine", client)
        process.kill()
    with exported(*argv, prelude=ANOTHER_BOOT) as process:
        with client_of(process) as client:
            assert read(client) == model.bytes()
        [disk] = process.served["disks"]
        assert (disk["resumed"], disk["writable"], disk["member"]) == (True, True, "disk")
        assert run("commit", disk["overlay"]).failed(1, "in use")
        status, messages = stop(process)
    assert (status, "blockhaul commit" in messages, Path("socket").exists()) == (0, True, False)
    committed = run("commit", disk["overlay"], "--tag", "rescued", "--json").json
    assert (committed["parent"], committed["tags"]) == (disk["snapshot"], ["rescued"])
    assert run("restore", "db", "out").status == 0
    assert holds("out", model.bytes())


@pytest.mark.slow
def test_a_live_restore_goes_on_after_sigterm_and_kill_9(run):
    model = SparseVolume.of(noise(24 << 20))
    Path("large").write_bytes(model.bytes())
    assert run("backup", "large").status == 0
    argv = [*REPO, "large", "--nbd", "socket", "--restore-to", "out"]
    with exported(*argv, "--limit-iops", "1") as process:
        with client_of(process) as client:
            write(23 << 20, b"first", client, model)
        status, messages = stop(process)
    assert (status, "is not whole" in messages) == (130, True)
    with exported(*argv, "--limit-iops", "20") as process, client_of(process) as client:
        write(22 << 20, b"second", client, model)
        until(lambda: Path("out").stat().st_blocks * 512 > 1 << 20)
        process.kill()
    with exported(*argv) as process:
        if not process.served["disks"][0]["restored_earlier"]:  # the kill may have come late
            assert any("is restored" in line for line in process.stderr)
        assert stop(process)[0] == 0
    with exported(*argv, "--overwrite") as process:
        assert process.served["disks"][0]["restored_earlier"]
        status, messages = stop(process)
    assert (status, messages.count("\n"), "nothing is restored" in messages) == (0, 1, True)
    assert holds("out", model.bytes())


@pytest.mark.slow
def test_a_file_is_served_with_no_repository(bare):  # noqa: F811
    require("nbdcopy")
    options = ["--export-name", "vm", "--allow", "127.0.0.0/8", "--cpus", "1"]
    with exported("disk", "--nbd", "127.0.0.1:0", *options) as process:
        subprocess.run(["nbdcopy", process.served["uri"] + "/vm", "copy"], check=True)
        assert stop(process) == (0, "")
    assert holds("copy", CONTENT)


@pytest.mark.slow
def test_one_disk_is_served_over_nvme_to_the_hosts_that_are_named(run):
    options = ["--nqn", NQN, "--block-size", "4K", "--allow-host", HOST_NQN]
    with exported(*REPO, "db", "--nvme", "127.0.0.1:0", *options) as process:
        with Host(process.served["address"], NQN) as host:
            assert host.io_queue().read(1) == CONTENT[4096:8192]
        with pytest.raises(StatusError):
            Host(process.served["address"], NQN, name=HOST_NQN + "2")


@pytest.mark.slow
def test_a_file_of_subsystems_mixes_sources_overlays_and_restores(run):
    tables = [
        'source = "disk"',
        'source = "db"\nwritable = true',
        'source = "db"\nrestore-to = "out"',
    ]
    text = "".join(f"[[subsystems.namespaces]]\n{table}\n" for table in tables)
    Path("layout.toml").write_text(f'[[subsystems]]\nnqn = "{NQN}"\n{text}')
    with exported(*REPO, "--subsystems", "layout.toml", "--nvme", "127.0.0.1:0") as process:
        with Host(process.served["address"], NQN) as host:
            queues = [host.io_queue(nsid) for nsid in (1, 2, 3)]
            assert queues[2].compare_and_write(0, CONTENT[:512], b"x" * 512) == (0, 0)
            assert [queue.read(0) for queue in queues] == [*[CONTENT[:512]] * 2, b"x" * 512]
        assert any("is restored" in line for line in process.stderr)
        assert stop(process)[0] == 0
    assert holds("out", b"x" * 512 + CONTENT[512:])

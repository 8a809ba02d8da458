"""Backups and restores with --rdma, and what they say about the path."""

import contextlib
import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from blockhaul import KeyFile, Rdma, Repository
from blockhaul.rdma.errors import DeclinedError
from blockhaul.rdma.wire import PREPARE_PATH, TOKEN, Prepare, RcToken
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.machine import has_rdma_device
from blockhaul.stores.location import open_store
from blockhaul.stores.s3.client import Client
from blockhaul.stores.s3.rdma_channel import probing
from tests.cli.conftest import bare  # noqa: F401
from tests.cli.harness import CONTENT, spawn
from tests.rdma.rig import IN_GUEST, WITH_GATEWAY
from tests.support.s3_proxy import S3Proxy, s3_error

with_gateway = functools.partial(functools.reduce, lambda test, mark: mark(test), WITH_GATEWAY)
TCP = ("--rdma-transport", "ofi-tcp")


@pytest.fixture
def run(bare):  # noqa: F811
    return lambda location, *argv: bare(*argv, "-r", location, "--key-file", "key")


@pytest.mark.parametrize(
    ("rdma", "used"),
    [
        pytest.param(Rdma("require"), "ofi-shm", marks=WITH_GATEWAY),
        pytest.param(Rdma("auto", transport="ofi-tcp"), "ofi-tcp", marks=WITH_GATEWAY),
        pytest.param("auto", "ofi-verbs", marks=IN_GUEST),
        pytest.param(Rdma("require", transport="hipobj-rc-v2"), "hipobj-rc-v2", marks=IN_GUEST),
    ],
    ids=["ofi-shm", "ofi-tcp", "ofi-verbs", "hipobj-rc-v2"],
)
def test_an_append_only_agent_restores_what_it_backed_up(
    gateway, tmp_path, monkeypatch, rdma, used
):
    if used == "ofi-shm" and has_rdma_device():
        rdma = Rdma("require", transport=used)
    (tmp_path / "disk").write_bytes(content := os.urandom(3 * MIB + 5))
    location, key = f"s3://backups/{used}", KeyFile.generate(tmp_path / "key")
    Repository.create(location, key).close()
    gateway.configure(monkeypatch, used)
    with Repository.open(location, key, rdma=rdma) as repository:
        saved = repository.backup(tmp_path / "disk")
        restored = repository.restore("latest", tmp_path / "restored")
    assert (tmp_path / "restored").read_bytes() == content
    assert saved.rdma.transports == restored.rdma.transports == (used,)
    assert len(content) < saved.rdma.bytes_uploaded < saved.bytes_uploaded
    assert len(content) < restored.rdma.bytes_downloaded < restored.bytes_downloaded
    assert (saved.warnings, restored.warnings) == ((), ())


@with_gateway
def test_the_summary_the_json_and_the_metrics_say_which_path_the_bytes_took(gateway, run):
    location = gateway.location()
    run(location, "init")
    saved = run(location, "backup", "disk", *TCP, "--metrics-file", "job.prom")
    assert re.search(
        r"uploaded 512\.\d KiB by RDMA \(ofi-tcp\), and [\d.]+ K?i?B over HTTP", saved.out
    )
    metric = r'blockhaul_rdma_bytes_total\{[^}]*kind="uploaded",[^}]*transport="ofi-tcp"\} 52\d{4}'
    assert re.search(metric, Path("job.prom").read_text())
    restored = run(location, "restore", "latest", "out", *TCP, "--json").json["rdma"]
    assert restored["transports"] == ["ofi-tcp"]
    assert "by RDMA (ofi-tcp)" in run(location, "verify", "--read-data", *TCP).out
    assert "RDMA" not in run(location, "restore", "latest", "again", *TCP, "--rdma", "off").out


@with_gateway
def test_a_profile_and_a_copy_from_a_directory_take_rdma(gateway, run, bare):  # noqa: F811
    location = gateway.location()
    for each in (location, "local"):
        run(each, "init")
    run("local", "backup", "disk")
    copied = run("local", "copy", "--to", location, "--rdma", "require", *TCP, "--json")
    assert copied.json["rdma"]["bytes_uploaded"] > len(CONTENT) // 2
    Path("second").write_bytes(os.urandom(MIB))
    run("local", "backup", "second")
    summary = run("local", "copy", "--to", location, *TCP).out
    assert re.findall(r"(?m)^(\w+) .* by RDMA", summary) == ["uploaded"]
    Path("other").write_bytes(os.urandom(MIB))
    Path("profiles.toml").write_text(
        f'[profiles.a]\nrepository = "{location}"\nkey-file = "key"\nsources = ["other"]\n'
        'rdma = "require"\nrdma-transport = "ofi-tcp"\nrdma-address = "127.0.0.1"\n'
    )
    assert "by RDMA (ofi-tcp)" in bare("run", "a", "--config", "profiles.toml").out


@with_gateway
def test_a_backup_whose_rdma_fails_in_mid_job_goes_on_over_http(gateway, proxy, run):
    def fail_packs(request):
        if TOKEN in request.headers and "/data/" in request.path:
            return s3_error(500, "RDMATransferFailed")
        return None

    location, proxy.hook = gateway.location(), fail_packs
    run(location, "init")
    saved = run(location, "backup", "disk", *TCP, "--metrics-file", "job.prom")
    assert (saved.status, "go on over HTTP" in saved.err) == (0, True)
    assert "uploaded 0 B by RDMA, and 51" in saved.out
    assert re.search(r"blockhaul_rdma_fallbacks_total\S* 1\.0", Path("job.prom").read_text())
    assert run(location, "restore", "latest", "out", *TCP).status == 0
    assert Path("out").read_bytes() == CONTENT


@pytest.mark.slow
def test_a_forced_probe_of_minio_reads_once_and_writes_nothing(
    minio, s3_location, offered, run, monkeypatch
):
    run(s3_location, "init")
    with S3Proxy(minio.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        saved = run(s3_location, "backup", "disk", *TCP)
        assert [each.method for each in proxy.requests if TOKEN in each.headers] == ["GET"]
    assert (saved.status, "ofi-tcp: the server does not take its token" in saved.err) == (0, True)
    minio.configure(monkeypatch)
    assert run(s3_location, "verify", "--read-data").status == 0
    refused = run(s3_location, "backup", "disk", "--rdma", "require", *TCP)
    assert refused.failed(1, "set it up on both ends, or give --rdma auto")


@pytest.mark.slow
def test_minio_declines_hipobj_and_stores_nothing(s3_location):
    client = Client(bucket := s3_location.split("/")[2], 60)
    request = Prepare("PUT", bucket, "key", 4096, 0, RcToken(17, bytes(16), 1), 1, 1)
    with pytest.raises(DeclinedError, match="400"), probing(client, "key") as channel:
        channel.send("POST", request.headers(), PREPARE_PATH)
    client.close()
    with contextlib.closing(open_store(f"s3://{bucket}")) as store:
        assert list(store.list("")) == []


@pytest.mark.slow
def test_with_no_device_auto_imports_and_sends_what_off_does(s3_location, run):
    prelude = (
        "import os, sys, blockhaul.runtime.machine as machine\n"
        "machine.has_rdma_device = lambda: False\n"
        "leave = os._exit\n"
        "os._exit = lambda code: (print(*sorted(sys.modules), file=sys.stderr), leave(code))"
    )
    seen = []
    for mode in ("auto", "off"):
        location = f"{s3_location}/{mode}"
        run(location, "init")
        argv = ("backup", "disk", "-r", location, "--key-file", "key", "--json", "--rdma", mode)
        done = spawn(*argv, prelude=prelude)
        seen.append((done.json["requests"], done.err.split()))
    assert seen[0] == seen[1]
    assert "blockhaul.stores.s3.store" in seen[0][1]
    assert not [name for name in seen[0][1] if name.startswith("blockhaul.rdma")]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--rdma", "on"), "give auto, require or off"),
        (("--rdma", "require"), "RDMA is for S3"),
        (("--rdma-transport", "dc"), "give ofi-verbs, hipobj-rc-v2, ofi-shm, ofi-tcp"),
        (("--rdma-address", "eth0"), "not an IP address"),
    ],
)
def test_wrong_flags_are_named_before_anything_is_made(run, flags, message):
    assert run("repo", "init", *flags).failed(2, message)
    assert os.listdir() == ["disk"]


@with_gateway
def test_the_manuals_examples_run(gateway):
    page = (Path(__file__).parents[2] / "docs/rdma.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    done = subprocess.run([sys.executable, "-c", "".join(examples)], capture_output=True, text=True)
    assert (done.stderr, done.stdout) == ("", "ofi-tcp True\n")

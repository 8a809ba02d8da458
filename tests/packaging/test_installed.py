"""The main job and each extra run with only their own dependencies.

The operator's turn is in tests/kubernetes/operator, where a cluster runs.
"""

import ast
import contextlib
import ctypes.util
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from blockhaul import __version__
from tests.cli.harness import CONTENT, REPO, holds
from tests.filesystems.images import ext_of, ntfs_of, xfs_of
from tests.packaging.installs import ROOT, uv
from tests.support.gateway import run_gateway
from tests.support.hub import eventually, running_hub
from tests.support.programs import require, unavailable

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("packaging")]

SPOKE_FILE = """
hub = "{hub}"
state = "state"
repositories.main = {{ location = "repo", key-file = "key" }}
sources = [{{ match = "disk" }}]
"""
NAME_THE_MISSING = """
import pkgutil, sys
for name in sys.argv[1:]:
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        print(name)
"""
SAMPLE_CONFIG = """
from oslo_utils import netutils
netutils.get_my_ipv4 = lambda: "127.0.0.1"
from oslo_config import generator
generator.main(["--namespace", "blockhaul"])
"""
CRC_OF_DIGITS = "from blockhaul.rdma.checksum import *; print(hex(crc64_nvme(b'123456789')))"


@pytest.fixture
def base(install):
    Path("disk").write_bytes(CONTENT)
    return install()


def test_with_no_extra_a_file_and_a_tree_come_back(base, monkeypatch):
    assert base.ok("--version").out.split() == ["blockhaul", __version__]
    Path("tree").mkdir()
    Path("tree/file").write_bytes(CONTENT)
    monkeypatch.setenv("BLOCKHAUL_PASSWORD", "a long password")
    base.ok("init", "-r", "repo")
    for source, restored in ("disk", "disk.new"), ("tree", "tree.new/file"):
        base.ok("backup", source, "--name", source, "-r", "repo", "--metrics-file", "job.prom")
        base.ok("restore", source, f"{source}.new", "-r", "repo")
        assert holds(restored, CONTENT)
    assert "EGRESS" in base.ok("stats", "--cost", "-r", "repo").out  # from a packaged file


@functools.cache
def used_of_the_standard_library():
    used = set()
    for path in (ROOT / "src").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        imported = {it.name for node in nodes if isinstance(node, ast.Import) for it in node.names}
        modules = imported & sys.stdlib_module_names
        for node in nodes:
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
                used.add(f"{node.value.id}:{node.attr}")
    return used


def test_all_that_is_used_of_the_standard_library_is_there(base):
    """A portable build of Python, such as conda's, lacks the newer calls of Linux."""
    used = used_of_the_standard_library()
    assert "os:fsync" in used
    assert base.ok("-c", NAME_THE_MISSING, *used, program="python").out == ""


def test_the_policies_and_the_chart_are_found(base):
    policy = json.loads((base.prefix / "share/blockhaul/iam/backup.json").read_text())
    assert policy["Statement"]
    require("helm")
    helm = ["helm", "template", base.package / "kubernetes/chart", "--include-crds"]
    helm += ["--kube-version=1.30", "--set=image.repository=blockhaul,operator.clusterName=east"]
    rendered = subprocess.run(helm, check=True, stdout=subprocess.PIPE, text=True).stdout
    assert "kind: Deployment" in rendered
    assert "name: backups.blockhaul.io" in rendered


def test_without_its_extra_each_command_names_it(base):
    Path("tenants.toml").touch(0o600)
    for extra, words in [
        ("gateway", ["gateway", ".", "--tenants", "tenants.toml", "--listen", "0"]),
        ("hub", ["hub", "--data", "hub", "--listen", "0"]),
        ("spoke", ["spoke"]),
        ("spoke", ["simulate"]),
        ("kubernetes", ["operator", "--mover-image", "image"]),
    ]:
        outcome = base.run(*words)
        assert outcome.failed(1, f"[{extra}]") or outcome.failed(2, f"[{extra}]"), outcome.err
    assert base.run("migrate", program="blockhaul-cinder").failed(2, "[cinder]")
    assert "[rdma]" in base.run("-c", CRC_OF_DIGITS, program="python").err.splitlines()[-1]


def test_filesystems_reads_ext4_xfs_and_ntfs(install, base, tmp_path):
    extra = install("filesystems")
    base.ok("init", *REPO)
    for make in ext_of, xfs_of, ntfs_of:
        (folder := tmp_path / make.__name__).mkdir()
        base.ok("backup", make(folder, {"file": b"text"}), "--name", "vm", *REPO)
        extra.ok("restore", "latest", folder / "out", "--path", "/file", *REPO)
        assert holds(folder / "out/file", b"text")
    assert base.run("ls", "latest", "/", *REPO).failed(1, "[filesystems]")


def test_gateway_serves_s3_and_rdma(install, base, tmp_path, monkeypatch):
    rdma, tcp = install("rdma"), "--rdma-transport=ofi-tcp"
    assert rdma.ok("-c", CRC_OF_DIGITS, program="python").out == "0xae8b14860a799888\n"
    if not ctypes.util.find_library("fabric"):
        unavailable("libfabric is not installed")
    with contextlib.ExitStack() as stack:
        with install("gateway").as_our_python():
            flags = (tcp, "--rdma-peer", "127.0.0.1")
            gateway = stack.enter_context(run_gateway(tmp_path / "gateway", *flags))
        gateway.configure(monkeypatch)
        repository = ("-r", gateway.location(), "--key-file", "key")
        base.ok("init", *repository)
        saved = rdma.ok("backup", "disk", *repository, "--rdma=require", tcp, "--json").json
        base.ok("restore", "latest", "restored", *repository, "--rdma=off")
    assert saved["rdma"]["transports"] == ["ofi-tcp"]
    assert holds("restored", CONTENT)


def test_hub_serves_its_console_and_has_a_spoke_back_up(install, base, tmp_path, monkeypatch):
    base.ok("init", *REPO)
    with contextlib.ExitStack() as stack:
        with install("hub").as_our_python():
            hub = stack.enter_context(running_hub(tmp_path / "hub"))
        static = ROOT / "src/blockhaul/fleet/console/static"
        for path in (path for path in static.rglob("*") if path.is_file()):
            address = "/" if path.name == "index.html" else f"/console/{path.relative_to(static)}"
            assert hub.request("GET", address) == (200, path.read_text())

        Path("spoke.toml").touch(0o600)
        Path("spoke.toml").write_text(SPOKE_FILE.format(hub=hub.url))
        monkeypatch.setenv("BLOCKHAUL_ENROL_TOKEN", hub.enrolment())
        command = install("spoke").command("spoke", "--config", "spoke.toml")
        stack.callback((spoke := stack.enter_context(subprocess.Popen(command))).kill)
        eventually(lambda: spoke.poll() is not None or hub.call("GET", "/volumes")["items"])
        (volume,) = hub.call("GET", "/volumes")["items"]

        monkeypatch.setenv("BLOCKHAUL_HUB", hub.url)
        monkeypatch.setenv("BLOCKHAUL_HUB_TOKEN", hub.token)
        base.ok("fleet", "jobs", "start", "backup", volume["id"], "--repository=main", "--wait")
    base.ok("restore", "latest", "restored", *REPO)
    assert holds("restored", CONTENT)


def test_cinder_finds_the_options_of_the_driver(built, tmp_path):
    """tests/cinder runs the driver, in the same environment."""
    if not (python := os.environ.get("CINDER_PYTHON")):
        unavailable("CINDER_PYTHON names no Python with Cinder and blockhaul; see docs/cinder.md")
    uv("pip", "install", "--python", python, "--target", tmp_path, "--no-deps", built.wheel)
    command = [python, "-c", SAMPLE_CONFIG]
    sample = subprocess.check_output(command, cwd=tmp_path, env={}, text=True)
    assert "\n[blockhaul]\n" in sample
    assert "\n#key_file = " in sample

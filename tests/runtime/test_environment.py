import pytest

from blockhaul.volumes.libvirt import checkpoints, virsh
from blockhaul.volumes.libvirt.description import Disk
from blockhaul.volumes.lvm import commands
from blockhaul.volumes.qemu import image_tools

SECRETS = ("BLOCKHAUL_PASSWORD", "AWS_SECRET_ACCESS_KEY")
CHAIN = '[{"filename": "/a", "format": "raw", "virtual-size": 512}]'
RUNS = {
    "virsh": lambda: virsh.virsh("uri"),
    "libvirt's qemu-img": lambda: checkpoints.image_chain(Disk("vda", "raw", "/a", None, True)),
    "qemu-img": lambda: image_tools.run("look", "qemu-img"),
    "lvm": lambda: commands.run("look", "lvm"),
}


@pytest.mark.parametrize("tool", RUNS)
def test_a_tool_inherits_no_secret(tool, tmp_path, monkeypatch):
    for program in ("virsh", "qemu-img", "lvm"):
        (tmp_path / program).write_text(f"#!/bin/sh\nexport -p >{tmp_path}/seen; echo '{CHAIN}'\n")
        (tmp_path / program).chmod(0o755)
    for name in (*SECRETS, "HARMLESS"):
        monkeypatch.setenv(name, "value")
    monkeypatch.setenv("PATH", str(tmp_path))
    RUNS[tool]()
    seen = (tmp_path / "seen").read_text()
    assert "HARMLESS" in seen
    assert not [name for name in SECRETS if name in seen]

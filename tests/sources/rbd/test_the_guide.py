"""docs/guides/ceph.md, as written."""

import re

import pytest

from tests.manual.reader import following
from tests.support.volumes import noise

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ceph")]

MIB = 1 << 20


def test_the_guide(ceph, s3_location, tmp_path, monkeypatch):
    def content(image):
        return ceph.call(f"vms/{image}", "read", 0, 16 * MIB)

    ceph.call("", "create_pool", "vms")
    for seed, image in enumerate(["web", "db"]):
        ceph.call("vms/", "create", image, 16 * MIB)
        ceph.call(f"vms/{image}", "write", noise(5 * MIB, seed), MIB)
    # Ceph looks in /etc/ceph by itself.
    keyring = f"[client.backup]\nkeyring = {tmp_path}/ceph.client.backup.keyring\n"
    (tmp_path / "ceph.conf").write_text(ceph.conf.read_text() + keyring)
    monkeypatch.setenv("CEPH_CONF", str(tmp_path / "ceph.conf"))
    replacements = {"s3://backups": s3_location, "/etc/ceph": tmp_path}

    with following("guides/ceph.md", tmp_path, replacements) as reader:
        reader.run("Set up", "Back up")
        ceph.call("vms/web", "write", b"changed", 2 * MIB)
        expected = content("web")
        assert re.search(r"tracking +used", printed := reader.run("Back up the pool"))
        assert "rbd:vms/db" in printed
        ceph.call("vms/web", "write", b"ruined", 3 * MIB)
        reader.run("Restore", "Roll back", "Stop backing it up")
    assert content("web-restored") == content("web") == expected
    assert ceph.call("vms/web", "list_snaps") == []

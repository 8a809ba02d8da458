import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.sources.contract")
pytest_plugins = ["tests.support.guest", "tests.support.minio", "tests.support.moto"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, tmp_path_factory):
    """No test sees the user's repositories, AWS settings, Ceph cluster, libvirt or proxies."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "BLOCKHAUL_", "CEPH_", "LIBVIRT_")) or name.lower().endswith(
            "_proxy"
        ):
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_DATA_HOME", str(home / "data"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(home / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(home / "aws-credentials"))
    monkeypatch.setenv("BOTO_CONFIG", str(home / "boto"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("CEPH_CONF", str(home / "ceph.conf"))
    monkeypatch.setenv("LIBVIRT_DEFAULT_URI", f"qemu+unix:///system?socket={home}/libvirt-sock")


@pytest.fixture
def ceph(running_ceph, isolated_environment, monkeypatch):
    """Each group of tests starts its own `running_ceph`."""
    monkeypatch.setenv("CEPH_CONF", str(running_ceph.conf))
    return running_ceph

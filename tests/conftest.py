import gc
import os
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.sources.contract")
pytest_plugins = ["tests.support.guest", "tests.support.minio", "tests.support.moto"]


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.pluginmanager.has_plugin("hypothesispytest"):  # the guest is spared its import
        from hypothesis import HealthCheck, settings

        untimed = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
        settings.register_profile("seeded", derandomize=True, database=None, **untimed)
        settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Or else Python's collector stalls a test for most of a second, to walk all the others."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    """A group's servers end with it. Idle, they would slow all the tests that follow."""
    is_grouping = item.config.getoption("loadgroup", False)  # only then is a group run in one go
    if is_grouping and nextitem and _group(item) and _group(item) != _group(nextitem):
        return item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
    return None


def _group(item):
    return {mark.args for mark in item.iter_markers("xdist_group")}


@pytest.fixture(scope="session")
def homes(tmp_path_factory):
    return tmp_path_factory.mktemp("homes")


@pytest.fixture(autouse=True)
def isolated_environment(monkeypatch, homes):
    """No test sees the user's repositories, AWS settings, Ceph cluster, libvirt or proxies."""
    for name in list(os.environ):
        if name.startswith(
            ("AWS_", "BLOCKHAUL_", "CEPH_", "LIBVIRT_", "OS_", "PG", "HELM_")
        ) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    home = Path(tempfile.mkdtemp(dir=homes))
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

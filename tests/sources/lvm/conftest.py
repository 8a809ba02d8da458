import pytest

pytest.register_assert_rewrite("tests.sources.lvm.rig", "tests.support.guest")

from tests.sources.lvm.rig import disk, group, pool, site, volume  # noqa: E402, F401


def pytest_configure(config):
    config.pluginmanager.import_plugin("tests.support.guest")

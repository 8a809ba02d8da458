import pytest

pytest.register_assert_rewrite("tests.sources.lvm.rig")

from tests.sources.lvm.rig import disk, group, pool, site, volume  # noqa: E402, F401

import pytest

pytest.register_assert_rewrite("tests.packaging.installs")

from tests.packaging.installs import built, install, installer  # noqa: E402, F401

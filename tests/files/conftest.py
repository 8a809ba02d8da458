import pytest

from tests.support.rig import Rig


@pytest.fixture
def rig():
    return Rig()


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "tree").mkdir()
    return tmp_path / "tree"


@pytest.fixture
def out(tmp_path):
    """Where to restore. It does not exist."""
    return tmp_path / "out"

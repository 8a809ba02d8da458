import importlib.util

import pytest

from tests.filesystems.images import BLOCK
from tests.support.programs import unavailable
from tests.support.rig import Rig


@pytest.fixture
def rig():
    if not all(map(importlib.util.find_spec, ("pyfsext", "pyfsxfs", "pyfsntfs"))):
        unavailable("the extra `filesystems` is not installed")
    return Rig(BLOCK)

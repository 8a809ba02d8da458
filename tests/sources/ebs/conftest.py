import contextlib

import pytest

from blockhaul.runtime.buffers import KIB
from blockhaul.volumes.ebs import client, snapshots
from tests.support.ebs import FakeEbs
from tests.support.rig import Rig


@pytest.fixture
def aws(monkeypatch, isolated_environment):
    """The fake, as the only AWS that this process and its children know. Pauses are short."""
    with contextlib.closing(FakeEbs()) as fake:
        for name, value in fake.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(client, "FIRST_PAUSE", 0.001)
        monkeypatch.setattr(client, "LONGEST_PAUSE", 0.004)
        monkeypatch.setattr(snapshots, "FIRST_POLL", 0.001)
        yield fake


@pytest.fixture
def rig():
    return Rig(64 * KIB)

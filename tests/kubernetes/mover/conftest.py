import contextlib

import pytest

from blockhaul.kubernetes import orders
from tests.kubernetes.mover.rig import ScriptedService


@pytest.fixture
def mounts(tmp_path, monkeypatch):
    """What a pod would have mounted, for a mover's parts that run in this process."""
    folder = tmp_path / "mounts"
    for name in ("SECRET_DIRECTORY", "CEPH_DIRECTORY", "SCRATCH_DIRECTORY"):
        (path := folder / name.partition("_")[0].lower()).mkdir(parents=True)
        monkeypatch.setattr(orders, name, str(path))
    monkeypatch.setattr(orders, "AUDIENCE_TOKEN", str(folder / "token"))
    (folder / "token").write_text("first-token\n")
    return folder


@pytest.fixture(scope="module")
def running_service():
    with contextlib.ExitStack() as stack:
        yield ScriptedService(stack)


@pytest.fixture
def service(running_service, mounts):
    running_service.calls.clear()
    return running_service

import itertools

import pytest

from blockhaul.runtime.buffers import GIB, MIB
from tests.sources.contract import Mirrored, Site
from tests.sources.rbd.disks import RbdDisk
from tests.support.ceph import PROGRAMS, run_ceph
from tests.support.programs import require
from tests.support.volumes import noise

_NUMBERS = itertools.count()


@pytest.fixture(scope="package")
def running_ceph(tmp_path_factory):
    require(*PROGRAMS)
    with run_ceph(tmp_path_factory.mktemp("ceph"), 10 * GIB, watch_timeout=8) as ceph:
        yield ceph


@pytest.fixture
def namespace(ceph):
    """POOL/NAMESPACE, with no image in it."""
    name = f"space{next(_NUMBERS)}"
    ceph.call("rbd/", "namespace_create", name)
    return f"rbd/{name}"


@pytest.fixture
def disk(ceph):
    return RbdDisk(ceph).create()


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site")


@pytest.fixture
def volume(disk):
    volume = Mirrored(disk)
    volume.write(noise(5 * MIB), MIB)
    return volume

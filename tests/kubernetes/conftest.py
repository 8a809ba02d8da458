"""One cluster serves all these tests: mark them `slow` and `xdist_group("kubernetes")`."""

import pytest

from tests.support.ceph import PROGRAMS, run_ceph
from tests.support.programs import require


@pytest.fixture(scope="session")
def running_cluster(tmp_path_factory):
    from tests.support.kube.cluster import run_cluster  # slow to import

    require(*PROGRAMS)
    with (
        run_ceph(tmp_path_factory.mktemp("ceph")) as ceph,
        run_cluster(tmp_path_factory.mktemp("kube"), ceph) as cluster,
    ):
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.reset()

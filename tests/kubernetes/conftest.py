"""One cluster serves all these tests: mark them `slow` and `xdist_group("kubernetes")`."""

import os

import pytest

from tests.support.ceph import PROGRAMS, run_ceph
from tests.support.programs import require, unavailable


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except BaseException as error:
        if cluster := item.funcargs.get("cluster"):
            error.add_note("\n".join([*cluster.kubelet.describe_unfinished(), *cluster.csi.errors]))
        raise


@pytest.fixture(scope="session")
def running_cluster(tmp_path_factory):
    from tests.support.kube.cluster import run_cluster  # slow to import

    require(*PROGRAMS)
    if os.geteuid():
        unavailable("volumes are loop devices, which need root")
    with (
        run_ceph(tmp_path_factory.mktemp("ceph")) as ceph,
        run_cluster(tmp_path_factory.mktemp("kube"), ceph) as cluster,
    ):
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.reset()

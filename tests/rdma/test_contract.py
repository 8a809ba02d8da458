"""The contract of a store, through the gateway, with every payload that can go by RDMA."""

import contextlib

import pytest

from blockhaul.stores.location import open_store
from blockhaul.stores.rdma import Rdma
from tests.rdma.rig import IN_GUEST, WITH_GATEWAY
from tests.stores.test_contract import *  # noqa: F403


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("ofi-tcp", marks=WITH_GATEWAY),
        pytest.param("ofi-shm", marks=WITH_GATEWAY),
        pytest.param("ofi-verbs", marks=IN_GUEST),
        pytest.param("hipobj-rc-v2", marks=IN_GUEST),
    ],
)
def shared_store(request, running_gateway):
    """One for all the tests, since setting a transport up is slow in the guest."""
    with pytest.MonkeyPatch.context() as patch:
        running_gateway.configure(patch)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, str(running_gateway.folder / "absent"))
        for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "http_proxy", "HTTP_PROXY"):
            patch.delenv(name, raising=False)
        store = open_store(
            running_gateway.location(), 120, Rdma("require", transport=request.param, least=1)
        )
    with contextlib.closing(store):
        yield store


@pytest.fixture
def store(shared_store, gateway):
    yield shared_store
    for found in list(shared_store.list("")):
        shared_store.delete(found.name)

"""The contract of every store, through the gateway: over HTTP and TLS, and in front of MinIO."""

import shutil
from pathlib import Path

import pytest

from blockhaul.stores.s3.store import S3Store
from tests.stores import test_contract as contract

pytestmark = [pytest.mark.xdist_group("gateway"), pytest.mark.slow]

globals().update({name: test for name, test in vars(contract).items() if name.startswith("test_")})


@pytest.fixture(scope="module")
def opened():
    """One store for each gateway, since to open one takes longer than most of these tests."""
    stores = {}
    yield stores
    for each in stores.values():
        each.close()


@pytest.fixture
def store(any_gateway, opened, monkeypatch):
    any_gateway.configure(monkeypatch)
    if any_gateway.endpoint not in opened:
        opened[any_gateway.endpoint] = S3Store(any_gateway.location(), timeout=60)
    yield (store := opened[any_gateway.endpoint])
    for found in list(store.list("")):
        store.delete(found.name)
    if isinstance(any_gateway.store, Path):  # a folder would stand in the way of a key
        shutil.rmtree(any_gateway.store / store.location.rpartition("/")[2], ignore_errors=True)

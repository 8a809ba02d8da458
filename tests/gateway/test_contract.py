"""The contract of every store, through the gateway: over HTTP and TLS, and in front of MinIO."""

import contextlib

import pytest

from blockhaul.stores.s3.store import S3Store
from tests.stores import test_contract as contract

pytestmark = [pytest.mark.xdist_group("gateway"), pytest.mark.slow]

globals().update({name: test for name, test in vars(contract).items() if name.startswith("test_")})


@pytest.fixture
def store(any_gateway, monkeypatch):
    any_gateway.configure(monkeypatch)
    with contextlib.closing(S3Store(any_gateway.location(), timeout=60)) as store:
        yield store

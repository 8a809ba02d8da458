import contextlib

import pytest

from blockhaul.stores.s3.store import S3Store
from tests.support.s3_proxy import S3Proxy


@pytest.fixture
def proxy(minio, s3_location, monkeypatch):
    with S3Proxy(minio.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture
def connect(proxy, s3_location):
    """Opens a store with the settings of that moment: by default, behind `proxy`."""
    with contextlib.ExitStack() as stack:
        yield lambda location=s3_location, timeout=30: stack.enter_context(
            contextlib.closing(S3Store(location, timeout=timeout))
        )


@pytest.fixture
def store(connect):
    return connect()

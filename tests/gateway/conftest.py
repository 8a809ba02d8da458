"""Most tests share one gateway, and have a prefix of their own there."""

import os

import pytest

from tests.support.gateway import run_gateway
from tests.support.minio import ACCESS_KEY, REGION, SECRET_KEY

TENANTS = {
    "alice": {"prefix": "alice", "role": "maintain"},
    "alice-reads": {"prefix": "alice", "role": "read"},
    "agent": {"prefix": "site", "role": "append-only"},
    "site-reads": {"prefix": "site", "role": "read"},
    "small": {"prefix": "small", "role": "maintain", "quota": "1M"},
    "raced": {"prefix": "raced", "role": "maintain", "quota": "1M"},
    "slow": {"prefix": "slow", "role": "maintain", "rate": "10KiB/s"},
}


@pytest.fixture(scope="package")
def gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    with run_gateway(folder, "--access-log", folder / "access.log", tenants=TENANTS) as running:
        yield running


@pytest.fixture(scope="package")
def tls_gateway(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls-gateway")
    with run_gateway(folder, "--processes", 2, tenants=TENANTS, tls=True) as running:
        yield running


@pytest.fixture(scope="package")
def s3_gateway(tmp_path_factory, minio):
    environment = {
        "AWS_ENDPOINT_URL": minio.endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": REGION,
    }
    folder, store = tmp_path_factory.mktemp("s3-gateway"), f"s3://{minio.make_bucket()}/behind"
    flags = ("--memory", "16M")
    with run_gateway(folder, *flags, store=store, tenants=TENANTS, environment=environment) as each:
        yield each


@pytest.fixture(
    params=[
        "gateway",
        pytest.param("tls_gateway", marks=pytest.mark.slow),
        pytest.param("s3_gateway", marks=pytest.mark.slow),
    ]
)
def any_gateway(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["gateway", pytest.param("s3_gateway", marks=pytest.mark.slow)])
def either_store(request):
    """A gateway in front of each kind of store, for what TLS has no bearing on."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def key():
    """A new one, of the tenant alice."""
    return f"alice/{os.urandom(6).hex()}"

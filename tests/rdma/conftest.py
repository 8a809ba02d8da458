import contextlib
import resource
import subprocess

import pytest

from blockhaul.rdma.client import open_transport
from blockhaul.rdma.errors import UnavailableError
from blockhaul.rdma.server import RdmaServer
from blockhaul.rdma.transports import HARDWARE, SOFTWARE
from tests.rdma.rig import ADDRESS
from tests.support.gateway import run_gateway
from tests.support.guest import IS_INSIDE
from tests.support.programs import unavailable
from tests.support.s3_proxy import S3Proxy


@pytest.fixture(scope="session")
def offered():
    """The transports that run here. In the guest, those are the two of Soft-RoCE."""
    if IS_INSIDE:
        subprocess.run(["modprobe", "-a", "rdma_rxe", "rdma_ucm", "ib_uverbs"], check=True)
        subprocess.run(["rdma", "link", "add", "rxe0", "type", "rxe", "netdev", "eth0"], check=True)
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
        return HARDWARE
    try:
        RdmaServer(SOFTWARE).close()
    except UnavailableError as error:
        unavailable(str(error))
    return SOFTWARE


@pytest.fixture
def server(name, offered):
    with contextlib.closing(RdmaServer([name], timeout=60)) as server:
        yield server


@pytest.fixture
def hasty_server(name, offered):
    """For transfers that must fail, which some providers show only by silence."""
    with contextlib.closing(RdmaServer([name], timeout=1 if IS_INSIDE else 0.2)) as server:
        yield server


@pytest.fixture
def transport(name, offered):
    with contextlib.closing(open_transport(name, ADDRESS)) as transport:
        yield transport


@pytest.fixture(scope="session")
def running_gateway(tmp_path_factory, offered):
    flags = [f"--rdma-transport={name}" for name in offered]
    flags += ["--rdma-peer", ADDRESS, "--processes", "1" if IS_INSIDE else "2"]
    tenants = {name: {"prefix": name, "role": "append-only"} for name in offered}
    with run_gateway(tmp_path_factory.mktemp("gateway"), *flags, tenants=tenants) as gateway:
        yield gateway
        gateway.process.terminate()  # if it is killed, shm leaves files behind
        gateway.process.wait(60)


@pytest.fixture
def gateway(running_gateway, isolated_environment, monkeypatch):
    running_gateway.configure(monkeypatch)
    return running_gateway


@pytest.fixture
def proxy(gateway, monkeypatch):
    with S3Proxy(gateway.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy

import contextlib

import pytest

from blockhaul.export.listening import Listening
from blockhaul.export.nvme import Namespace, NvmeTarget, Subsystem
from tests.export.clock import clock  # noqa: F401
from tests.export.nvme.rig import NQN, MemoryDisk
from tests.support.nvme import Host


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def disk():
    return MemoryDisk()


@pytest.fixture
def serve(stack, warnings):
    """Starts a target for subsystems, or for one disk, and returns its address."""

    def serve(*served, address="127.0.0.1:0", **options):
        subsystems = [
            each if isinstance(each, Subsystem) else Subsystem(NQN, [Namespace(each)])
            for each in served
        ]
        target = NvmeTarget(subsystems, Listening(address, warn=warnings.append, **options))
        return stack.enter_context(contextlib.closing(target)).address

    return serve


@pytest.fixture
def connect(stack):
    return lambda address, nqn=NQN, **options: stack.enter_context(Host(address, nqn, **options))


@pytest.fixture
def address(serve, disk):
    return serve(disk)


@pytest.fixture
def host(connect, address):
    return connect(address)


@pytest.fixture
def queue(host):
    return host.io_queue()

import contextlib
import ipaddress
from itertools import count

import pytest

from blockhaul.export import listening
from tests.export.clock import clock  # noqa: F401
from tests.export.nbd.rig import Rig


@pytest.fixture(autouse=True)
def withheld(monkeypatch):
    """The addresses that would have been bound. If the rule breaks, still none of them is."""
    addresses, bind = [], listening.bind

    def bind_loopback(address):
        if isinstance(address, str) or ipaddress.ip_address(address[0]).is_loopback:
            return bind(address)
        addresses.append(address)
        return bind(("127.0.0.1", 0))

    monkeypatch.setattr(listening, "bind", bind_loopback)
    return addresses


@pytest.fixture
def sockets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")  # a socket's path must be short
    return (str(folder / f"s{number}") for number in count())


@pytest.fixture
def rig():
    with contextlib.ExitStack() as stack:
        yield Rig(stack)

"""Runs `python -m blockhaul …` with queue pairs that move nothing and report success.

That is enough to test the routes of hipobj-rc-v2 with no device. tests/rdma has real transfers.
"""

import sys
from types import SimpleNamespace

from blockhaul.cli.main import run
from blockhaul.rdma.verbs import server
from blockhaul.rdma.wire import RcToken


class IdlePair:
    token, psn, address, key = RcToken(1, bytes(16), 1), 1, 1, 1

    def __init__(self, port, buffer, **_):
        self._size = len(buffer)

    def wait(self, *_):
        return self._size

    def close(self, *_):
        pass

    connect = start_write = close


if __name__ == "__main__":
    server.QueuePair, server.find_ports = IdlePair, lambda _: [SimpleNamespace(address=None)]
    del sys.argv[1:4]
    run()

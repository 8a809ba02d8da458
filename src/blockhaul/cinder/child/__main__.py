"""Takes orders until the driver is gone. Its log goes to stderr, which the driver reads."""

import logging
import os
import signal
import socket
import sys
import threading

import msgspec

from blockhaul.cinder.child.server import Server
from blockhaul.cinder.messages import Settings
from blockhaul.runtime import cpu_clock
from blockhaul.runtime.buffers import limit_heaps


def main() -> None:
    limit_heaps()
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("blockhaul").setLevel(logging.INFO)
    control = socket.socket(fileno=sys.stdin.fileno())
    control.setblocking(True)  # eventlet makes no other kind than non-blocking
    first = b""
    while not first.endswith(b"\n"):  # a longer read would drop an order's descriptors
        first += control.recv(1) or sys.exit(1)
    settings = msgspec.json.decode(first, type=Settings)
    os.environ.update(settings.environment)
    cpu_clock.count_whole_process()
    server = Server(settings)
    signal.signal(signal.SIGTERM, lambda *_: control.shutdown(socket.SHUT_RD))
    try:
        while descriptors := socket.recv_fds(control, 1, 2)[1]:
            threading.Thread(target=server.serve, args=descriptors, daemon=True).start()
    except ConnectionError:
        pass
    server.stop()
    os._exit(0)  # a stalled request must not keep it alive


if __name__ == "__main__":
    main()

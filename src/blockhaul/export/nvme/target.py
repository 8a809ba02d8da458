"""Listening for NVMe/TCP hosts, and taking each connection to the queue that it asks to be."""

import contextlib
import ipaddress
import socket
import time
from collections.abc import Sequence

from blockhaul.export.listening import Listener, Listening, Server
from blockhaul.export.nvme.admin_queue import AdminQueue
from blockhaul.export.nvme.controllers import Controller, Controllers
from blockhaul.export.nvme.io_queue import IoQueue
from blockhaul.export.nvme.link import Link
from blockhaul.export.nvme.queue_pair import QueuePair, Request
from blockhaul.export.nvme.subsystems import Subsystem, check_subsystems
from blockhaul.export.request_buffers import Buffers
from blockhaul.runtime.addresses import parse_address
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import UsageError
from blockhaul.wire.nvme import commands, pages
from blockhaul.wire.nvme.commands import CommandError, Connect, Fabrics, Status
from blockhaul.wire.nvme.pdus import ProtocolError

_POOLED = 32 * MIB
_GUARD = "--allow-host NQN"


class NvmeTarget(Server):
    """Serves subsystems, and the discovery service that lists them, on one port.

    It listens beyond loopback if every subsystem names its hosts, or `listening` allows it.
    """

    def __init__(self, subsystems: Sequence[Subsystem], listening: Listening) -> None:
        check_subsystems(subsystems)
        if isinstance(parse_address(listening.address), str):
            raise UsageError("NVMe/TCP needs HOST:PORT, such as 127.0.0.1:4420, and not a socket")
        has_guard = all(subsystem.hosts for subsystem in subsystems)
        self._listener = Listener(listening, self._serve, has_guard=has_guard, guard=_GUARD)
        self._timeout = listening.timeout
        self._controllers = Controllers(subsystems, self._listener.warn)
        self._buffers = Buffers(_POOLED)
        self._generation = int(time.time())  # a restart may have changed the subsystems
        self.address = self._listener.address
        self._listener.start()
        for subsystem in subsystems:
            self._warn_of_tails(subsystem)

    def close(self) -> None:
        self._listener.close()

    def _warn_of_tails(self, subsystem: Subsystem) -> None:
        for namespace in subsystem.namespaces:
            if (tail := namespace.disk.size - namespace.blocks * namespace.block_size) > 0:
                self._listener.warn_of_disk(
                    f"the last {tail} bytes of namespace {namespace.nsid} of {subsystem.nqn} fill "
                    "no block, so hosts do not see them; export it read-only or over NBD for those"
                )

    def _serve(self, client: socket.socket, name: str) -> None:
        pair = QueuePair(Link(client, self._timeout))
        with contextlib.ExitStack() as stack:
            try:
                connect, controller = self._handshake(pair, name, stack)
                queue = self._queue(pair, connect, controller, client)
                stack.callback(queue.drain)
                queue.run()
            except EOFError:
                self._listener.warn(f"{name} left with a protocol error; see that host's log")
            except ProtocolError as error:
                with contextlib.suppress(OSError), pair.link.turn:
                    pair.link.send([error.encode()])
                    pair.link.close()
                raise
            finally:
                pair.link.close()

    def _queue(
        self, pair: QueuePair, connect: Connect, controller: Controller, client: socket.socket
    ) -> IoQueue | AdminQueue:
        controllers, warn = self._controllers, self._listener.warn_of_disk
        if connect.queue:
            return IoQueue(pair, controller, self._buffers, warn)

        def discovery() -> bytes:
            address, port = client.getsockname()[:2]  # as this host reaches us, and no wildcard
            nqns = controllers.visible_to(controller.host)
            return pages.discovery(self._generation, nqns, ipaddress.ip_address(address), port)

        return AdminQueue(pair, controller, controllers, connect.keep_alive_ms, discovery, warn)

    def _handshake(
        self, pair: QueuePair, name: str, stack: contextlib.ExitStack
    ) -> tuple[Connect, Controller]:
        """The queue belongs to its controller until `stack` ends."""
        deadline = time.monotonic() + self._timeout
        pair.greet()
        while time.monotonic() < deadline:
            if (request := pair.receive_whole()) is None:
                continue
            try:
                connect = _connect_of(request)
                controller = stack.enter_context(self._controllers.joined(connect, pair.link, name))
            except CommandError as error:
                request.fail(error.status)
                pair.answer(request, result=error.result)
            else:
                pair.number(connect)
                pair.answer(request, result=controller.id)
                return connect, controller
        raise TimeoutError(f"it did not connect to a subsystem within {self._timeout:g} s")


def _connect_of(request: Request) -> Connect:
    if request.status or request.command.fabrics_type != Fabrics.CONNECT:
        raise CommandError(Status.SEQUENCE_ERROR)
    if len(request.data) != commands.CONNECT_DATA_SIZE:
        raise CommandError(Status.SGL_LENGTH)
    return Connect.decode(request.command, request.data)

"""Controllers: each ties one host's connections to a subsystem, and ends with its admin queue.

A host that reconnects repeats its unanswered writes, and then goes on to newer ones. So it gets no
new I/O queue while a request from one of its closed ones could still reach a disk.
"""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from blockhaul.export.nvme.link import Link
from blockhaul.export.nvme.subsystems import Subsystem
from blockhaul.wire.nvme import commands
from blockhaul.wire.nvme.commands import CommandError, Connect, ConnectField, Host, Status

_DISCOVERY = Subsystem(commands.DISCOVERY_NQN, ())
_LONGEST_DRAIN = 5.0


class Controller:
    def __init__(self, cntlid: int, subsystem: Subsystem, host: Host) -> None:
        self.id = cntlid
        self.subsystem = subsystem
        self.host = host
        self.is_discovery = subsystem is _DISCOVERY
        self.is_enabled = False
        self.caches_writes = True
        self.heard_at = time.monotonic()
        self.io_queues: dict[int, Link] = {}


class Controllers:
    """Those of one target. Safe to call from many threads."""

    def __init__(self, subsystems: Sequence[Subsystem], warn: Callable[[str], None]) -> None:
        self._subsystems = {subsystem.nqn: subsystem for subsystem in subsystems}
        self._warn = warn
        self._controllers: dict[int, Controller] = {}
        self._changed = threading.Condition()
        # Hosts refuse two controllers with one id, and another target may serve the same subsystem.
        self._last_id = random.SystemRandom().randrange(commands.MAX_CONTROLLER)

    def visible_to(self, host: Host) -> list[str]:
        return [nqn for nqn, subsystem in self._subsystems.items() if subsystem.admits(host.nqn)]

    @contextlib.contextmanager
    def joined(self, connect: Connect, link: Link, name: str) -> Iterator[Controller]:
        """The controller of a new queue, or CommandError. Leave once no request is at a disk."""
        subsystem = self._subsystem(connect, name)
        with self._changed:
            if connect.queue:
                controller = self._attach(subsystem, connect, link)
            else:
                controller = self._create(subsystem, connect)
        try:
            yield controller
        finally:
            with self._changed:
                if connect.queue:
                    del controller.io_queues[connect.queue]
                    self._changed.notify_all()
                else:
                    self.disable(controller)
                    self._changed.wait_for(lambda: not controller.io_queues)
                    del self._controllers[controller.id]

    def disable(self, controller: Controller) -> None:
        with self._changed:
            controller.is_enabled = False
            for link in controller.io_queues.values():
                link.close()

    def _subsystem(self, connect: Connect, name: str) -> Subsystem:
        if connect.subsystem == commands.DISCOVERY_NQN:
            return _DISCOVERY
        subsystem = self._subsystems.get(connect.subsystem)
        if subsystem is None:
            self._warn(f"refused {name}, since no subsystem is named {connect.subsystem}")
            raise ConnectField.SUBSYSTEM.refusal()
        if not subsystem.admits(connect.host.nqn):
            self._warn(f"refused {name}, since {connect.host.nqn} is no host of {subsystem.nqn}")
            raise CommandError(Status.CONNECT_HOST)
        return subsystem

    def _create(self, subsystem: Subsystem, connect: Connect) -> Controller:
        if connect.controller != commands.ANY_CONTROLLER:
            raise ConnectField.CONTROLLER.refusal()
        for _ in range(commands.MAX_CONTROLLER):
            cntlid = self._last_id = self._last_id % commands.MAX_CONTROLLER + 1
            if cntlid not in self._controllers:
                self._controllers[cntlid] = Controller(cntlid, subsystem, connect.host)
                return self._controllers[cntlid]
        raise CommandError(Status.CONNECT_BUSY)

    def _attach(self, subsystem: Subsystem, connect: Connect, link: Link) -> Controller:
        patience = min(_LONGEST_DRAIN, link.timeout)
        if not self._changed.wait_for(lambda: self._is_drained(subsystem, connect.host), patience):
            raise CommandError(Status.CONNECT_BUSY)
        controller = self._controllers.get(connect.controller)
        if controller is None or controller.subsystem is not subsystem:
            raise ConnectField.CONTROLLER.refusal()
        if controller.host != connect.host:
            raise ConnectField.HOST.refusal()
        most = 0 if controller.is_discovery else commands.MAX_IO_QUEUES
        if (
            not controller.is_enabled
            or connect.queue > most
            or connect.queue in controller.io_queues
        ):
            raise ConnectField.QUEUE.refusal()
        controller.io_queues[connect.queue] = link
        return controller

    def _is_drained(self, subsystem: Subsystem, host: Host) -> bool:
        return not any(
            link.is_closed
            for controller in self._controllers.values()
            if controller.subsystem is subsystem and controller.host == host
            for link in controller.io_queues.values()
        )

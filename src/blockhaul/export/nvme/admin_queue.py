"""A controller's admin queue. It never waits for a disk, so Keep Alive is answered at once."""

import threading
import time
from collections.abc import Callable
from enum import IntEnum

from blockhaul.export.failures import failure_text
from blockhaul.export.nvme import block_commands, reports
from blockhaul.export.nvme.controllers import Controller, Controllers
from blockhaul.export.nvme.queue_pair import QueuePair, Request
from blockhaul.wire.nvme import commands, pages
from blockhaul.wire.nvme.commands import Admin, Command, CommandError, Fabrics, Property, Status

_DISCOVERY_KEEP_ALIVE_MS = 120_000
_ENABLE, _SHUT_DOWN = 1, 3 << 14  # of the configuration
_READY, _FATAL, _SHUTTING_DOWN, _IS_SHUT_DOWN = 1, 2, 4, 8  # of the status
_NOT_ABORTED = 1


class _Feature(IntEnum):
    ARBITRATION = 0x01
    POWER = 0x02
    TEMPERATURE = 0x04
    ERROR_RECOVERY = 0x05
    WRITE_CACHE = 0x06
    QUEUES = 0x07
    ATOMICITY = 0x0A
    EVENTS = 0x0B
    KEEP_ALIVE = 0x0F
    HOST_ID = 0x81


class AdminQueue:
    def __init__(
        self,
        pair: QueuePair,
        controller: Controller,
        controllers: Controllers,
        keep_alive_ms: int,
        discovery: Callable[[], bytes],
        warn: Callable[[str], None],
    ) -> None:
        self._pair = pair
        self._controller = controller
        self._controllers = controllers
        self._keep_alive_ms = keep_alive_ms
        self._discovery = discovery
        self._warn = warn
        self._configuration = self._shutdown_status = 0
        self._flusher: threading.Thread | None = None
        self._event_requests: list[Request] = []
        self._features = self._default_features()

    def run(self) -> None:
        while True:
            if request := self._pair.receive_whole():
                self._controller.heard_at = time.monotonic()
                self._serve(request)
            else:
                self._check_alive()

    def drain(self) -> None:
        """Once the link is closed, close the I/O queues and wait for a flush that has begun."""
        self._controllers.disable(self._controller)
        if self._flusher:
            self._flusher.join()

    def _default_features(self) -> dict[int, int]:
        features: dict[int, int] = {_Feature.EVENTS: 0, _Feature.KEEP_ALIVE: self._keep_alive_ms}
        if self._controller.is_discovery:
            return features
        return {
            **dict.fromkeys(_Feature, 0),
            _Feature.TEMPERATURE: pages.WARNING_KELVIN,
            _Feature.WRITE_CACHE: 1,
            _Feature.QUEUES: (commands.MAX_IO_QUEUES - 1) * 0x1_0001,
            **features,
        }

    def _check_alive(self) -> None:
        limit = self._features[_Feature.KEEP_ALIVE]
        if self._controller.is_discovery:
            limit = limit or _DISCOVERY_KEEP_ALIVE_MS
        silence_ms = 1000 * (time.monotonic() - self._controller.heard_at)
        if limit and silence_ms > limit + pages.KEEP_ALIVE_GRAIN_MS:
            raise TimeoutError(f"it sent no keep-alive within {limit / 1000:g} s")

    def _serve(self, request: Request) -> None:
        command, data, result = request.command, b"", 0
        try:
            if request.status:
                raise CommandError(request.status)
            if command.opcode == commands.FABRICS:
                result = self._property(command)
            elif not self._controller.is_enabled:
                raise CommandError(Status.SEQUENCE_ERROR)
            elif command.opcode == Admin.EVENT_REQUEST:
                if len(self._event_requests) == commands.MAX_EVENT_REQUESTS:
                    raise CommandError(Status.EVENT_LIMIT)
                self._event_requests.append(request)  # nothing changes while a target runs
                return
            elif isinstance(answer := self._execute(command), int):
                result = answer
            elif command.sgl_type != commands.SGL_TRANSPORT:
                raise CommandError(Status.SGL_TYPE)
            elif command.sgl_length < len(answer):
                raise CommandError(Status.SGL_LENGTH)
            else:
                data = answer
        except CommandError as error:
            request.fail(error.status)
        self._pair.answer(request, data, result)

    def _execute(self, command: Command) -> int | bytes:
        match command.opcode:
            case Admin.KEEP_ALIVE:
                return 0
            case Admin.IDENTIFY:
                return reports.identify(self._controller, command)
            case Admin.GET_LOG_PAGE:
                return reports.log_page(self._controller, command, self._discovery)
            case Admin.GET_FEATURES:
                feature = self._feature(command)
                is_data = feature == _Feature.HOST_ID
                return self._controller.host.id if is_data else self._features[feature]
            case Admin.SET_FEATURES:
                return self._set_feature(command)
            case Admin.ABORT:
                return _NOT_ABORTED
        raise CommandError(Status.INVALID_OPCODE)

    def _feature(self, command: Command) -> int:
        if (feature := command.cdw10 & 0xFF) not in self._features:
            raise CommandError(Status.INVALID_FIELD)
        return feature

    def _set_feature(self, command: Command) -> int:
        feature, value = self._feature(command), command.cdw11
        if command.cdw10 >> 31:
            raise CommandError(Status.NOT_SAVEABLE)
        if feature == _Feature.HOST_ID:
            raise CommandError(Status.SEQUENCE_ERROR)  # Connect has set it
        if feature == _Feature.QUEUES:
            if 0xFFFF in divmod(value, 1 << 16):
                raise CommandError(Status.INVALID_FIELD)
            if self._controller.io_queues:
                raise CommandError(Status.SEQUENCE_ERROR)
            return self._features[feature]
        if feature == _Feature.WRITE_CACHE:
            self._controller.caches_writes = bool(value & 1)
        self._features[feature] = value
        return 0

    def _property(self, command: Command) -> int:
        if command.fabrics_type == Fabrics.CONNECT:
            raise CommandError(Status.SEQUENCE_ERROR)
        if command.fabrics_type not in (Fabrics.PROPERTY_GET, Fabrics.PROPERTY_SET):
            raise CommandError(Status.INVALID_OPCODE)
        offset, is_wide = command.cdw11, command.cdw10 & 7
        if is_wide != (offset == Property.CAPABILITIES):
            raise CommandError(Status.INVALID_FIELD)
        match command.fabrics_type, offset:
            case Fabrics.PROPERTY_GET, Property.CAPABILITIES:
                return pages.CAPABILITIES
            case Fabrics.PROPERTY_GET, Property.VERSION:
                return pages.VERSION
            case Fabrics.PROPERTY_GET, Property.CONFIGURATION:
                return self._configuration
            case Fabrics.PROPERTY_GET, Property.STATUS:
                return self._status()
            case Fabrics.PROPERTY_SET, Property.CONFIGURATION:
                self._configure(command.cdw12)
                return 0
        raise CommandError(Status.INVALID_FIELD)

    def _status(self) -> int:
        """A reset is complete only when no request is left at a disk."""
        is_ready = self._controller.is_enabled or self._controller.io_queues
        return _READY * bool(is_ready) | self._shutdown_status

    def _configure(self, value: int) -> None:
        old, self._configuration = self._configuration, value
        if old & _ENABLE and not value & _ENABLE:
            self._controllers.disable(self._controller)
            self._features, self._controller.caches_writes = self._default_features(), True
            while self._event_requests:
                self._pair.forget(self._event_requests.pop())
        elif value & _ENABLE and not old & _ENABLE:
            self._controller.is_enabled = True
            if self._shutdown_status != _SHUTTING_DOWN:
                self._shutdown_status = 0
        if value & _SHUT_DOWN and not old & _SHUT_DOWN and self._shutdown_status != _SHUTTING_DOWN:
            self._shutdown_status = _SHUTTING_DOWN
            flusher = threading.Thread(target=self._shut_down, name="blockhaul-flush", daemon=True)
            flusher.start()
            self._flusher = flusher

    def _shut_down(self) -> None:
        try:
            block_commands.flush(self._controller.subsystem.namespaces)
        except Exception as error:
            self._warn(f"{self._controller.subsystem.nqn}: {failure_text('flush', 0, 0, error)}")
            self._shutdown_status = _FATAL
        else:
            self._shutdown_status = _IS_SHUT_DOWN

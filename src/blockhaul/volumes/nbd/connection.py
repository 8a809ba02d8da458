"""One connection to an export, with the requests of many threads in flight at once.

One thread receives all replies, straight into the callers' buffers. A call returns only once that
thread is done with its buffer. After a fault of the connection every call fails: we do not
reconnect, since nothing would prove that the export is still in the same state.
"""

import contextlib
import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from blockhaul.runtime.errors import BlockhaulError, CancelledError, VolumeError
from blockhaul.volumes.nbd.handshake import RefusedError, Tls, negotiate
from blockhaul.volumes.nbd.stream import Address, Stream
from blockhaul.wire import nbd
from blockhaul.wire.nbd import Command, ProtocolError
from blockhaul.wire.nbd_replies import Exchange, Replies

_WINDOW = 16  # of one call's requests
_SLOW_COMMANDS = (Command.FLUSH, Command.WRITE_ZEROES)
_SLOW_PATIENCE = 10
_VERBS = {
    Command.READ: "read",
    Command.WRITE: "write",
    Command.WRITE_ZEROES: "zero",
    Command.BLOCK_STATUS: "map",
}


@dataclass(frozen=True)
class Endpoint:
    address: Address
    export: str
    label: str
    tls: Tls | None
    timeout: float
    check: Callable[[], None]


class Connection:
    def __init__(self, endpoint: Endpoint, contexts: Sequence[str]) -> None:
        self._label = endpoint.label
        try:
            with contextlib.ExitStack() as stack:
                self._stream = Stream(endpoint.address, endpoint.timeout, endpoint.check)
                stack.callback(self._stream.close)
                self.export = negotiate(self._stream, endpoint.export, contexts, endpoint.tls)
                stack.pop_all()
        except (OSError, ProtocolError, RefusedError) as error:
            raise VolumeError(f"cannot open {self._label}: {_explain(error)}") from error
        self._replies = Replies(
            structured=self.export.structured, contexts=self.export.contexts.values()
        )
        self._lock = threading.Lock()
        self._sending = threading.Lock()
        self._waiting: dict[Exchange, threading.Lock] = {}  # each is held until its reply is in
        self._fault: BaseException | None = None
        self._has_ended = False
        self._stream.on_idle = self._on_idle
        self._receiver = threading.Thread(target=self._receive, name="blockhaul-nbd", daemon=True)
        self._receiver.start()

    def run(self, exchanges: Iterable[Exchange]) -> None:
        deque(self.results(exchanges), maxlen=0)

    def results(self, exchanges: Iterable[Exchange]) -> Iterator[Exchange]:
        """In order, while later ones are in flight."""
        sent: deque[tuple[Exchange, threading.Lock]] = deque()
        try:
            for exchange in exchanges:
                sent.append((exchange, self._send(exchange)))
                if len(sent) == _WINDOW:
                    yield self._oldest(sent)
            while sent:
                yield self._oldest(sent)
        except (BlockhaulError, GeneratorExit):
            for _, done in sent:
                done.acquire()
            raise
        except BaseException as error:  # Ctrl-C may have cut a request in two
            self._break(error)
            self._receiver.join()
            raise

    def close(self) -> None:
        if self._fault is None and not self._waiting:
            self._stream.on_idle = self._stream.give_up_if_late
            with contextlib.suppress(OSError, CancelledError), self._sending:
                self._stream.send(nbd.Request(0, Command.DISCONNECT, 0, 0, 0).encode())
        self._break(ConnectionError("the connection is closed"))
        self._receiver.join()
        with self._sending:
            self._stream.close()

    def _send(self, exchange: Exchange) -> threading.Lock:
        done = threading.Lock()
        with self._sending:
            with self._lock:
                if self._has_ended:
                    raise self._broken()
                if not self._waiting:
                    self._stream.last_active = time.monotonic()
                done.acquire()
                self._waiting[exchange] = done
            try:
                self._stream.send(self._replies.request(exchange))
                if exchange.command == Command.WRITE:
                    self._stream.send(exchange.buffer)
            except (OSError, CancelledError) as error:
                self._break(error)
        return done

    def _oldest(self, sent: deque[tuple[Exchange, threading.Lock]]) -> Exchange:
        exchange, done = sent.popleft()
        done.acquire()
        if exchange in self._waiting:
            raise self._broken()
        if exchange.failure:
            raise self._refusal(exchange, exchange.failure)
        return exchange

    def _receive(self) -> None:
        try:
            while True:
                reply = self._replies.next_reply()
                try:
                    while True:
                        self._stream.fill(next(reply))
                except StopIteration as end:
                    with self._lock:
                        self._waiting.pop(end.value).release()
        except BaseException as error:
            self._break(error)
        with self._lock:
            self._has_ended = True
            for done in self._waiting.values():
                done.release()

    def _on_idle(self) -> None:
        with self._lock:
            commands = {exchange.command for exchange in self._waiting}
        if commands:
            is_slow = not commands.isdisjoint(_SLOW_COMMANDS)
            self._stream.give_up_if_late(_SLOW_PATIENCE if is_slow else 1)

    def _break(self, error: BaseException) -> None:
        with self._lock:
            self._fault = self._fault or error
        self._stream.shut_down()

    def _broken(self) -> BlockhaulError:
        if isinstance(self._fault, CancelledError | KeyboardInterrupt):
            return CancelledError("the job was stopped")
        return VolumeError(f"lost {self._label}: {_explain(self._fault)}")

    def _refusal(self, exchange: Exchange, failure: nbd.Failure) -> VolumeError:
        action = "flush"
        if verb := _VERBS.get(exchange.command):
            action = f"{verb} {exchange.length} bytes at offset {exchange.offset} of"
        cause = os.strerror(failure.error if failure.error in errno.errorcode else errno.EINVAL)
        words = f" ({failure.message})" if failure.message else ""
        step = "free some space there" if failure.error == errno.ENOSPC else "check its storage"
        return VolumeError(f"cannot {action} {self._label}: {cause}{words}; {step}")


def _explain(error: BaseException | None) -> str:
    if isinstance(error, RefusedError):
        return f"the server refused: {error}"
    if isinstance(error, ProtocolError):
        return f"the server {error}; check the address, or update the server"
    if isinstance(error, TimeoutError):
        return f"{error}; check the server, and that no other client keeps it busy"
    if problem := getattr(error, "verify_message", None):
        return (
            f"its certificate is not trusted ({problem.rstrip('.')}); "
            "check tls-certificates and tls-hostname in the URI"
        )
    if reason := getattr(error, "reason", None):
        return f"TLS failed ({reason}); check tls-certificates in the URI, and the server's log"
    cause = getattr(error, "strerror", None) or error
    return f"{cause}; check that the server runs, and see its log"

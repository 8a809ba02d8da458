"""Listening for NBD clients, and taking each through its handshake to its disk."""

import os
import re
import socket
from collections.abc import Mapping
from urllib.parse import quote

from blockhaul.export.disk import Disk
from blockhaul.export.listening import Listener, Listening, Server
from blockhaul.export.nbd.connection import Connection
from blockhaul.export.nbd.stream import Stream
from blockhaul.export.request_buffers import Buffers
from blockhaul.runtime.addresses import Address, address_text
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import UsageError
from blockhaul.wire import nbd
from blockhaul.wire.nbd_options import CLIENT_FLAGS_SIZE, GREETING, Negotiation, Offer, Step, Terms

_SPARE_BUFFERS = 32 * MIB


class NbdServer(Server):
    """Serves `disks` by name. A lone disk is also the default export, whose name is empty.

    `tls_certificates` is a directory with ca-cert.pem, server-cert.pem and server-key.pem. With
    it, a client must use TLS and show a certificate from that authority.
    """

    uri: str
    """What a client is given: of the default export, if there is one."""

    def __init__(
        self,
        disks: Mapping[str, Disk],
        listening: Listening,
        *,
        tls_certificates: str | None = None,
    ) -> None:
        for name in disks:
            if re.search("[\0\ud800-\udfff]", name) or len(name.encode()) > nbd.MAX_STRING:
                raise UsageError(
                    f"{name!r:.80} cannot name an export; use at most {nbd.MAX_STRING} bytes of "
                    "UTF-8, with no NUL"
                )
        self._disks = dict(disks)
        self._offers = {name: Offer(disk.size, disk.read_only) for name, disk in disks.items()}
        self._timeout = listening.timeout
        self._buffers = Buffers(_SPARE_BUFFERS)
        self._tls = None
        if tls_certificates is not None:
            from blockhaul.export.nbd.tls import load_context  # slow to import

            self._tls = load_context(tls_certificates)
        self._listener = Listener(
            listening, self._serve, has_guard=bool(self._tls), guard="--tls-certificates DIR"
        )
        self.address = self._listener.address
        self.uri = _uri(self._listener.bound, "nbds" if self._tls else "nbd")
        self._listener.start()

    def close(self) -> None:
        self._listener.close()

    def _serve(self, client: socket.socket, name: str) -> None:
        stream = Stream(client, self._timeout)
        if terms := self._negotiate(stream):
            stream.end_handshake()
            disk = self._disks[terms.name]
            Connection(stream, disk, terms, self._buffers, self._listener.warn_of_disk).run()
        stream.finish()

    def _negotiate(self, stream: Stream) -> Terms | None:
        stream.send(GREETING)
        negotiation = Negotiation(stream.take(CLIENT_FLAGS_SIZE), self._offers, tls=bool(self._tls))
        while True:
            option, length = nbd.OptionHeader.decode(stream.take(nbd.OPTION_SIZE))
            replies, step = negotiation.answer(option, stream.take(length))
            stream.send(replies)
            if isinstance(step, Terms):
                return step
            if step == Step.CLOSE:
                return None
            if step == Step.START_TLS:
                assert self._tls
                stream.start_tls(self._tls)


def _uri(address: Address, scheme: str) -> str:
    if isinstance(address, str):
        return f"{scheme}+unix:///?socket={quote(os.fsencode(os.path.abspath(address)))}"
    return f"{scheme}://{address_text(address)}"

"""Listening for NBD clients, and taking each through its handshake to its disk."""

import socket
from collections.abc import Mapping

from blockhaul.export.disk import Disk
from blockhaul.export.listening import Listener, Listening, Server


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
        self._listener = Listener(
            listening, self._serve, has_guard=bool(tls_certificates), guard="--tls-certificates DIR"
        )
        self.address = self._listener.address

    def close(self) -> None:
        self._listener.close()

    def _serve(self, client: socket.socket, name: str) -> None:
        raise NotImplementedError

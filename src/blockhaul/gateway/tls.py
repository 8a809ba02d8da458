"""TLS for many connections at once.

The event loop's own TLS reads 256 KiB at a time, into buffers that never shrink, so a connection
that has carried one large object keeps over 1 MiB. Neither uvloop nor asyncio has a setting for
that. This is asyncio's, with smaller reads and low limits on what it queues.
"""

import asyncio
import socket
import ssl
from asyncio import sslproto
from typing import Any

from blockhaul.runtime.buffers import KIB

PIECE_SIZE = 64 * KIB
"""Write no more than this at once."""

_MOST_QUEUED = 16 * KIB


class _FrugalProtocol(sslproto.SSLProtocol):
    max_size = PIECE_SIZE


async def accept(
    client: socket.socket, protocol: asyncio.Protocol, context: ssl.SSLContext, timeout: float
) -> None:
    """Returns once the handshake is done and `protocol` is connected, or raises OSError."""
    loop = asyncio.get_running_loop()
    shaken = loop.create_future()
    options: dict[str, Any] = {"server_side": True, "ssl_handshake_timeout": timeout}
    layer = _FrugalProtocol(loop, protocol, context, shaken, **options)
    transport, _ = await loop.connect_accepted_socket(lambda: layer, client)
    try:
        await shaken
    except BaseException:
        transport.abort()
        raise


def limit_queues(transport: asyncio.Transport) -> None:
    """Does nothing to a connection without TLS."""
    if limit_reads := getattr(transport, "set_read_buffer_limits", None):
        limit_reads(_MOST_QUEUED)
        transport.set_write_buffer_limits(_MOST_QUEUED)

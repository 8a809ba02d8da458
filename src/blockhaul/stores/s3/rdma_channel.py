"""The signed requests of an RDMA transfer, and what their refusals say about RDMA."""

import contextlib
from collections.abc import Iterator

from blockhaul.rdma.client import Channel, Reply
from blockhaul.rdma.errors import DeclinedError, RdmaError
from blockhaul.rdma.wire import Headers
from blockhaul.runtime.errors import (
    BlockhaulError,
    CancelledError,
    StoreFullError,
    ThrottledError,
    TransientStoreError,
    UnreachableError,
)
from blockhaul.stores.base import ClockSkewError
from blockhaul.stores.s3.client import SMALL_REPLY, Client
from blockhaul.stores.s3.refusals import RefusedError

NOT_ABOUT_RDMA = (CancelledError, ClockSkewError, StoreFullError, UnreachableError)
"""HTTP would fare no better."""


class _Requests:
    def __init__(self, client: Client, key: str) -> None:
        self.bucket = client.settings.bucket
        self.key = key
        self._client = client

    def send(self, method: str, headers: Headers, path: str | None = None) -> Reply:
        doing = "transfer" if path else ""
        with self._client.request(
            method, self.key, headers=headers, path=path, doing=doing
        ) as response:
            response.read(SMALL_REPLY)
            return Reply(response.status, {k.lower(): v for k, v in response.headers.items()})


@contextlib.contextmanager
def channel(client: Client, key: str) -> Iterator[Channel]:
    with client.one_connection():  # a session lives in one process of the server
        yield _Requests(client, key)


@contextlib.contextmanager
def probing(client: Client, key: str) -> Iterator[Channel]:
    """A server that does not know a request may refuse it in any way at all."""
    try:
        with channel(client, key) as requests:
            yield requests
    except (RdmaError, ThrottledError, *NOT_ABOUT_RDMA):
        raise
    except TransientStoreError as error:
        raise RdmaError(str(error)) from None
    except BlockhaulError as error:
        said = str(error).partition(" answered ")[2].rpartition("; ")[0]
        verb = "the server answered the probe with " if said else ""
        raise DeclinedError(verb + (said or str(error))) from None


def status_of(error: Exception) -> int | None:
    return error.status if isinstance(error, RefusedError) else None

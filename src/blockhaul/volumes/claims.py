"""Keeping two runs on one host off one source. The kernel ends a claim with its process."""

import contextlib
import errno
import socket
from collections.abc import Iterator

from blake3 import blake3

from blockhaul.runtime.errors import BusyError


def busy(source: str) -> BusyError:
    return BusyError(f"{source} is already being backed up to this repository; let that run end")


@contextlib.contextmanager
def claim_on_host(owner: str | None, source: str, key: str | None = None) -> Iterator[None]:
    """`key` is the same for all spellings of `source`. With no owner there is nothing to claim."""
    # An abstract socket's name is exclusive, and needs no directory that all users can write.
    digest = blake3(f"{owner} {key or source}".encode(errors="surrogateescape")).hexdigest(16)
    with socket.socket(socket.AF_UNIX) as holder:
        try:
            if owner is not None:
                holder.bind(f"\0blockhaul-{digest}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise busy(source) from None
            raise
        yield

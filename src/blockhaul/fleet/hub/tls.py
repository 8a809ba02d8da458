"""The hub's certificate. One that is renewed on disk is used without a restart."""

import asyncio
import asyncio.sslproto
import logging
import ssl
from pathlib import Path

from blockhaul.runtime.errors import UsageError

_LOOK_EVERY = 1
_log = logging.getLogger(__name__)


class Certificate:
    def __init__(self, certificate: Path, key: Path) -> None:
        self._files = (certificate, key)
        self._content = self._read()
        self.context = self._load(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
        # asyncio gives each connection a buffer of 256 KiB, and a hub has thousands.
        asyncio.sslproto.SSLProtocol.max_size = 16 << 10

    async def keep_current(self) -> None:
        last_fault = None
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            try:
                if (content := self._read()) != self._content:
                    self._content = content
                    # A load that fails halfway spoils its context, so it is tried on another.
                    self._load(ssl.create_default_context(ssl.Purpose.CLIENT_AUTH))
                    self._load(self.context)
                last_fault = None
            except UsageError as error:
                if str(error) != last_fault:
                    _log.warning("keeping the last certificate: %s", error)
                last_fault = str(error)

    def _read(self) -> list[bytes]:
        try:
            return [file.read_bytes() for file in self._files]
        except OSError as error:
            raise UsageError(f"cannot read {error.filename}: {error.strerror}") from None

    def _load(self, context: ssl.SSLContext) -> ssl.SSLContext:
        try:
            context.load_cert_chain(*self._files, password=b"")
        except OSError:
            certificate, key = self._files
            raise UsageError(
                f"{certificate} and {key} are not a certificate and its key; give both as PEM, "
                "and the key without a passphrase"
            ) from None
        return context

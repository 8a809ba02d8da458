"""How a transport fails. Whichever is raised, no peer can reach the caller's buffer any more."""

from collections.abc import Mapping

from blockhaul.runtime.errors import BlockhaulError


class RdmaError(BlockhaulError):
    """A transfer failed, and may have filled a part of its buffer."""


class UnavailableError(RdmaError):
    """This machine lacks what the transport needs: a library, a device or an address."""


class DeclinedError(RdmaError):
    """The server did not use the transport. It may have stored an empty object instead."""


class DamagedError(RdmaError):
    """The server stored an object for this put, and it is not the data. Replace it."""


class RequestError(RdmaError):
    """For a server: answer with this HTTP status, S3 error code and these headers."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = dict(headers or {})

"""The ways in which the hub refuses a request. Raising one rolls the transaction back."""

from blockhaul.runtime.errors import BlockhaulError


class RefusedError(BlockhaulError):
    status: int
    code: str


class UnauthorizedError(RefusedError):
    status, code = 401, "unauthorized"


class ForbiddenError(RefusedError):
    status, code = 403, "forbidden"


class NotFoundError(RefusedError):
    status, code = 404, "not-found"


class ConflictError(RefusedError):
    status, code = 409, "conflict"


class SupersededError(RefusedError):
    status, code = 409, "superseded"


class TooLargeError(RefusedError):
    status, code = 413, "too-large"


class InvalidError(RefusedError):
    status, code = 422, "invalid"


class TooManyError(RefusedError):
    status, code = 429, "too-many"


class UnavailableError(RefusedError):
    status, code = 503, "unavailable"

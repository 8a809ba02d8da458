"""Exit statuses. Scripts rely on them."""

from blockhaul.runtime import errors

DONE = 0
FAILED = 1
FILES_UNREADABLE = 3
DAMAGE_FOUND = 4
INTERRUPTED = 130

_BY_ERROR = {
    errors.UsageError: 2,
    errors.DamageError: DAMAGE_FOUND,
    errors.NoRepositoryError: 10,
    errors.BusyError: 11,
    errors.WrongSecretError: 12,
}


class UnopenedError(errors.DamageError):
    """The damage keeps the repository from opening, so `verify` could say no more of it."""


def status_of(error: errors.BlockhaulError) -> int:
    return next((status for kind, status in _BY_ERROR.items() if isinstance(error, kind)), FAILED)

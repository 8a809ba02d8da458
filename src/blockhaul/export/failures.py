"""What a server makes of an error. Its cause may name the repository, so no client is told it."""

import errno

from blockhaul.runtime.errors import BlockhaulError

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_expected(error: Exception) -> bool:
    return isinstance(error, BlockhaulError | OSError)


def is_full(error: Exception) -> bool:
    return any(getattr(each, "errno", None) in _NO_SPACE for each in (error, error.__cause__))


def cause_of(error: Exception) -> str:
    return str(error) if is_expected(error) else repr(error)


def failure_text(command: str, offset: int, length: int, error: Exception) -> str:
    where = f" of {length} bytes at offset {offset}" if length else ""
    return f"a {command.lower().replace('_', ' ')}{where} failed: {cause_of(error)}"

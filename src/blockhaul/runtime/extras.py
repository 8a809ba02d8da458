"""Importing what only an extra installs."""

import contextlib
from collections.abc import Iterator

from blockhaul.runtime.errors import UsageError


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Put it around the imports."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"this needs {error.name}, which is not installed; run pip install 'blockhaul[{extra}]'"
        ) from None

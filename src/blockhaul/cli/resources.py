"""The resources that the options allow a command."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator

from blockhaul.api import Budget


@contextlib.contextmanager
def applied(arguments: Namespace) -> Iterator[None]:
    """While it lasts, `arguments.budget` is what the command's jobs may use."""
    given = {name: getattr(arguments, name, None) for name in ("cpus", "memory")}
    arguments.budget = Budget(**{name: value for name, value in given.items() if value is not None})
    yield

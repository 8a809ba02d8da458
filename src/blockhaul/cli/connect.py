"""Opening the repositories that the flags name."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from blockhaul.api import DamageError, Repository, Secret, Source, WrongSecretError
from blockhaul.cli.own_files import check_own_files
from blockhaul.cli.progress import Reporter
from blockhaul.cli.secrets import get_secret, kept, names_secret, password_variable
from blockhaul.cli.statuses import UnopenedError
from blockhaul.cli.stores import named_repository, store_settings

_INIT_OPTIONS = ("block_size", "storage_class", "object_lock", "object_lock_mode")


@contextlib.contextmanager
def connect(arguments: Namespace, *, sources: Sequence[Source] = ()) -> Iterator[Repository]:
    """A backup gives its `sources`: if they are files, it may make the default repository."""
    arguments.default_name = ",".join(source.identity for source in sources)  # for metrics
    location, creating = named_repository(arguments), arguments.command == "init"
    with opening_settings(arguments, location) as settings:
        for name in _INIT_OPTIONS if creating else ("as_of",):
            if (value := getattr(arguments, name, None)) is not None:
                settings[name] = value
        if location is None:
            from blockhaul.cli.default_repository import open_default  # slow to import

            repository = open_default(arguments, sources, settings)
        else:
            check_own_files(arguments, location)
            start = Repository.create if creating else Repository.open
            secret = kept(arguments, lambda: get_secret(arguments, creating=creating))
            try:
                repository = start(location, secret, **settings)
            except DamageError as error:
                raise UnopenedError(str(error)) from None
        with repository:
            yield repository


@contextlib.contextmanager
def connect_other(arguments: Namespace, prefix: str) -> Iterator[Repository]:
    """The repository of --to or --from, for the prefix "to-" or "from-". Use it within `connect`.

    Unless it is given a secret of its own, it is opened with that of the first.
    """
    variable = password_variable(prefix)
    has_own = names_secret(arguments, prefix) or variable in os.environ

    def secret() -> Secret:
        if has_own:
            return get_secret(arguments, prefix=prefix)
        return getattr(arguments, "secret", None) or get_secret(arguments)

    with opening_settings(arguments, arguments.other) as settings:
        try:
            repository = Repository.open(arguments.other, secret, **settings)
        except WrongSecretError as error:
            if has_own:
                raise
            raise WrongSecretError(
                f"{error}, or give its own secret in {variable}, --{prefix}password-file or "
                f"--{prefix}key-file"
            ) from None
        with repository:
            yield repository


@contextlib.contextmanager
def opening_settings(arguments: Namespace, location: str | None) -> Iterator[dict[str, Any]]:
    with Reporter(quiet=arguments.quiet, meters=getattr(arguments, "meters", ())) as reporter:
        yield {"observer": reporter, **store_settings(arguments, location)}

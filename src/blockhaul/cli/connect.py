"""Opening the repository that the options name, or else the user's default one."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from blockhaul.api import (
    Budget,
    KeyFile,
    NoRepositoryError,
    Rdma,
    Repository,
    RepositoryExistsError,
    RetryPolicy,
    Secret,
    Source,
    UsageError,
    WrongSecretError,
)
from blockhaul.cli.output import say
from blockhaul.cli.progress import Reporter
from blockhaul.cli.secrets import get_secret, names_secret, password_variable

_LONGEST_TIMEOUT = 86400
_INIT_OPTIONS = ("block_size", "storage_class", "object_lock", "object_lock_mode")


@contextlib.contextmanager
def connect(arguments: Namespace, *, sources: Sequence[Source] = ()) -> Iterator[Repository]:
    """A backup gives its `sources`: if they are files, it may make the default repository."""
    arguments.default_name = ",".join(source.identity for source in sources)  # for metrics
    with _reporter(arguments) as reporter:
        settings = {"observer": reporter, **_store_settings(arguments, named_repository(arguments))}
        creating = arguments.command == "init"
        for name in _INIT_OPTIONS if creating else ("as_of",):
            if (value := getattr(arguments, name, None)) is not None:
                settings[name] = value
        if (location := named_repository(arguments)) is None:
            repository = _default_repository(arguments, sources, settings)
        else:
            start = Repository.create if creating else Repository.open
            secret = _kept(arguments, lambda: get_secret(arguments, creating=creating))
            repository = start(location, secret, **settings)
        with repository:
            yield repository


@contextlib.contextmanager
def connect_other(arguments: Namespace, prefix: str) -> Iterator[Repository]:
    """The repository of --to or --from, for the prefix "to-" or "from-". Use it within `connect`.

    Unless it is given a secret of its own, it is opened with that of the first.
    """
    prefix = prefix.rstrip("-") + "-"
    variable = password_variable(prefix)
    has_own = names_secret(arguments, prefix) or variable in os.environ

    def secret() -> Secret:
        if has_own:
            return get_secret(arguments, prefix=prefix)
        return getattr(arguments, "secret", None) or get_secret(arguments)

    with _reporter(arguments) as reporter:
        settings = {"observer": reporter, **_store_settings(arguments, arguments.other)}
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
def opening_settings(arguments: Namespace) -> Iterator[dict[str, Any]]:
    """For a repository that another tool made."""
    with _reporter(arguments) as reporter:
        yield {"observer": reporter, **_store_settings(arguments, arguments.location)}


def _reporter(arguments: Namespace) -> Reporter:
    return Reporter(quiet=arguments.quiet, meters=getattr(arguments, "meters", ()))


def _kept(arguments: Namespace, ask: Callable[[], Secret]) -> Callable[[], Secret]:
    """Keeps the answer for `connect_other`, so that no prompt or command runs twice."""

    def secret() -> Secret:
        answer = arguments.secret = ask()
        return answer

    return secret


def named_repository(arguments: Namespace) -> str | None:
    location: str | None = arguments.repository
    return os.environ.get("BLOCKHAUL_REPOSITORY") if location is None else location


def is_s3(location: str | None) -> bool:
    return (location or "").lower().startswith("s3://")


def _store_settings(arguments: Namespace, location: str | None) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if arguments.timeout is not None:
        if not 0 < arguments.timeout <= _LONGEST_TIMEOUT:
            raise UsageError("--timeout must be more than 0 and at most a day")
        settings["timeout"] = arguments.timeout
    if arguments.retry_for is not None:
        settings["retry"] = RetryPolicy(faults=arguments.retry_for, throttling=arguments.retry_for)
    if arguments.rdma or arguments.rdma_transport or arguments.rdma_address:
        mode = arguments.rdma or "auto"
        settings["rdma"] = Rdma(
            mode, transport=arguments.rdma_transport, address=arguments.rdma_address
        )
    has_two_stores = arguments.command == "import" or getattr(arguments, "other", None)
    if has_two_stores and not is_s3(location):
        settings.pop("rdma", None)  # `require` is meant for the other one
    return settings


def _default_repository(
    arguments: Namespace, sources: Sequence[Source], settings: dict[str, Any]
) -> Repository:
    import platformdirs  # slow to import

    location = platformdirs.user_data_path("blockhaul") / "repository"
    key_file = platformdirs.user_config_path("blockhaul") / "default.key"
    if not all(source.is_file for source in sources):
        raise UsageError(
            "only files are backed up to the default repository, which may be small or lie on the "
            "source's own device; give -r REPO or set BLOCKHAUL_REPOSITORY"
        )

    def secret(*, creating: bool = False) -> Secret:
        if names_secret(arguments) or not (creating or key_file.exists()):
            say(f"using the default repository {location}")
            return get_secret(arguments, creating=creating)
        say(f"using the default repository {location} with the key file {key_file}")
        if not creating:
            return KeyFile(key_file)
        key_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        say("this repository is new; keep a copy of its key file, since nothing opens without it")
        return KeyFile.generate(key_file)

    if arguments.command == "init":
        return Repository.create(location, lambda: secret(creating=True), **settings)
    try:
        return Repository.open(location, _kept(arguments, secret), **settings)
    except NoRepositoryError:
        if not sources:
            raise NoRepositoryError(
                f"no repository was given, and there is none yet at {location}; "
                "give -r REPO or set BLOCKHAUL_REPOSITORY"
            ) from None
    try:
        return Repository.create(location, lambda: secret(creating=True), **settings)
    except RepositoryExistsError:  # another first backup was quicker
        return Repository.open(location, secret, **settings)


def budget_of(arguments: Namespace) -> Budget:
    budget: Budget = arguments.budget
    return budget

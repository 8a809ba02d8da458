"""The repository in the user's data directory, which the first backup of a file makes."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import platformdirs

from blockhaul.api import (
    KeyFile,
    NoRepositoryError,
    Repository,
    RepositoryExistsError,
    Secret,
    Source,
    UsageError,
)
from blockhaul.cli.output import say
from blockhaul.cli.secrets import get_secret, kept, names_secret


def open_default(
    arguments: Namespace, sources: Sequence[Source], settings: dict[str, Any]
) -> Repository:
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
        return Repository.open(location, kept(arguments, secret), **settings)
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

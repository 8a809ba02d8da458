"""Getting a secret from a file, a command, the environment or a prompt. Never from an argument."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable

from blockhaul.api import (
    KeyFile,
    Password,
    Secret,
    UsageError,
    password_from_command,
    password_from_file,
)
from blockhaul.cli.output import say, warn


def names_secret(arguments: Namespace, prefix: str = "") -> bool:
    names = ("key-file", "password-file", "password-command")
    return any(_option(arguments, prefix + name) is not None for name in names)


def password_variable(prefix: str) -> str:
    return f"BLOCKHAUL_{prefix}PASSWORD".upper().replace("-", "_")


def get_secret(arguments: Namespace, *, prefix: str = "", creating: bool = False) -> Secret:
    """`prefix` is "new-" for the secret that a `key` command sets, or "to-" or "from-"."""
    variable = password_variable(prefix)
    path = _option(arguments, f"{prefix}key-file")
    if not (prefix or names_secret(arguments)):
        path = _key_file_of_environment()
    if path is not None:
        if creating and not os.path.lexists(path):
            key = KeyFile.generate(path)
            say(f"generated the key file {path}; keep a copy, since nothing opens without it")
            return key
        return KeyFile(path)
    if (path := _option(arguments, f"{prefix}password-file")) is not None:
        return password_from_file(path, creating=creating, warn=warn)
    if (command := _option(arguments, f"{prefix}password-command")) is not None:
        return password_from_command(command, creating=creating, warn=warn)
    if variable in os.environ:
        return Password(os.environ[variable])
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError(
            f"no {prefix.replace('-', ' ')}secret was given, and there is no terminal to ask on; "
            f"set {variable}, or pass --{prefix}password-file or --{prefix}key-file"
        )
    return _prompt(creating)


def _key_file_of_environment() -> str | None:
    path = os.environ.get("BLOCKHAUL_KEY_FILE")
    if path == "":
        raise UsageError("BLOCKHAUL_KEY_FILE is empty; give it a path, or unset it")
    if path and password_variable("") in os.environ:
        raise UsageError("BLOCKHAUL_KEY_FILE and BLOCKHAUL_PASSWORD are both set; unset one")
    return path


def kept(arguments: Namespace, ask: Callable[[], Secret]) -> Callable[[], Secret]:
    """Keeps the answer for a second repository, so that no prompt or command runs twice."""

    def secret() -> Secret:
        answer = arguments.secret = ask()
        return answer

    return secret


def _option(arguments: Namespace, name: str) -> str | None:
    value: str | None = getattr(arguments, name.replace("-", "_"), None)
    return value


def _prompt(creating: bool) -> Password:
    from getpass import getpass

    try:
        typed = getpass("New password: " if creating else "Password: ")
        if creating and typed and getpass("The same again: ") != typed:
            raise UsageError("the two passwords differ; try again")
    except EOFError:
        raise UsageError("no password was typed; try again") from None
    return Password(typed)

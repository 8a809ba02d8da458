"""Getting a secret from a file, a command, the environment or a prompt. Never from an argument."""

import os
import re
import sys
from argparse import Namespace

from blockhaul.api import KeyFile, Password, Secret, UsageError
from blockhaul.cli.output import say

_MOST_BYTES = 1 << 20
_INVISIBLE = re.compile(r"^\s|\s$|[\x00-\x1f\x7f-\xa0]")


def names_secret(arguments: Namespace, prefix: str = "") -> bool:
    names = ("key-file", "password-file", "password-command")
    return any(_option(arguments, prefix + name) is not None for name in names)


def password_variable(prefix: str) -> str:
    return f"BLOCKHAUL_{prefix}PASSWORD".upper().replace("-", "_")


def get_secret(arguments: Namespace, *, prefix: str = "", creating: bool = False) -> Secret:
    """`prefix` is "new-" for the secret that a `key` command sets, or "to-" or "from-"."""
    variable = password_variable(prefix)
    if (path := _option(arguments, f"{prefix}key-file")) is not None:
        if creating and not os.path.lexists(path):
            key = KeyFile.generate(path)
            say(f"generated the key file {path}; keep a copy, since nothing opens without it")
            return key
        return KeyFile(path)
    if (path := _option(arguments, f"{prefix}password-file")) is not None:
        return _first_line(_read_file(path), f"the password file {path}", creating)
    if (command := _option(arguments, f"{prefix}password-command")) is not None:
        return _first_line(_run(command), "the password command's output", creating)
    if variable in os.environ:
        return Password(os.environ[variable])
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError(
            f"no {prefix.replace('-', ' ')}secret was given, and there is no terminal to ask on; "
            f"set {variable}, or pass --{prefix}password-file or --{prefix}key-file"
        )
    return _prompt(creating)


def _option(arguments: Namespace, name: str) -> str | None:
    value: str | None = getattr(arguments, name.replace("-", "_"))
    return value


def _read_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(_MOST_BYTES)
    except OSError as error:
        raise UsageError(
            f"cannot read the password file {path}: {error.strerror}; check the path"
        ) from error


def _run(command: str) -> bytes:
    import subprocess  # slow to import

    with subprocess.Popen(command, shell=True, stdout=subprocess.PIPE) as process:
        output = process.stdout.read(_MOST_BYTES) if process.stdout else b""
    if process.returncode:  # the command itself may hold a secret, so it is not repeated
        raise UsageError(f"the password command failed with status {process.returncode}; fix it")
    return output


def _first_line(content: bytes, origin: str, creating: bool) -> Password:
    lines = (line.decode("utf-8-sig") for line in content.splitlines())
    try:
        password = next(filter(str.strip, lines), None)
    except UnicodeDecodeError:
        raise UsageError(
            f"{origin} is not UTF-8 text; save it as that, or use --key-file"
        ) from None
    if password is None:
        raise UsageError(f"{origin} is empty; put the password on its first line")
    if unseen := _INVISIBLE.search(password):
        problem = f"{origin} has a character that cannot be seen (U+{ord(unseen[0]):04X})"
        if creating:  # whoever typed the password later would be shut out
            raise UsageError(f"{problem}; remove it")
        say(f"warning: {problem}, which counts as part of the password")
    return Password(password)


def _prompt(creating: bool) -> Password:
    from getpass import getpass

    try:
        typed = getpass("New password: " if creating else "Password: ")
        if creating and typed and getpass("The same again: ") != typed:
            raise UsageError("the two passwords differ; try again")
    except EOFError:
        raise UsageError("no password was typed; try again") from None
    return Password(typed)

"""Reading a password from a file, or from what a command prints."""

import os
import re
import warnings
from collections.abc import Callable

from blockhaul.repository.secrets import Password
from blockhaul.runtime.errors import UsageError

_MOST_BYTES = 1 << 20
_INVISIBLE = re.compile(r"^\s|\s$|[\x00-\x1f\x7f-\xa0]")

Warn = Callable[[str], None]


def password_from_file(
    path: str | os.PathLike[str], *, creating: bool = False, warn: Warn = warnings.warn
) -> Password:
    """Its first line that is not blank. If `creating`, a character that is unseen is refused."""
    try:
        with open(path, "rb") as file:
            content = file.read(_MOST_BYTES)
    except OSError as error:
        raise UsageError(
            f"cannot read the password file {path}: {error.strerror}; check the path"
        ) from error
    return _first_line(content, f"the password file {path}", warn, creating)


def password_from_command(
    command: str, *, creating: bool = False, warn: Warn = warnings.warn
) -> Password:
    """What a shell command prints, read as a password file is."""
    import subprocess  # slow to import

    with subprocess.Popen(command, shell=True, stdout=subprocess.PIPE) as process:
        output = process.stdout.read(_MOST_BYTES) if process.stdout else b""
    if process.returncode:  # the command itself may hold a secret, so it is not repeated
        raise UsageError(f"the password command failed with status {process.returncode}; fix it")
    return _first_line(output, "the password command's output", warn, creating)


def _first_line(content: bytes, origin: str, warn: Warn, creating: bool) -> Password:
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
        warn(f"{problem}, which counts as part of the password")
    return Password(password)

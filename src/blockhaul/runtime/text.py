"""Turning names from the operating system into text that can be stored, and back."""

import os


def path_text(path: str | os.PathLike[str]) -> str:
    """Bytes that are not UTF-8 are spelled out, so different paths stay different."""
    return os.fsencode(system_text(os.fspath(path))).decode(errors="backslashreplace")


def system_text(text: str) -> str:
    """Fit for a path, a command or a variable. What the locale cannot spell is passed as UTF-8."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        return os.fsdecode(text.encode(errors="surrogateescape"))
    return text


def host_name() -> str:
    return path_text(os.uname().nodename)

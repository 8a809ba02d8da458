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


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def fitted_text(text: str, most: int = 2000) -> str:
    """For JSON and databases. A file's name may hold what is not UTF-8, and none takes a NUL."""
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    return text if len(text) <= most else text[: most - 1] + "…"

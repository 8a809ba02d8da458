"""Turning names from the operating system into text that can be stored."""

import os


def path_text(path: str | os.PathLike[str]) -> str:
    """Bytes that are not UTF-8 are spelled out, so different paths stay different."""
    return os.fsencode(path).decode(errors="backslashreplace")


def host_name() -> str:
    return path_text(os.uname().nodename)

"""Keeping a command from harming the repository, or the secret that opens it."""

import os
from argparse import Namespace
from pathlib import Path

from blockhaul.api import UsageError
from blockhaul.cli.stores import is_s3


def check_own_files(arguments: Namespace, location: str) -> None:
    key_file = arguments.key_file or os.environ.get("BLOCKHAUL_KEY_FILE")
    secrets = [path for path in (key_file, arguments.password_file) if path]
    folder = None if is_s3(location) else _real(location)
    if arguments.command == "init":
        for path in secrets:
            if folder and _real(path).is_relative_to(folder):
                raise UsageError(
                    f"{path} would lie in the repository, where it protects nothing and is lost "
                    "with it; keep it elsewhere"
                )
    target = getattr(arguments, "target", None) or getattr(arguments, "restore_to", None)
    if target and getattr(arguments, "overwrite", False) and os.path.exists(target):
        if folder and _real(target).is_relative_to(folder):
            raise UsageError(f"{target} is part of the repository; choose another target")
        if _real(target) in map(_real, secrets):
            raise UsageError(f"{target} is what opens the repository; choose another target")


def _real(path: str) -> Path:
    return Path(os.path.realpath(path))

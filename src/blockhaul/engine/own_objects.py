"""Keeping a restore from overwriting the repository that it reads."""

import os
from pathlib import Path

from blockhaul.repository.repo import Repo
from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.text import path_text
from blockhaul.volumes.destination import Destination, path_of
from blockhaul.volumes.locator import image_path

_TOP_NAMES = frozenset(
    {"config", "keys", "snapshots", "marks", "data", "meta", "index"}
    | {"checks", "copies", "locks", "leases", "prunes", "reserve", "probes"}
)


def refuse_to_overwrite_repository(repo: Repo, target: Destination) -> None:
    """Its directory counts too, since a tree may hold a `config`. Other names in it are free."""
    if not isinstance(target, str | os.PathLike) or not os.path.isdir(repo.backend.location):
        return
    if (text := image_path(target) or path_of(target)) is None or not os.path.exists(text):
        return
    path, root = Path(os.path.realpath(text)), Path(os.path.realpath(repo.backend.location))
    if path == root or any(path.is_relative_to(root / name) for name in _TOP_NAMES):
        raise UsageError(
            f"overwriting {path_text(text)} would reach the repository; choose another target"
        )

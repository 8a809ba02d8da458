"""Keeping a restore from overwriting or deleting the repository that it reads."""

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
    if not isinstance(target, str | os.PathLike) or (root := _directory_of(repo)) is None:
        return
    if (text := image_path(target) or path_of(target)) is None or not os.path.exists(text):
        return
    path = Path(os.path.realpath(text))
    if path == root or any(path.is_relative_to(root / name) for name in _TOP_NAMES):
        raise UsageError(
            f"overwriting {path_text(text)} would reach the repository; choose another target"
        )


def refuse_to_delete_repository(repo: Repo, directory: Path) -> None:
    """A backup leaves its repository out of the tree, so that would count as extra."""
    if (root := _directory_of(repo)) is None:
        return
    path = Path(os.path.realpath(directory))
    if root.is_relative_to(path) or path.is_relative_to(root):
        raise UsageError(
            f"deleting in {path_text(directory)} would reach the repository; restore without "
            "delete, or to another directory"
        )


def _directory_of(repo: Repo) -> Path | None:
    location = repo.backend.location
    return Path(os.path.realpath(location)) if os.path.isdir(location) else None

"""Whether someone else could change a file of settings."""

import grp
import os
import pwd
import stat


def other_writers(path: str, status: os.stat_result) -> tuple[str, str] | None:
    """The problem with the file or its directory, and the next step."""
    folder = os.path.dirname(os.path.realpath(path))
    for place, found in ((path, status), (folder, os.stat(folder))):
        if found.st_uid not in (0, os.geteuid()):
            return f"{place} belongs to another user", "chown it"
        if _others_can_write(found):
            return f"others can write to {place}", "run chmod go-w on it"
    return None


def _others_can_write(status: os.stat_result) -> bool:
    mode = status.st_mode
    if mode & stat.S_ISVTX and stat.S_ISDIR(mode):  # as /tmp, where no one replaces our files
        return False
    return bool(mode & stat.S_IWOTH or (mode & stat.S_IWGRP and not _has_own_group(status)))


def _has_own_group(status: os.stat_result) -> bool:
    """Where each user has a group alone, the umask commonly lets that group write."""
    try:
        group = grp.getgrgid(status.st_gid)
        return not group.gr_mem and group.gr_name == pwd.getpwuid(status.st_uid).pw_name
    except KeyError:
        return False

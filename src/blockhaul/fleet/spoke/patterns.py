"""The sources and targets that the spoke's file names, and whether a locator is one of them.

What the file spells out is trusted, links and all. What a wildcard stands for comes from the hub,
or from whoever can write in that directory, so it is one plain name: no link, `..` or device.
"""

import os
import re
import stat
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from blockhaul.api.settings import anchored
from blockhaul.runtime.errors import UsageError

IMAGES = ("qcow2:", "vmdk:", "vhdx:")
_POOLS = ("rbd:", "lvm:", "libvirt:")
_KIND = re.compile(r"[a-z][a-z0-9+]*:")
_WILDCARD = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Pattern:
    text: str
    kind: str
    """The prefix, such as `rbd:`, and empty for a file, a device or a directory."""
    parts: tuple[str, ...]
    """Between the slashes. Empty for a kind that has no patterns, as an NBD URI."""
    is_exact: bool = True
    follow_links: bool = False

    @classmethod
    def parse(cls, text: str, folder: str, *, follow_links: bool = False) -> Self:
        """A relative path counts from `folder`."""
        if not text.isprintable():
            raise UsageError(f"{text!r} holds a control character; remove it")
        is_exact = not _WILDCARD.search(text)
        kind, rest = split_kind(text := anchored(text, folder, is_pattern=not is_exact))
        if kind in ("", *IMAGES):
            if ".." in rest.split("/") or "**" in rest:
                raise UsageError(f"{text} holds .. or **; write it out, with * for each level")
            rest = "/" + os.path.normpath(rest).lstrip("/")
        elif kind not in _POOLS:
            return cls(text, kind, ())
        return cls(kind + rest, kind, tuple(rest.split("/")), is_exact, follow_links)

    @property
    def is_path(self) -> bool:
        return self.kind in ("", *IMAGES)

    def fits(self, locator: str) -> bool:
        """By its spelling alone. A wildcard stays within one name, and fits no hidden one."""
        if self.is_exact:
            return locator == self.text
        kind, rest = split_kind(locator)
        names = rest.split("/")
        if kind != self.kind or len(names) != len(self.parts) or not locator.isprintable():
            return False
        return all(map(self._name_fits, names, self.parts))

    def place_of(self, locator: str) -> str:
        """The path of a locator that fits, with the links resolved that the file vouches for."""
        names = split_kind(locator)[1].split("/")
        trusted = len(names) if self.follow_links else self._fixed_parts()
        return os.path.join(os.path.realpath("/".join(names[:trusted]) or "/"), *names[trusted:])

    def reaches_into(self, place: str) -> bool:
        """Whether something that fits may be at or below a place."""
        fixed = self._fixed_parts()
        start = os.path.realpath("/".join(self.parts[:fixed]) or "/").rstrip("/").split("/")
        names, parts = place.rstrip("/").split("/"), self.parts[fixed:]
        wild = zip(names[len(start) :], parts, strict=False)
        return (
            len(names) <= len(start) + len(parts)
            and names[: len(start)] == start[: len(names)]
            and all(fnmatchcase(name, part) for name, part in wild)
        )

    def obstacle(self, locator: str, *, writing: bool = False) -> str | None:
        """Why a locator that fits leads somewhere else than its spelling says, if it does."""
        if self.is_exact or not self.is_path or self.follow_links:
            return None
        names = split_kind(locator)[1].split("/")
        for depth in range(self._fixed_parts() + 1, len(names) + 1):
            try:
                status = os.lstat(path := "/".join(names[:depth]))
            except FileNotFoundError:
                return None
            except OSError as error:
                return f"{path} cannot be looked at ({error.strerror})"
            if stat.S_ISLNK(status.st_mode):
                return f"{path} is a link"
            if stat.S_ISREG(status.st_mode):
                if writing and status.st_nlink > 1:
                    return f"{path} is a hard link"
            elif not (stat.S_ISDIR(status.st_mode) or self._may_be_device(status)):
                return f"{path} is a device, a pipe or a socket"
        return None

    def _may_be_device(self, status: os.stat_result) -> bool:
        """Anywhere else, a restored tree may have put the node there."""
        return stat.S_ISBLK(status.st_mode) and self.parts[1] == "dev" and self.parts[2] != "shm"

    def _fixed_parts(self) -> int:
        wild = (depth for depth, part in enumerate(self.parts) if _WILDCARD.search(part))
        return len(self.parts) if self.is_exact else next(wild, len(self.parts))

    def _name_fits(self, name: str, part: str) -> bool:
        if not _WILDCARD.search(part):
            return name == part
        if name in ("", ".", "..") or (name.startswith(".") and not part.startswith(".")):
            return False
        if not self.is_path and (name.startswith("-") or name.count("@") != part.count("@")):
            return False  # an option of some tool, or a snapshot
        return fnmatchcase(name, part)


def split_kind(locator: str) -> tuple[str, str]:
    kind = found[0] if (found := _KIND.match(locator)) else ""
    return kind, locator.removeprefix(kind)


def overlap(one: str, other: str) -> bool:
    """Whether two paths are the same, or one lies in the other."""
    one, other = one.rstrip("/") + "/", other.rstrip("/") + "/"
    return one.startswith(other) or other.startswith(one)

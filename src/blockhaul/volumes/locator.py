"""From the SOURCE or TARGET that a user types to a source, a back end or a path."""

import glob
import importlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from blockhaul.runtime.errors import UsageError
from blockhaul.runtime.text import host_name, path_text
from blockhaul.volumes.backend import Backend
from blockhaul.volumes.file import FileSource, file_identity
from blockhaul.volumes.source import Source
from blockhaul.volumes.tree_sources import DirectorySource

_IMAGE = re.compile(r"(qcow2|vmdk|vhdx):")
_MODULES = {
    _IMAGE.pattern: "qemu.image",
    r"nbds?(\+unix)?://": "nbd.backend",
    "rbd:": "rbd.backend",
    "qmp:": "qemu.live",
    "libvirt:": "libvirt.backend",
    "lvm:": "lvm.backend",
    "ebs:": "ebs.backend",
}
# Taking one of these for a file name would restore into a stray file and report success.
_RESERVED = re.compile("(?i)" + "|".join([*_MODULES, "[a-z][a-z0-9+]*://", "-$"]))

Locator = str | os.PathLike[str]
SourceLike = Locator | Source
"""A path object is always a path. Text may name another kind of volume."""


def backend_of(locator: Locator) -> Backend | None:
    for prefix, module in _MODULES.items():
        if isinstance(locator, str) and re.match(prefix, locator) and "\0" not in locator:
            return cast(Backend, importlib.import_module(f"blockhaul.volumes.{module}").BACKEND)
    return None


def open_source(
    locator: Locator | Source, *, exclude: Sequence[str] = (), one_file_system: bool = False
) -> Source:
    """The source that a user means. A file that is not there is refused at once.

    The keywords are for a directory, and mean nothing to other sources.
    """
    if isinstance(locator, Source):
        return locator
    backend = backend_of(locator)
    if backend:
        return backend.source(os.fspath(locator))
    if not os.path.isdir(path := local_path(locator)):
        return FileSource(path)
    return DirectorySource(path, exclude=exclude, one_file_system=one_file_system)


def find_sources(pattern: str, *, allow_none: bool = False) -> list[str]:
    """The locators that fit a pattern with `*`, `?` or `[…]`. By default, there must be one."""
    backend = backend_of(pattern)
    if backend is None or _IMAGE.match(pattern):
        prefix = pattern[: pattern.index(":") + 1] if backend else ""
        paths = pattern.removeprefix(prefix) if backend else local_path(pattern)
        exact = [paths] if os.path.lexists(paths) else []  # the shell may have expanded it
        safe = ("./" * bool(_RESERVED.match(path)) + path for path in exact or glob.glob(paths))
        found = [prefix + path for path in safe]
    else:
        found = list(backend.matches(pattern)) if backend.matches else [pattern]
    if not (found or allow_none):
        raise UsageError(f"nothing fits {pattern}; check the pattern")
    return sorted(found)


def source_sizes(locators: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Each RBD image and logical volume among them, with its bytes. Others are passed over."""
    by_backend = defaultdict(list)
    for locator in locators:
        by_backend[backend_of(locator)].append(locator)
    for backend, own in by_backend.items():
        if backend and backend.sizes:
            yield from backend.sizes(own)


def names_for(text: str) -> list[str]:
    """`text` as a snapshot's name, then the default names that it has as a source on this host."""
    if path := image_path(text):
        return [path_text(text), file_identity(path)]
    if monitor := re.fullmatch(r"qmp:(.+?)(#.+)", text):
        absolute = path_text(f"qmp:{os.path.abspath(monitor[1])}{monitor[2]}")
        return [path_text(text), f"{host_name()}:{absolute}"]
    on_host = f"{host_name()}:{path_text(text)}" if _RESERVED.match(text) else file_identity(text)
    return [path_text(text), on_host]


def image_path(locator: Locator) -> str | None:
    """The PATH of `qcow2:PATH` and its like."""
    kind = _IMAGE.match(locator) if isinstance(locator, str) else None
    return kind.string[kind.end() :] if kind else None


def local_path(locator: Locator) -> str:
    text = os.fspath(locator)
    if not text or "\0" in text:
        raise UsageError("a source or target is empty or not a path; give a file or a block device")
    if isinstance(locator, str) and (kind := _RESERVED.match(text)):
        raise UsageError(
            f"'{kind[0]}' is no kind of volume that blockhaul knows, and kinds are in lower case; "
            "for a file with such a name, put ./ before it"
        )
    return text

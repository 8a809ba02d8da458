"""Finding the sources that the spoke's file names. A backup may take only what is found here."""

import contextlib
import os
import stat
from collections.abc import Iterator
from fnmatch import fnmatchcase

from blockhaul.api import BlockhaulError, CommandSource, Source, find_sources, open_source
from blockhaul.fleet import protocol
from blockhaul.fleet.spoke.settings import SourceRule
from blockhaul.runtime.text import host_name, path_text

_MOST_CHARACTERS = 1024
_PLACE_LABELS = {"rbd:": ("pool", "namespace"), "lvm:": ("vg",)}

Finding = protocol.Source | str
"""Text says why something is not offered."""


def find(rule: SourceRule, prefix: str, only: str | None = None) -> Iterator[Finding]:
    """`prefix` starts each snapshot's name. With `only`, other locators are passed over."""
    pattern = rule.pattern
    try:
        if pattern.is_exact:
            is_absent = pattern.is_path and not os.path.lexists("/".join(pattern.parts))
            locators = [] if is_absent and rule.table.optional else [pattern.text]
        else:
            locators = find_sources(pattern.text, allow_none=rule.table.optional)
    except BlockhaulError as error:
        yield f"cannot list {pattern.text}: {error}"
        return
    for locator in locators:
        if only in (None, locator) and not _is_skipped(rule, locator):
            try:
                yield _described(rule, locator, prefix)
            except BlockhaulError as error:
                yield f"{path_text(locator)} is not offered: {error}"


def source_of(rule: SourceRule, locator: str) -> Source:
    if rule.command:
        return CommandSource(rule.command)
    table = rule.table
    return open_source(locator, exclude=table.exclude, one_file_system=table.one_file_system)


def _is_skipped(rule: SourceRule, locator: str) -> bool:
    last = locator.removeprefix(rule.pattern.kind).rpartition("/")[2]
    return any(fnmatchcase(each, skip) for skip in rule.table.skip for each in (locator, last))


def _described(rule: SourceRule, locator: str, prefix: str) -> protocol.Source:
    pattern = rule.pattern
    if not pattern.fits(locator) or path_text(locator) != locator:
        raise BlockhaulError("its name is not plain UTF-8 text; rename it, or add it to skip")
    if obstacle := pattern.obstacle(locator):
        raise BlockhaulError(f"{obstacle}; add it to skip, or set follow-links")
    identity = source_of(rule, locator).identity
    name = prefix + identity.removeprefix(f"{host_name()}:") if prefix else identity
    if rule.table.name:
        name = prefix + rule.table.name
    if max(len(name), len(locator)) > _MOST_CHARACTERS:
        raise BlockhaulError(f"its name has over {_MOST_CHARACTERS} characters; add it to skip")
    kind, size = pattern.kind.rstrip(":"), None
    if not kind:
        kind, size = _kind_and_size(locator)
    places = locator.removeprefix(pattern.kind).split("/")[:-1]
    labels = dict(zip(_PLACE_LABELS.get(pattern.kind, ()), places, strict=False))
    return protocol.Source(locator, name, kind, size, {"kind": kind} | labels | rule.table.labels)


def _kind_and_size(path: str) -> tuple[str, int | None]:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return "directory", None
        if stat.S_ISREG(status.st_mode):
            return "file", status.st_size
        number = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
        with open(f"/sys/dev/block/{number}/size") as sectors:
            return "device", int(sectors.read()) * 512
    return "device", None

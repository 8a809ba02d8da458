"""Checking what a file of settings says, before any job starts."""

import dataclasses
import glob
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote

from blockhaul.engine.backup_options import BackupOptions
from blockhaul.engine.names import check_name
from blockhaul.engine.prune.options import PruneOptions
from blockhaul.engine.rules import Keep
from blockhaul.runtime.budget import Budget
from blockhaul.runtime.errors import UsageError, VolumeError
from blockhaul.runtime.limits import Limits
from blockhaul.stores.rdma import Rdma
from blockhaul.volumes.locator import backend_of, local_path, open_source
from blockhaul.volumes.source import Request


def check_setting(name: str, value: Any) -> None:
    """Raise UsageError if the jobs would refuse this value of a keyword argument."""
    name = "tags" if name == "tag" else name
    if name == "name":
        check_name(value)
    elif name == "jobs" and value < 1:
        raise UsageError(f"the number of jobs must be 1 or more, not {value}")
    elif name in ("memory", "cpus") and not isinstance(value, frozenset):
        Budget(**{name: value})
    elif name.startswith("limit_") and math.isfinite(value):
        Limits(**{name.removeprefix("limit_"): value})
    elif name.startswith("keep_") and value:
        rules_of({name: value})
    elif name.startswith("rdma"):
        Rdma(**{name.removeprefix("rdma_") if "_" in name else "mode": value})
    elif name in ("sources", "each"):
        for locator in value:
            anchored(locator, "/")
    for kind in (BackupOptions, PruneOptions):
        if name in (field.name for field in dataclasses.fields(kind)):
            kind(**{name: value})


def rules_of(settings: Mapping[str, Any]) -> Keep:
    """From the settings `keep_last`, `keep_daily` and so on. Any other is passed over."""
    rules = (name for name in settings if name.startswith("keep_"))
    return Keep(**{name.removeprefix("keep_"): settings[name] for name in rules})


def anchored(locator: str, folder: str, *, is_pattern: bool = False) -> str:
    """The same source, with any relative path in it counted from `folder`."""
    if with_path := re.fullmatch(r"(?s)(qcow2:|vmdk:|vhdx:|qmp:)(.+)", locator):
        kind, path = with_path.groups()
    elif backend_of(locator):
        return re.sub(
            r"(?<=[?&])(socket|tls-certificates|tls-psk-file)=(?!/|%2[Ff]|%00|&|$)",
            lambda found: f"{found[0]}{quote(folder)}/",
            locator,
        )
    else:
        kind, path = "", local_path(locator)
    folder = glob.escape(folder) if is_pattern and kind != "qmp:" else folder
    return kind + os.path.join(folder, os.path.expanduser(path))


def check_source(locator: str, warn: Callable[[str], None]) -> str:
    """Reach a source without taking a snapshot of it. Returns its default name."""
    source = open_source(locator)
    if backend_of(locator) is None and not os.access(locator, os.R_OK):
        raise VolumeError(f"cannot read {locator}; run as a user who has the permission")
    with source.claim(Request(None, warn)):
        return source.identity

"""From the SOURCE or TARGET that a user types to a source or a path."""

import os
import re

from blockhaul.runtime.errors import UsageError
from blockhaul.volumes.file import FileSource
from blockhaul.volumes.source import Source

# Taking one of these for a file name would restore into a stray file and report success.
_RESERVED = re.compile(r"(?i)(qcow2|vmdk|vhdx|rbd|qmp|libvirt|ebs|lvm):|[a-z][a-z0-9+]*://|-$")


def open_source(locator: str | os.PathLike[str] | Source) -> Source:
    """The source that a user means. One that is not there is refused at once."""
    return locator if isinstance(locator, Source) else FileSource(local_path(locator))


def local_path(locator: str | os.PathLike[str]) -> str:
    """A path object is always a path. Text may name another kind of volume, which is refused."""
    text = os.fspath(locator)
    if not text or "\0" in text:
        raise UsageError("a source or target is empty or not a path; give a file or a block device")
    if isinstance(locator, str) and (kind := _RESERVED.match(text)):
        raise UsageError(
            f"this version takes only files and block devices, not '{kind[0]}'; "
            "for a file with such a name, put ./ before it"
        )
    return text

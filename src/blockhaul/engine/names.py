"""Limits on what a snapshot records. They are checked before any data is stored."""

import re
from collections.abc import Sequence

from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import UsageError
from blockhaul.volumes.base import MAX_VOLUME_SIZE
from blockhaul.volumes.source import CapturedTree, CapturedVolume

LATEST = "latest"
MAX_NAME_LENGTH = 4096
MAX_TAGS = 256
MAX_LABEL_LENGTH = 256
MAX_MEMBERS = 256
MAX_ATTACHMENT_BYTES = 64 * MIB

_NOT_UTF8 = re.compile("[\ud800-\udfff]")


def check_label(what: str, text: str, longest: int = MAX_LABEL_LENGTH) -> None:
    if not text.strip() or len(text) > longest or _NOT_UTF8.search(text):
        raise UsageError(f"{what} must be 1 to {longest} characters of UTF-8; choose another")


def check_utf8(what: str, text: str) -> None:
    if _NOT_UTF8.search(text):
        raise UsageError(f"{what} must be UTF-8, unlike {text!r:.80}")


def check_name(name: str) -> None:
    check_label("a snapshot's name (--name)", name, MAX_NAME_LENGTH)
    if name == LATEST:
        raise UsageError(f"'{LATEST}' means the newest snapshot; choose another name")


def check_tags(tags: Sequence[str]) -> None:
    if len(tags) > MAX_TAGS:
        raise UsageError(f"a snapshot may have at most {MAX_TAGS} tags; give fewer")
    for tag in tags:
        check_label("a tag", tag)


def is_file_name(name: str) -> bool:
    """Members and attachments are restored under their names, which must not lead elsewhere."""
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


def check_members(
    volumes: Sequence[CapturedVolume | CapturedTree], attachments: Sequence[tuple[str, bytes]]
) -> None:
    if not 1 <= len(volumes) <= MAX_MEMBERS:
        raise UsageError(f"a snapshot has 1 to {MAX_MEMBERS} members, not {len(volumes)}")
    names = [volume.name for volume in volumes] + [name for name, _ in attachments]
    for name in names:
        if not is_file_name(name) or _NOT_UTF8.search(name) or names.count(name) > 1:
            raise UsageError(f"members and attachments need distinct file names, unlike {name!r}")
    if sum(len(content) for _, content in attachments) > MAX_ATTACHMENT_BYTES:
        raise UsageError(f"attachments may hold at most {MAX_ATTACHMENT_BYTES // MIB} MiB in all")
    for volume in volumes:
        check_utf8("a change token", volume.token or "")
        if isinstance(volume, CapturedVolume) and not 0 <= volume.volume.size <= MAX_VOLUME_SIZE:
            raise UsageError(f"{volume.name} has {volume.volume.size} bytes; the limit is 1 EiB")

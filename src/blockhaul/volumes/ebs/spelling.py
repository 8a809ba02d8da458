"""What follows `ebs:` in a source or a target, checked against the service's limits."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from blockhaul.runtime.errors import UsageError

SNAPSHOT_ID = re.compile(r"snap-[0-9a-f]{1,59}")
_VOLUME_ID = re.compile(r"vol-(?!f+$)[0-9a-f]{1,59}")  # copies all have vol-ffffffff
_KEY_ARN = re.compile(r"arn:aws[a-z-]*:kms:[a-z0-9-]+:[0-9]{12}:key/[\w-]{1,128}", re.ASCII)
_OPTIONS = ("description", "encrypted", "kms-key", "tag", "write-zeros")
_MAX_TAGS = 50


@dataclass(frozen=True)
class NewSnapshot:
    description: str | None
    encrypted: bool
    kms_key: str | None
    tags: dict[str, str]
    write_zeros: bool


def is_volume_id(text: str) -> bool:
    return bool(_VOLUME_ID.fullmatch(text))


def parse_source(locator: str) -> str:
    """The id of a snapshot or of a volume."""
    text = locator.removeprefix("ebs:")
    if not (SNAPSHOT_ID.fullmatch(text) or is_volume_id(text)):
        raise UsageError(
            f"{locator!r:.80} names no EBS snapshot; give ebs:snap-… with its id, or ebs:vol-… "
            "for the newest snapshot of one volume"
        )
    return text


def parse_target(locator: str) -> NewSnapshot:
    head, _, query = locator.partition("?")
    if head != "ebs:new":
        raise UsageError(
            "an EBS snapshot or volume that exists cannot be written; restore to ebs:new, and "
            "create a volume from the snapshot that this makes"
        )
    options: dict[str, str] = {}
    tags: dict[str, str] = {}
    for item in filter(None, query.split("&")):
        name, _, value = item.partition("=")
        if name not in _OPTIONS:
            raise UsageError(f"ebs:new has no option {name!r:.40}; it has {', '.join(_OPTIONS)}")
        into = options
        if name == "tag":
            key, _, value = value.partition("=")
            name, into = _text(key, "a tag's key", 1, 127), tags
            value = _text(value, "a tag's value", 0, 255)
        else:
            value = _text(value, name, 1, 255)
        if name in into:
            raise UsageError(f"ebs:new is given {name!r} twice; give it once")
        into[name] = value
    if len(tags) > _MAX_TAGS:
        raise UsageError(f"an EBS snapshot has at most {_MAX_TAGS} tags; give fewer")
    kms_key = options.get("kms-key")
    if kms_key and not _KEY_ARN.fullmatch(kms_key):
        raise UsageError(
            "kms-key takes a key's ARN, not its id or alias; give arn:aws:kms:REGION:ACCOUNT:key/ID"
        )
    encrypted = _flag(options, "encrypted", default=bool(kms_key))
    if kms_key and not encrypted:
        raise UsageError("kms-key contradicts encrypted=false; leave one out")
    write_zeros = _flag(options, "write-zeros", default=False)
    return NewSnapshot(options.get("description"), encrypted, kms_key, tags, write_zeros)


def _text(quoted: str, what: str, shortest: int, longest: int) -> str:
    text = unquote(quoted, errors="surrogateescape")
    if not shortest <= len(text) <= longest or re.search("[\0\ud800-\udfff]", text):
        raise UsageError(
            f"in ebs:new, {what} must be {shortest} to {longest} characters of UTF-8; correct it"
        )
    return text


def _flag(options: dict[str, str], name: str, *, default: bool) -> bool:
    if options.get(name) not in (None, "true", "false"):
        raise UsageError(f"in ebs:new, {name} is true or false; give {name}=true")
    return options[name] == "true" if name in options else default

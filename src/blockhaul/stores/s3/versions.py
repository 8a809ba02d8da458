"""Pages of ListObjectVersions. A listing is complete or it fails; it neither ends early nor loops.

A page holds whole histories, so the next starts after a key, and not after a version that may be
deleted meanwhile.
"""

from collections import defaultdict
from datetime import datetime
from typing import NamedTuple
from urllib.parse import unquote_plus

from blockhaul.runtime.errors import StoreError, TransientStoreError
from blockhaul.stores.base import History, HistoryPage, Version
from blockhaul.stores.s3.client import Client
from blockhaul.stores.s3.listing import LARGEST_REPLY, MOST_EMPTY_PAGES
from blockhaul.stores.s3.refusals import byte_count, fields_of, parse_xml, unix_time


class _Entry(NamedTuple):
    key: str
    is_latest: bool
    version: Version


class _Reply(NamedTuple):
    entries: list[_Entry]
    following: tuple[str, str] | None  # the key and the version to go on after


def history_page(client: Client, root: str, prefix: str, token: str | None) -> HistoryPage:
    """The histories of the objects under `root + prefix`, named without `root`."""
    prefix, after = root + prefix, token or ""
    entries: defaultdict[str, dict[str, _Entry]] = defaultdict(dict)
    markers, asked, empty_pages = (after, ""), set(), 0
    while True:
        asked.add(markers)
        reply = _ask(client, prefix, markers)
        if any(entry.key < max(entries, default=after) for entry in reply.entries):
            raise _incomplete(client, prefix, "repeats keys or sends them out of order")
        for entry in reply.entries:
            if entry.key > after:
                entries[entry.key][entry.version.id] = entry
        if reply.following is None or len(entries) > 1:
            break
        markers, empty_pages = reply.following, empty_pages + (not reply.entries)
        if not markers[0] or markers in asked or empty_pages > MOST_EMPTY_PAGES:
            raise _incomplete(client, prefix, "says that there are more, and gives no way there")
    keys = sorted(entries)
    if reply.following:
        keys.pop()  # it may have more versions
    histories = [
        History(key[len(root) :], _newest_first(list(entries[key].values())))
        for key in keys
        if key.startswith(prefix) and not key.endswith("/")  # a "folder"
    ]
    return HistoryPage(histories, keys[-1] if reply.following else None)


def versions_of(client: Client, key: str) -> list[Version]:
    """Newest first. A key lists before all that start with it, so one page is enough."""
    histories = history_page(client, "", key, None).histories
    return [version for each in histories[:1] if each.name == key for version in each.versions]


def _ask(client: Client, prefix: str, markers: tuple[str, str]) -> _Reply:
    query = {"versions": "", "encoding-type": "url", "prefix": prefix}
    query |= {k: v for k, v in zip(("key-marker", "version-id-marker"), markers, strict=True) if v}
    with client.request("GET", query=query, doing="list the versions in") as response:
        body = response.read(LARGEST_REPLY)
    try:
        reply = _parse(body)
    except (ValueError, KeyError, OverflowError):
        raise TransientStoreError(
            f"the versions of s3://{client.settings.bucket}/{prefix} came garbled or too large"
        ) from None
    keys = [entry.key for entry in reply.entries if not entry.version.is_marker]
    if keys != sorted(keys):  # some stores send the markers apart, so those prove nothing
        raise _incomplete(client, prefix, "sends keys out of order")
    return reply


def _parse(body: bytes) -> _Reply:
    result = parse_xml(body.decode())
    if not result.tag.endswith("VersionsResult"):  # as from a store that ignores the question
        raise ValueError(result.tag)
    fields = fields_of(result)
    decode = unquote_plus if fields.get("EncodingType") == "url" else str
    entries = []
    for element in result:
        if (kind := element.tag.rpartition("}")[2]) in ("Version", "DeleteMarker"):
            entry, is_marker = fields_of(element), kind == "DeleteMarker"
            version = Version(
                entry["VersionId"] or "null",
                unix_time(datetime.fromisoformat(entry["LastModified"])),
                0 if is_marker else byte_count(entry["Size"]),
                "" if is_marker else entry.get("ETag") or entry["VersionId"],
                is_marker,
            )
            entries.append(_Entry(decode(entry["Key"]), entry["IsLatest"] == "true", version))
    if {"true": True, "false": False}[fields["IsTruncated"].strip().lower()]:
        key, version_id = fields.get("NextKeyMarker", ""), fields.get("NextVersionIdMarker", "")
        return _Reply(entries, (decode(key), version_id))
    return _Reply(entries, None)


def _newest_first(entries: list[_Entry]) -> list[Version]:
    """Times may be whole seconds, so equal ones keep the store's order."""
    entries.sort(key=lambda entry: (not entry.is_latest, -entry.version.time))
    return [entry.version for entry in entries]


def _incomplete(client: Client, prefix: str, fault: str) -> StoreError:
    return StoreError(
        f"cannot list all versions of s3://{client.settings.bucket}/{prefix}: the store {fault}; "
        "upgrade it, or use another store"
    )

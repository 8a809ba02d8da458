"""Pages of ListObjectsV2. A listing is complete or it fails; it neither ends early nor loops."""

from datetime import datetime
from typing import NamedTuple
from urllib.parse import unquote_plus

import msgspec

from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import StoreError, TransientStoreError
from blockhaul.stores.base import ObjectInfo, Page
from blockhaul.stores.s3.client import Client
from blockhaul.stores.s3.refusals import byte_count, fields_of, parse_xml, unix_time

LARGEST_REPLY = 8 * MIB  # a thousand of the longest keys take less than half
MOST_EMPTY_PAGES = 1000  # in a row; S3 sends some while it passes over delete markers


class _Reply(NamedTuple):
    objects: list[ObjectInfo]
    truncated: bool
    token: str


class _Cursor(msgspec.Struct, frozen=True):
    """What a page's token holds."""

    token: str = ""  # the server's; with none, go on after `last_key`
    last_key: str = ""
    pages: int = 0
    empty_pages: int = 0
    landmark: str = ""  # an earlier token, by which a cycle shows (Brent's method)


def list_page(client: Client, root: str, prefix: str, token: str | None) -> Page:
    """Objects under `root + prefix`, named without `root`."""
    cursor = msgspec.json.decode(token, type=_Cursor) if token else _Cursor()
    ordered = client.settings.zone is None
    prefix = root + prefix
    url = f"s3://{client.settings.bucket}/{prefix}"
    # A directory bucket takes only prefixes that end in a slash.
    asked = prefix if ordered else prefix[: prefix.rfind("/") + 1]
    query = {"list-type": "2", "encoding-type": "url", "prefix": asked}
    if cursor.token:
        query["continuation-token"] = cursor.token
    elif cursor.last_key:
        query["start-after"] = cursor.last_key
    with client.request("GET", query=query) as response:
        body = response.read(LARGEST_REPLY)
    try:
        reply = _parse(body)
    except (ValueError, KeyError, OverflowError):
        raise TransientStoreError(f"the listing of {url} came garbled or too large") from None
    try:
        objects, following = _advance(cursor, reply, ordered=ordered)
    except ValueError as fault:
        raise StoreError(
            f"cannot list all of {url}: the store {fault}; upgrade it, or use another store"
        ) from None
    return Page(
        [
            found._replace(name=found.name[len(root) :])
            for found in objects
            if found.name.startswith(prefix) and not found.name.endswith("/")  # a "folder"
        ],
        msgspec.json.encode(following).decode() if following else None,
    )


def token_after(key: str) -> str:
    """The token of a page that starts after `key`, which includes the root."""
    return msgspec.json.encode(_Cursor(last_key=key)).decode()


def _parse(body: bytes) -> _Reply:
    result = parse_xml(body.decode())
    fields = fields_of(result)
    decode = unquote_plus if fields.get("EncodingType") == "url" else str
    objects = [
        ObjectInfo(
            decode(entry["Key"]),
            byte_count(entry["Size"]),
            unix_time(datetime.fromisoformat(entry["LastModified"])),
        )
        for entry in map(fields_of, result.iterfind("{*}Contents"))
    ]
    truncated = {"true": True, "false": False}[fields["IsTruncated"].strip().lower()]
    return _Reply(objects, truncated, fields.get("NextContinuationToken", ""))


def _advance(
    cursor: _Cursor, reply: _Reply, *, ordered: bool
) -> tuple[list[ObjectInfo], _Cursor | None]:
    """A reply's new objects and where to go on. Raises ValueError with the store's fault."""
    objects = sorted(reply.objects)
    stuck = bool(reply.token) and reply.token in (cursor.token, cursor.landmark)
    token = "" if stuck else reply.token
    if ordered and objects and objects[0].name <= cursor.last_key:
        if not (stuck and cursor.token):
            raise ValueError("repeats keys or sends them out of order")
        return [], _Cursor(last_key=cursor.last_key, landmark=reply.token)
    if not reply.truncated:
        return objects, None
    if not token and not (ordered and objects and objects == reply.objects):
        raise ValueError("says that there are more keys, and gives no way to reach them")
    if not objects and cursor.empty_pages >= MOST_EMPTY_PAGES:
        raise ValueError("sends one empty page after another")
    pages = cursor.pages + 1
    return objects, _Cursor(
        token,
        objects[-1].name if objects else cursor.last_key,
        pages,
        0 if objects else cursor.empty_pages + 1,
        reply.token if pages.bit_count() == 1 else cursor.landmark,
    )

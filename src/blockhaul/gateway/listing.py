"""ListObjects, in both versions. A token is only the last key, so any replica can go on from it."""

import base64
import itertools
import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from urllib.parse import quote

from blockhaul.gateway.backend import Backend, Found
from blockhaul.gateway.refusals import S3Error, document, element
from blockhaul.gateway.targets import LONGEST_KEY, can_start_a_key

PARAMETERS = frozenset(
    {"continuation-token", "delimiter", "encoding-type", "fetch-owner", "list-type", "marker"}
    | {"max-keys", "prefix", "start-after"}
)
_MOST_KEYS = 1000
_PAST_ALL = "\U0010fffd"  # sorts after whatever a key may hold
_PASSED_OVER_BEFORE_A_JUMP = 100


def list_objects(backend: Backend, bucket: str, query: Mapping[str, str]) -> bytes:
    """The reply. It blocks, and the tenant must have been authorized for the prefix."""
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
    if not re.fullmatch("[0-9]{1,10}", asked := query.get("max-keys", str(_MOST_KEYS))):
        raise S3Error("InvalidArgument", "max-keys is not a number")
    most, is_second = min(int(asked), _MOST_KEYS), query.get("list-type") == "2"
    after = query.get("start-after" if is_second else "marker", "")
    if token := query.get("continuation-token"):
        after = _key_in(token)
    for text in (prefix, delimiter, after, query.get("start-after", "")):
        if not text.isprintable() or len(text.encode()) > LONGEST_KEY:
            raise S3Error("InvalidArgument", "a parameter is too long, or has a control character")
    entries: list[Found | str] = []
    if most and can_start_a_key(prefix):
        entries += itertools.islice(_entries(backend, prefix, delimiter, after), most + 1)
    is_truncated, entries = len(entries) > most, entries[:most]

    is_encoded = query.get("encoding-type") == "url"

    def spell(tag: str, text: str) -> str:
        return element(tag, quote(text) if is_encoded else text)

    parts = [element("Name", bucket), spell("Prefix", prefix), element("MaxKeys", most)]
    parts.append(element("IsTruncated", str(is_truncated).lower()))
    parts += [element("EncodingType", "url")] * is_encoded
    parts += [spell("Delimiter", delimiter)] * bool(delimiter)
    last = next((each if isinstance(each, str) else each.key for each in entries[::-1]), "")
    if is_second:
        parts.append(element("KeyCount", len(entries)))
        parts += [element("ContinuationToken", token)] * bool(token)
        parts += [spell("StartAfter", query.get("start-after", ""))] * ("start-after" in query)
        following = base64.urlsafe_b64encode(last.encode()).decode()
        parts += [element("NextContinuationToken", following)] * is_truncated
    else:
        parts += [spell("Marker", after), *[spell("NextMarker", last)] * is_truncated]
    for found in (each for each in entries if isinstance(each, Found)):
        time = datetime.fromtimestamp(found.time, UTC).isoformat(timespec="milliseconds")
        parts.append(
            f"<Contents>{spell('Key', found.key)}<Size>{found.size}</Size>"
            f"<LastModified>{time.replace('+00:00', 'Z')}</LastModified>"
            f"{found.etag and element('ETag', found.etag)}"
            "<StorageClass>STANDARD</StorageClass></Contents>"
        )
    folders = (each for each in entries if isinstance(each, str))
    parts += [f"<CommonPrefixes>{spell('Prefix', each)}</CommonPrefixes>" for each in folders]
    return document("ListBucketResult", "".join(parts))


def _entries(backend: Backend, prefix: str, delimiter: str, after: str) -> Iterator[Found | str]:
    """Objects, and once each the common prefixes that stand for those with a delimiter."""
    start, folder, passed_over = after, after, 0
    while True:
        for found in backend.objects(prefix, start):
            end = found.key.find(delimiter, len(prefix)) if delimiter else -1
            if end < 0:
                yield found
            elif (common := found.key[: end + len(delimiter)]) > folder:
                folder, passed_over = common, 0
                yield common
            elif (passed_over := passed_over + 1) > _PASSED_OVER_BEFORE_A_JUMP:
                start, passed_over = common + _PAST_ALL, 0
                break
        else:
            return


def _key_in(token: str) -> str:
    try:
        return base64.b64decode(token, b"-_", validate=True).decode()
    except ValueError:
        raise S3Error("InvalidArgument", "the continuation token is not the gateway's") from None

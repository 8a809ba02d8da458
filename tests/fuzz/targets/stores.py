"""What S3 and EBS answer. The clients are real, and their connections are the input."""

import contextlib
import functools
import io
import json
import os
from itertools import islice
from unittest import mock

from botocore.awsrequest import AWSResponse
from urllib3 import HTTPResponse

from blockhaul.runtime.errors import BlockhaulError, CancelledError, StoreError
from blockhaul.stores.base import Placement
from blockhaul.stores.s3.store import S3Store
from blockhaul.stores.s3_access import S3Access
from blockhaul.volumes.ebs import snapshots
from blockhaul.volumes.ebs.client import Aws, Caller
from blockhaul.volumes.ebs.volume import SnapshotVolume, size_by_listing
from tests.fuzz.peers import socket_with
from tests.fuzz.registry import each_of, saved, target

ENDPOINT = "http://127.0.0.1:1"  # never connected to
DATE = "2026-01-02T03:04:05.000Z"


@functools.cache
def s3_store():
    keys = saved(b"[default]\naws_access_key_id = a\naws_secret_access_key = b\n", "aws-keys")
    files = {"credentials_file": str(keys), "config_file": str(saved(b"", "aws-config"))}
    access = S3Access(endpoint=ENDPOINT, region="us-east-1", **files)
    return S3Store("s3://bucket/root", timeout=60, access=access)


@contextlib.contextmanager
def s3_answering(data):
    """To each request. A reply that has a head and states no length is given its own."""
    head, _, body = data.partition(b"\r\n\r\n")
    if not data.startswith(b"HTTP"):
        head, body = b"HTTP/1.1 200 OK", data
    if b"length:" not in head and b"chunked" not in head:
        head += b"\r\ncontent-length: %d" % len(body)
    client, count = (store := s3_store())._client, 0
    [transport] = client._transports.values()
    client.saw_versions, store._says_versioned = False, None

    def connect():
        nonlocal count
        assert (count := count + 1) < 20, "it asks for ever"
        ours, theirs = socket_with(head + b"\r\nconnection: close\r\n\r\n" + body)
        stack.enter_context(theirs)
        return ours

    with contextlib.ExitStack() as stack:
        transport._connect = connect
        stack.callback(store.close)
        yield store
        assert abs(store.now()) < 1e12


def entry(tag, key, more=""):
    return f"<{tag}><Key>root/{key}</Key><LastModified>{DATE}</LastModified>{more}</{tag}>"


SIZE = "<Size>12</Size>"
OBJECTS = "<EncodingType>url</EncodingType>" + entry("Contents", "a", SIZE)
OBJECTS += entry("Contents", "b%20c", SIZE)
VERSIONS = entry("Version", "a", f"{SIZE}<VersionId>1</VersionId><IsLatest>false</IsLatest>")
VERSIONS += entry("DeleteMarker", "a", "<VersionId>2</VersionId><IsLatest>true</IsLatest>")
VERSIONS += entry("Version", "b", f"{SIZE}<VersionId>3</VersionId><IsLatest>true</IsLatest>")
MORE, NO_MORE = (f"<IsTruncated>{word}</IsTruncated>" for word in ("true", "false"))


def document(tag, content):
    return f'<{tag} xmlns="http://s3.amazonaws.com/doc/2006-03-01/">{content}</{tag}>'


@target(
    document("ListBucketResult", NO_MORE + OBJECTS),
    document(
        "ListBucketResult", f"{MORE}<NextContinuationToken>t</NextContinuationToken>{OBJECTS}"
    ),
)
def s3_listing(data):
    with s3_answering(data) as store:
        page = store.list_page("", None)
        assert all(0 <= each.size < 1 << 63 for each in page.objects)
        with contextlib.suppress(StoreError):  # the same page again cannot be right
            list(store.list(""))


@target(
    document("ListVersionsResult", NO_MORE + VERSIONS),
    document("ListVersionsResult", f"{MORE}<NextKeyMarker>root/b</NextKeyMarker>{VERSIONS}"),
)
def s3_versions(data):
    with s3_answering(data) as store:
        histories = store.history_page("", None).histories
        assert all(0 <= each.size < 1 << 63 for one in histories for each in one.versions)


@target(
    document(
        "Retention",
        f"<Mode>COMPLIANCE</Mode><RetainUntilDate>{DATE}</RetainUntilDate><Status>Enabled</Status>"
        "<ObjectLockEnabled>Enabled</ObjectLockEnabled>",
    ),
    rounds=8,
)
def s3_settings(data):
    with s3_answering(data) as store:
        lock = Placement(lock_mode="COMPLIANCE")
        each_of(
            lambda: store.retention("a"), store.is_versioned, lambda: store.check_placement(lock)
        )


NOW = "date: Fri, 02 Jan 2026 03:04:05 GMT"


@target(
    f"HTTP/1.1 200 OK\r\n{NOW}\r\ncontent-length: 4\r\n\r\ndata",
    "HTTP/1.1 200 OK\r\ncontent-range: bytes 0-3/4\r\ntransfer-encoding: chunked\r\n\r\n"
    "4\r\ndata\r\n0\r\n\r\n",
    f"HTTP/1.1 200 OK\r\n{NOW}\r\nx-amz-storage-class: GLACIER\r\nx-amz-restore: "
    'ongoing-request="false", expiry-date="Fri, 09 Jan 2026 00:00:00 GMT"\r\n\r\ndata',
    memory=300 << 20,  # an object that is read whole may have 256 MiB
    rounds=8,
)
def s3_object(data):
    with s3_answering(data) as store:
        each_of(
            lambda: store.get("a"),
            lambda: store.get_into("a", 0, memoryview(bytearray(8))),
            lambda: store.thaw("a", 1, "bulk"),
        )


@target(
    f"HTTP/1.1 403 Forbidden\r\n{NOW}\r\n\r\n<Error><Code>RequestTimeTooSkewed</Code>"
    f"<Message>Too far</Message><ServerTime>{DATE}</ServerTime></Error>",
    "HTTP/1.1 400 Bad\r\nx-amz-bucket-region: us-east-1\r\n\r\n"
    "<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>",
    memory=300 << 20,
)
def s3_refusal(data):
    """The next request is signed with the clock and for the region that a refusal names."""
    client = s3_store()._client
    route, client._signer.clock_offset = client._route, 0
    try:
        with s3_answering(data) as store:
            for _ in range(2):
                with contextlib.suppress(StoreError):
                    store.get("a")
    finally:
        client._route, client._signer.clock_offset = route, 0


@functools.cache
def aws():
    nothing = str(saved(b"", "aws-config"))
    settings = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_REGION": "us-east-1"}
    settings |= {"AWS_CONFIG_FILE": nothing, "AWS_SHARED_CREDENTIALS_FILE": nothing}
    settings |= {"AWS_ENDPOINT_URL": ENDPOINT, "AWS_EC2_METADATA_DISABLED": "true"}
    replies = []

    def answer(request, **_):
        status, body = replies.pop(0) if replies else (403, b"")
        raw = HTTPResponse(io.BytesIO(body), preload_content=False)
        return AWSResponse(request.url, status, {}, raw)

    with mock.patch.dict(os.environ, settings, clear=True):
        made = Aws()
        for service in "ebs", "ec2":
            made.client(service).meta.events.register("before-send", answer)
    return made, replies


def aws_answering(data, status=200):
    """A few times, and then with a refusal."""

    def sleep(seconds):
        if seconds:
            raise CancelledError("it would try again")

    made, replies = aws()
    replies[:] = [(status, data)] * 6
    return Caller(made, sleep)


def block_list(key, token):
    blocks = [{"BlockIndex": index, token: "dG9rZW4="} for index in (0, 1, 7)]
    return {key: blocks, "ExpiryTime": 1.7e9, "VolumeSize": 1, "BlockSize": 524288}


@target(
    json.dumps(
        block_list("Blocks", "BlockToken") | block_list("ChangedBlocks", "SecondBlockToken")
    ),
    slow=True,
    rounds=25,
)
def ebs_blocks(data):
    caller = aws_answering(data)
    with contextlib.closing(SnapshotVolume(caller, "snap-1", 1 << 30)) as volume:
        each_of(
            lambda: size_by_listing(caller, "snap-1"),
            lambda: list(islice(volume.extents(0, volume.size), 100)),
            lambda: list(volume.changes_since("ebs:us-east-1:snap-2")),
        )


ITEM = (
    "<item><snapshotId>snap-1</snapshotId><volumeId>vol-1</volumeId><status>completed</status>\n"
    f"<startTime>{DATE}</startTime>\n<volumeSize>1</volumeSize>\n<encrypted>false</encrypted>\n"
    "<fullSnapshotSizeInBytes>524288</fullSnapshotSizeInBytes></item>\n"
)


@target(
    document("DescribeSnapshotsResponse", f"<snapshotSet>\n{ITEM * 2}</snapshotSet>"),
    slow=True,
    rounds=25,
)
def ebs_snapshots(data):
    caller = aws_answering(data)
    each_of(
        lambda: snapshots.describe(caller, "snap-1").check_usable(),
        lambda: snapshots.newest_of(caller, "vol-1"),
    )


@target(
    '{"__type": "ValidationException", "Message": "no", "Reason": "INVALID_PAGE_TOKEN"}',
    "<Response><Errors><Error><Code>InvalidSnapshot.NotFound</Code><Message>no</Message></Error>"
    "</Errors><RequestID>1</RequestID></Response>",
    slow=True,
    rounds=25,
)
def ebs_refusal(data):
    for ask in size_by_listing, snapshots.describe:
        try:
            ask(aws_answering(data, 400), "snap-1")
        except BlockhaulError:
            continue
        raise AssertionError("a refusal was taken for an answer")

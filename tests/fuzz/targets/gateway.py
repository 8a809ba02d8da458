"""What a client sends to the gateway, and the tokens of RDMA."""

import posixpath
from xml.etree import ElementTree

from blockhaul.gateway.backend import Found
from blockhaul.gateway.checksums import Checksums
from blockhaul.gateway.chunked import SMALLEST_CHUNK, ChunkDecoder
from blockhaul.gateway.listing import list_objects
from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.roles import authorize
from blockhaul.gateway.signatures import Signed, authenticate
from blockhaul.gateway.targets import Range, Target
from blockhaul.gateway.tenants import Tenant
from blockhaul.rdma.wire import FabricToken, Prepare, RcToken
from blockhaul.runtime.errors import UsageError
from tests.fuzz.registry import target, typed
from tests.gateway.wire import chunked

TENANT = Tenant(
    "t", "AKIAIOSFODNN7EXAMPLE", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", "t/", "maintain"
)
# The example in AWS's description of Signature Version 4.
NOW = 1369353600
EXAMPLE = {
    "host": "examplebucket.s3.amazonaws.com",
    "range": "bytes=0-9",
    "x-amz-content-sha256": "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
    "x-amz-date": "20130524T000000Z",
    "authorization": "AWS4-HMAC-SHA256 Credential=AKIAIOSFODNN7EXAMPLE/20130524/us-east-1/s3/"
    "aws4_request,SignedHeaders=host;range;x-amz-content-sha256;x-amz-date,"
    "Signature=f0e8bdb87c964420e857bd35b5d6ed310bd44f0170aba48dd91039c6036bdb41",
}


def head_of(headers):
    return "".join(f"{name}: {value}\n" for name, value in headers.items())


def headers_in(data):
    lines = (line.partition(":") for line in typed(data).split("\n") if line)
    return {name.lower(): value.strip(" ") for name, _, value in lines}


@target(head_of(EXAMPLE), rounds=100)
def gateway_signature(data):
    """It holds only for what was signed."""
    headers = headers_in(data)
    authenticate("GET", Target.parse("/test.txt"), headers, {TENANT.access_key: TENANT}, NOW)
    assert all("".join(headers[k].split()) == "".join(v.split()) for k, v in EXAMPLE.items())


@target("/b/t/data/a%20b", "/b/t%2F%2e.a/%C3%A9?x-id=PutObject&a+b", rounds=100)
def gateway_key(data):
    """One that is let through is a plain path under the tenant's prefix."""
    key = Target.parse(typed(data)).key
    authorize(TENANT, "put", key)
    assert posixpath.normpath(key.replace("\\", "/")) == key
    assert key.startswith("t/")
    assert "\0" not in key


@target("bytes=1-8", "bytes=-3", "bytes=9-", rounds=200)
def gateway_range(data):
    if wanted := Range.parse(typed(data)):
        assert Range.parse(str(wanted)) == wanted
        assert 0 <= (span := wanted.within(10)).start < span.stop <= 10


class Keys:
    def objects(self, prefix, after):
        keys = "a-b", "a/b/c", "a/b0", "z/é<"
        return (Found(key, 1, 0, "") for key in keys if key.startswith(prefix) and key > after)


@target(
    "list-type=2&prefix=a&delimiter=%2F&max-keys=1&encoding-type=url&continuation-token=YQ%3D%3D",
    "marker=a&prefix=&start-after=a",
    rounds=100,
)
def gateway_listing(data):
    try:
        document = list_objects(Keys(), "b", Target.parse("/b?" + typed(data)).query)
    except S3Error as error:
        ElementTree.fromstring(error.document())
        raise
    ElementTree.fromstring(document)


SIGNED = Signed(TENANT, b"key", "time", "scope", "0" * 64)
CHUNKS, TRAILER = [bytes(SMALLEST_CHUNK), b"\r\n0\r\n"], {"x-amz-checksum-crc32": "AAAAAA=="}


def decoded(body, size, signed, step):
    decoder = ChunkDecoder(size, signed)
    pieces = (decoder.feed(body[at : at + step]) for at in range(0, len(body), step))
    return b"".join(b"".join(each) for each in pieces), decoder.finish()


@target(
    *(chunked(chunks, TRAILER, how) for how in (None, SIGNED) for chunks in (CHUNKS, CHUNKS[1:])),
    rounds=60,
)
def gateway_chunks(data):
    """They decode alike however they arrive, and signed ones cannot be altered."""
    signed = SIGNED if b"signature" in data else None
    content = b"".join(CHUNKS[len(data) < SMALLEST_CHUNK :])
    body, trailer = whole = decoded(data, len(content), signed, len(data) + 1)
    assert decoded(data, len(content), signed, 61) == whole
    assert len(body) == len(content)
    assert not signed or (body == content and trailer in (TRAILER, {}))


@target(
    head_of({"content-md5": "1B2M2Y8AsgTpgAmY7PhCfg==", "x-amz-trailer": "x-amz-checksum-crc32"})
    + head_of({"x-amz-content-sha256": EXAMPLE["x-amz-content-sha256"]}),
    rounds=100,
)
def gateway_checksums(data):
    Checksums(headers_in(data)).verify(TRAILER)


def rdma_target(kind, seed, read=typed, write=str):
    def run(data):
        try:
            parsed = kind.parse(read(data))
        except ValueError as error:  # as it promises
            raise UsageError(str(error)) from None
        assert kind.parse(read(write(parsed).encode())) == parsed

    name = f"rdma-{kind.__name__.lower().removesuffix('token')}"
    target(write(seed), name=name, rounds=100)(run)


QUEUE_PAIR = RcToken(17, bytes(range(16)), 1)
rdma_target(FabricToken, FabricToken(4096, 1 << 20, "tcp;ofi_rxm", b"\2\0\x1f\x90", 7))
rdma_target(RcToken, QUEUE_PAIR)
rdma_target(
    Prepare,
    Prepare("GET", "bucket", "a/é b", 4096, 512, QUEUE_PAIR, 5, 9),
    headers_in,
    lambda request: head_of(request.headers()),
)

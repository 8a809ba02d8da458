"""The parsers, fuzzed: any input gives the right result or an S3Error."""

import contextlib
import posixpath
import random
from xml.etree import ElementTree

import pytest

from blockhaul.gateway.chunked import SMALLEST_CHUNK, ChunkDecoder
from blockhaul.gateway.directory import DirectoryBackend
from blockhaul.gateway.listing import PARAMETERS, list_objects
from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.roles import authorize
from blockhaul.gateway.signatures import Signed, authenticate
from blockhaul.gateway.targets import Range, Target
from blockhaul.gateway.tenants import Tenant
from tests.gateway.wire import chunked

# The worked example "GET Object" of Amazon's manual for Signature Version 4.
TENANT = Tenant(
    "t", "AKIAIOSFODNN7EXAMPLE", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", "t/", "maintain"
)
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


def signed_by(headers):
    return authenticate("GET", Target.parse("/test.txt"), headers, {TENANT.access_key: TENANT}, NOW)


def mutated(data, rng, alphabet):
    start = rng.randrange(len(data))
    return data[:start] + rng.choice(alphabet) + data[start + rng.choice((0, 1, 1, 5)) :]


def test_a_signature_holds_only_for_what_was_signed():
    assert signed_by(EXAMPLE).tenant is TENANT
    rng = random.Random(0)
    for _ in range(1500):
        name = rng.choice(list(EXAMPLE))
        value = mutated(EXAMPLE[name], rng, ["", *"0 9a/,;=Z\0é\udc80"])
        with contextlib.suppress(S3Error):
            signed_by(EXAMPLE | {name: value})
            assert value.replace(" ", "") == EXAMPLE[name].replace(" ", "")


def decode(body, size, signed, rng):
    decoder, content, position = ChunkDecoder(size, signed), b"", 0
    while position < len(body):
        step = rng.choice((1, 2, 50, 9000, 100_000))
        content += b"".join(decoder.feed(body[position : position + step]))
        position += step
    return content, decoder.finish()


@pytest.mark.parametrize("signed", [None, Signed(TENANT, b"key", "time", "scope", "0" * 64)])
def test_chunks_decode_however_they_arrive_and_signed_ones_cannot_be_altered(signed):
    rng, trailer = random.Random(0), {"x-amz-checksum-crc32": "AAAAAA=="}
    for _ in range(400):
        chunks = [b"\r\n0" * 3000] * rng.randrange(3) + [rng.randbytes(9)] * rng.randrange(2)
        content, body = b"".join(chunks), chunked(chunks, trailer, signed)
        assert decode(body, len(content), signed, rng) == (content, trailer)
        cut = rng.choice([slice(0, 100), slice(-300, None)])  # where the framing is
        bad = bytearray(body)
        bad[cut] = mutated(
            body[cut], rng, [b"", b"\n", b"\r\n", b"0", b"f" * 17, b"\xff", b":" * 300]
        )
        with contextlib.suppress(S3Error):
            decoded, fields = decode(bytes(bad), len(content), signed, rng)
            assert len(decoded) == len(content)
            assert not signed or (decoded == content and fields in (trailer, {}))


@pytest.mark.parametrize(
    ("body", "size"),
    [
        (chunked([b"ab"]), 3),
        (chunked([b"ab"]), 1),
        (chunked([b"ab"])[:-5], 2),
        (chunked([b"a", b"b"]), 2),
        (chunked([bytes(SMALLEST_CHUNK)]) + b"\r\n" * 100, SMALLEST_CHUNK),
        (b"1" * 10_000, 2),
    ],
    ids=["short", "long", "no end", "tiny chunks", "endless trailer", "endless line"],
)
def test_wrong_framing_is_refused(body, size):
    with pytest.raises(S3Error):
        decode(body, size, None, random.Random(0))


def test_a_key_that_is_let_through_is_a_plain_path_under_the_prefix():
    rng, passed = random.Random(0), 0
    pieces = [*"t/t/a./\\?&=+ é", "..", "%2e", "%2F", "%5c", "%00", "%25", "%ff", "%", "%C3%A9"]
    for _ in range(3000):
        with contextlib.suppress(S3Error):
            key = Target.parse("/b/t" + "".join(rng.choices(pieces, k=rng.randrange(7)))).key
            authorize(TENANT, "put", key)
            assert posixpath.normpath(key.replace("\\", "/")) == key
            assert key.startswith("t/")
            assert "\0" not in key
            passed += 1
    assert passed > 30


def test_a_range_is_ignored_or_refused_or_within_the_object():
    rng, spans = random.Random(0), set()
    for _ in range(1000):
        text = "".join(rng.choices([*"019--, ٣", "9" * 30], k=rng.randrange(5)))
        with contextlib.suppress(S3Error):
            if wanted := Range.parse(f"bytes={text}"):
                assert Range.parse(str(wanted)) == wanted
                spans.add(wanted.within(10))
    assert len(spans) > 4
    assert all(0 <= span.start < span.stop <= 10 for span in spans)


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    keys = ["a-b", "a.b", "a/b/c", "a/b0", "a0", "z/é<", *(f"many/{n:03}" for n in range(150))]
    root = tmp_path_factory.mktemp("tree")
    for key in [*keys, "a/.blockhaul-partial-1", "lost+found/x"]:
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).touch()
    return DirectoryBackend(root), sorted(keys)


def test_pages_add_up_to_the_listing_that_s3_defines(tree):
    rng, (backend, keys) = random.Random(0), tree
    for _ in range(60):
        prefix, after = (rng.choice(keys[:6] + keys[-2:])[: rng.randrange(6)] for _ in range(2))
        delimiter, most = rng.choice(["", "/", "/", "b"]), rng.choice([1, 3, 1000])
        expected = set()
        for key in (key for key in keys if key.startswith(prefix)):
            end = key.find(delimiter, len(prefix)) if delimiter else -1
            expected.add(key if end < 0 else key[: end + 1])
        query = {"list-type": "2", "prefix": prefix, "delimiter": delimiter, "start-after": after}
        query["max-keys"], listed = str(most if len(expected) < 20 else 70), []
        while True:
            page = ElementTree.fromstring(list_objects(backend, "b", query))
            listed += sorted(e.text for e in page.iterfind("*/*") if e.tag.endswith(("Key", "fix")))
            if (token := page.findtext("{*}NextContinuationToken")) is None:
                break
            query["continuation-token"] = token
        assert listed == sorted(entry for entry in expected if entry > after)


def test_any_parameters_give_a_listing_or_a_refusal(tree):
    rng, values = random.Random(0), ["", "2", "url", "-1", "a/", "<&", "\0", "é" * 999, "/w==", "."]
    for _ in range(200):
        query = {name: rng.choice(values) for name in rng.sample(sorted(PARAMETERS), 3)}
        try:
            document = list_objects(tree[0], "b", {"prefix": "a"} | query)
        except S3Error as error:
            document = error.document()
        assert ElementTree.fromstring(document).tag.endswith(("Error", "ListBucketResult"))

"""Chunked bodies and listings, on seeded random input. Damaged input is in `tests/fuzz`."""

import random
from xml.etree import ElementTree

import pytest

from blockhaul.gateway.chunked import SMALLEST_CHUNK, ChunkDecoder
from blockhaul.gateway.directory import DirectoryBackend
from blockhaul.gateway.listing import PARAMETERS, list_objects
from blockhaul.gateway.refusals import S3Error
from blockhaul.gateway.signatures import Signed
from blockhaul.gateway.tenants import Tenant
from tests.gateway.wire import chunked

# The worked example "GET Object" of Amazon's manual for Signature Version 4.
TENANT = Tenant(
    "t", "AKIAIOSFODNN7EXAMPLE", "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", "t/", "maintain"
)


def decode(body, size, signed, rng):
    decoder, content, position = ChunkDecoder(size, signed), b"", 0
    while position < len(body):
        step = rng.choice((1, 2, 50, 9000, 100_000))
        content += b"".join(decoder.feed(body[position : position + step]))
        position += step
    return content, decoder.finish()


@pytest.mark.parametrize("signed", [None, Signed(TENANT, b"key", "time", "scope", "0" * 64)])
def test_chunks_decode_however_they_arrive(signed):
    rng, trailer = random.Random(0), {"x-amz-checksum-crc32": "AAAAAA=="}
    for _ in range(40):
        chunks = [b"\r\n0" * 3000] * rng.randrange(3) + [rng.randbytes(9)] * rng.randrange(2)
        content, body = b"".join(chunks), chunked(chunks, trailer, signed)
        assert decode(body, len(content), signed, rng) == (content, trailer)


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

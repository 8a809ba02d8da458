"""Bad requests get S3's code for them, and store nothing."""

import base64
import hashlib
import json
import time
import zlib

import pytest

from tests.gateway import wire
from tests.support.gateway import wait_until

pytestmark = pytest.mark.xdist_group("gateway")

DATA = b"123456789"
CHECKSUMS = {  # the CRCs are the check values that their definitions publish
    "x-amz-checksum-crc32": bytes.fromhex("cbf43926"),
    "x-amz-checksum-crc32c": bytes.fromhex("e3069283"),
    "x-amz-checksum-crc64nvme": bytes.fromhex("ae8b14860a799888"),
    "x-amz-checksum-sha1": hashlib.sha1(DATA).digest(),
    "x-amz-checksum-sha256": hashlib.sha256(DATA).digest(),
    "content-md5": hashlib.md5(DATA).digest(),
}


def b64(data):
    return base64.b64encode(data).decode()


@pytest.fixture
def target(gateway, key):
    """It must stay absent."""
    yield f"/backups/{key}"
    assert not (gateway.store / key).exists()


def test_only_a_fresh_and_right_signature_is_taken(gateway, target):
    def outcome(headers):
        return gateway.send("PUT", target, DATA, headers).outcome

    good = gateway.sign("PUT", target, tenant="alice")
    assert outcome({}) == "AccessDenied"
    assert outcome({"authorization": "AWS alice:c2lnbmF0dXJl"}) == "AuthorizationHeaderMalformed"
    assert outcome(gateway.sign("PUT", target, tenant="nobody")) == "InvalidAccessKeyId"
    assert outcome(gateway.sign("GET", target)) == "SignatureDoesNotMatch"
    assert outcome(gateway.sign("PUT", target + "x")) == "SignatureDoesNotMatch"
    other = good["authorization"].replace("alice", "admin")
    assert outcome(good | {"authorization": other}) == "SignatureDoesNotMatch"
    assert outcome(good | {"x-amz-rdma-token": "added"}) == "AccessDenied"
    for skew in (-3600, 3600):
        late = gateway.sign("PUT", target, when=time.time() + skew)
        assert outcome(late) == "RequestTimeTooSkewed"


@pytest.mark.parametrize("name", CHECKSUMS)
def test_each_checksum_is_checked(gateway, key, name):
    target, headers = f"/backups/{key}", {name: b64(CHECKSUMS[name])}
    assert gateway.request("PUT", target, b"123456780", headers).outcome == "BadDigest"
    assert gateway.request("PUT", target, DATA, {name: "!"}).outcome == "InvalidDigest"
    assert not (gateway.store / key).exists()
    assert gateway.request("PUT", target, DATA, headers).outcome == 200


def test_a_signed_payload_cannot_be_swapped(gateway, target):
    headers = {"x-amz-content-sha256": hashlib.sha256(DATA).hexdigest()}
    assert gateway.request("PUT", target, b"other", headers).outcome == "XAmzContentSHA256Mismatch"


def test_a_trailer_is_checked_after_pieces_have_been_written(gateway, key):
    data, name = bytes(range(256)) * 9000, "x-amz-checksum-crc32"
    headers = {
        "x-amz-content-sha256": "STREAMING-UNSIGNED-PAYLOAD-TRAILER",
        "x-amz-decoded-content-length": str(len(data)),
        "x-amz-trailer": name,
    }

    def outcome(trailer):
        body = wire.chunked([data[:10_000], data[10_000:]], trailer)
        return gateway.request("PUT", f"/backups/{key}", body, headers).outcome

    assert outcome({name: b64(bytes(4))}) == "BadDigest"
    assert outcome({}) == "MalformedTrailerError"
    assert not (gateway.store / key).exists()
    assert outcome({name: b64(zlib.crc32(data).to_bytes(4))}) == 200
    assert (gateway.store / key).read_bytes() == data


@pytest.mark.parametrize(
    ("query", "headers", "code"),
    [
        ("", {"x-amz-copy-source": "/backups/site/config"}, "NotImplemented"),
        ("", {"x-amz-object-lock-mode": "COMPLIANCE"}, "NotImplemented"),
        ("", {"x-amz-meta-note": "x"}, "NotImplemented"),
        ("", {"x-amz-storage-class": "GLACIER"}, "InvalidStorageClass"),
        ("", {"if-match": '"x"'}, "NotImplemented"),
        ("", {"content-encoding": "aws-chunked"}, "InvalidRequest"),
        ("", {"x-amz-content-sha256": "STREAMING-AWS4-ECDSA-P256-SHA256"}, "InvalidArgument"),
        ("", {"x-amz-rdma-token": "0:10:ofi1:tcp:00:0"}, "NotImplemented"),
        ("?tagging=", {}, "NotImplemented"),
        ("?partNumber=1&uploadId=x", {}, "NotImplemented"),
    ],
)
def test_what_is_not_understood_does_not_become_a_plain_put(gateway, target, query, headers, code):
    assert gateway.request("PUT", target + query, b"", headers).outcome == code


def test_a_get_with_a_token_that_is_not_served_has_its_data_in_the_body(gateway, key):
    gateway.request("PUT", f"/backups/{key}", DATA)
    reply = gateway.request("GET", f"/backups/{key}", None, {"x-amz-rdma-token": "other"})
    assert (reply.body, reply.headers["x-amz-rdma-reply"]) == (DATA, "501")


def test_an_oversized_put_is_refused_before_its_body(gateway, target):
    with wire.begin(gateway, "PUT", target, {"content-length": str(1 << 40)}) as client:
        assert wire.reply_on(client).outcome == "EntityTooLarge"


def test_a_put_of_unknown_size_is_refused(gateway, target):
    assert gateway.request("PUT", target, iter([DATA])).outcome == "MissingContentLength"


@pytest.mark.parametrize(
    "head",
    [
        b"GET /" + b"a" * 20_000 + b" HTTP/1.1\r\nhost: x\r\n\r\n",
        b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 100 + b"\r\n",
        b"PUT /backups/a HTTP/1.1\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01\x00",
    ],
    ids=["long line", "many headers", "two lengths", "tls"],
)
def test_malformed_http_is_refused_with_no_traceback(gateway, head):
    with wire.connect(gateway) as client:
        client.sendall(head)
        assert wire.reply_on(client).status == 400
    assert "Traceback" not in gateway.messages


def test_an_upload_that_breaks_off_leaves_nothing(gateway, key, target):
    with wire.begin_put(gateway, key, 3 << 20) as client:
        client.sendall(bytes(2 << 20))
    wait_until(lambda: key in (gateway.folder / "access.log").read_text())
    assert gateway.metric("buffer_bytes") == 0
    assert gateway.metric("requests_total", code="ClientLeft") >= 1


def test_a_key_cannot_be_both_an_object_and_a_folder(gateway, key):
    assert gateway.request("PUT", f"/backups/{key}/a", DATA).outcome == 200
    for other in (key, f"{key}/a/b"):
        for headers in ({}, {"if-none-match": "*"}):
            put = gateway.request("PUT", f"/backups/{other}", DATA, headers)
            assert put.outcome == "InvalidArgument"
        assert gateway.request("GET", f"/backups/{other}").outcome == "NoSuchKey"
        assert gateway.request("DELETE", f"/backups/{other}").outcome == 204
    assert [path.name for path in (gateway.store / key).iterdir()] == ["a"]


def test_the_log_has_a_line_for_each_request_and_no_secret(gateway, key):
    log, signed = gateway.folder / "access.log", gateway.sign("PUT", f"/backups/{key}", {}, "alice")
    gateway.send("PUT", f"/backups/{key}", DATA, signed)
    gateway.request("GET", f"/backups/{key}%0A%1B%5B2J", tenant="alice")
    wait_until(lambda: log.read_text().count(key) == 2)
    put, get = (json.loads(line) for line in log.read_text().splitlines() if key in line)
    assert [put[name] for name in ("tenant", "status", "bytes_in")] == ["alice", 200, len(DATA)]
    assert (get["key"], get["code"]) == (f"{key}\n\x1b[2J", "InvalidArgument")
    for text in (log.read_text(), gateway.messages):
        assert not any(word in text for word in ("\x1b", "secret-key-of", "Signature="))


def test_metrics_are_not_on_the_tenants_port(gateway):
    assert gateway.send("GET", "/metrics").outcome == "AccessDenied"
    assert [gateway.send("GET", path).status for path in ("/healthz", "/readyz")] == [200, 200]

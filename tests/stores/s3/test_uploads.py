import base64
import zlib

import pytest

from blockhaul.runtime.errors import ObjectExistsError, StoreError, TransientStoreError
from blockhaul.stores.probe import probe
from tests.support.s3_proxy import Reply, first, s3_error

CRC, MD5, IF = "x-amz-checksum-crc32", "content-md5", "if-none-match"


def sent(proxy):
    puts = (request for request in proxy.requests if request.method == "PUT")
    return [{CRC, MD5, IF} & request.headers.keys() for request in puts]


def without_echo(request, **headers):
    reply = request.forward()
    reply.headers.pop(CRC, None)
    reply.headers |= headers
    return reply


def damage(request):
    request.body = request.body[::-1]


def test_an_upload_is_the_bare_bytes_with_a_crc(store, proxy):
    bodies = []
    proxy.hook = lambda request: bodies.append(request.body)
    store.put("a", b"12345")
    [request] = proxy.requests
    assert bodies == [b"12345"]
    assert base64.b64decode(request.headers[CRC]) == zlib.crc32(b"12345").to_bytes(4)
    assert request.headers["x-amz-content-sha256"] == "UNSIGNED-PAYLOAD"
    assert not {"content-encoding", "transfer-encoding", MD5} & request.headers.keys()


@pytest.mark.parametrize("checksum", [CRC, MD5])
def test_an_upload_damaged_on_the_way_is_transient_and_is_not_stored(store, proxy, checksum):
    if checksum == MD5:
        proxy.hook = without_echo
        store.put("first", b"x")
    proxy.hook = damage
    with pytest.raises(TransientStoreError):
        store.put("a", b"12345")
    assert sent(proxy)[-1] == {checksum}
    assert list(store.list("a")) == []


@pytest.mark.parametrize(
    "refusal", [(501, "NotImplemented"), (400, "InvalidArgument"), (403, "SignatureDoesNotMatch")]
)
def test_a_store_that_rejects_the_crc_gets_md5_and_keeps_its_conditions(store, proxy, refusal):
    proxy.hook = lambda request: s3_error(*refusal) if CRC in request.headers else None
    store.put("a", b"x", if_absent=True)
    with pytest.raises(ObjectExistsError):
        store.put("a", b"y", if_absent=True)
    assert sent(proxy) == [{CRC, IF}, {MD5, IF}, {MD5, IF}]


def test_a_store_that_ignores_the_crc_is_checked_by_its_etag_and_then_gets_md5(store, proxy):
    proxy.hook = without_echo
    store.put("a", b"x")
    store.put("b", b"y")
    assert sent(proxy) == [{CRC}, {MD5}]


def test_an_upload_that_nothing_vouches_for_is_sent_again_over_itself(store, proxy):
    proxy.hook = lambda request: without_echo(request, etag='"encrypted"')
    store.put("a", b"x", if_absent=True)
    assert sent(proxy) == [{CRC, IF}, {MD5}]


@pytest.mark.parametrize("echo", [{}, {CRC: "AAAAAA=="}], ids=["no echo", "wrong echo"])
def test_the_retry_of_a_put_if_absent_replaces_its_own_damaged_object(store, proxy, minio, echo):
    def store_damaged_then_fail(request):
        if MD5 in request.headers:
            return s3_error(500, "InternalError")
        minio.request("PUT", request.path, b"damaged")
        return Reply(200, echo)

    proxy.hook = store_damaged_then_fail
    with pytest.raises(TransientStoreError):
        store.put("a", b"ours", if_absent=True)
    proxy.hook = None
    with pytest.raises(ObjectExistsError):
        store.put("a", b"a rival's", if_absent=True)
    store.put("a", b"ours", if_absent=True)
    assert store.get("a") == b"ours"
    with pytest.raises(ObjectExistsError):
        store.put("a", b"ours", if_absent=True)


def test_a_store_without_conditions_gets_plain_puts_and_keeps_its_crc(store, proxy):
    proxy.hook = lambda request: s3_error(501, "NotImplemented") if IF in request.headers else None
    store.put("a", b"x", if_absent=True)
    assert sent(proxy)[-1] == {CRC}
    proxy.requests.clear()
    assert probe(store) is False
    assert sent(proxy) == [{CRC}, {CRC}]


def test_nothing_is_given_up_when_doing_without_did_not_help(store, proxy):
    proxy.hook = first(4, lambda request: s3_error(501, "NotImplemented"))
    with pytest.raises(StoreError, match="NotImplemented"):
        store.put("a", b"x", if_absent=True)
    store.put("a", b"x", if_absent=True)
    assert sent(proxy)[-1] == {CRC, IF}

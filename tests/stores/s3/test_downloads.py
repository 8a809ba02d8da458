import tracemalloc

import pytest

from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import DamageError, StoreError, TransientStoreError
from tests.support.s3_proxy import Reply

CHUNKED = {"transfer-encoding": "chunked"}


def read(store, offset, length):
    buffer = bytearray(length)
    return buffer[: store.get_into("a", offset, memoryview(buffer))]


def test_a_server_that_ignores_ranges_never_gives_wrong_bytes(store, proxy):
    proxy.hook = lambda request: Reply(200, body=b"0123456789")
    assert read(store, 0, 4) == b"0123"
    assert read(store, 0, 20) == b"0123456789"
    with pytest.raises(StoreError, match="ignored a request for a range"):
        read(store, 2, 4)


@pytest.mark.parametrize(
    ("stated", "body"),
    [
        ("bytes 0-3/10", b"0123"),
        ("bytes 2-4/10", b"234"),
        ("bytes 2-4/*", b"234"),
        ("bytes 2-5/10", b"234"),
        ("bytes 2-5/10", [b"234"]),
        ("bytes 2-5/10", b"0123456789"),
        ("nonsense", b"2345"),
        (None, b"2345"),
    ],
)
def test_a_reply_that_is_not_the_range_is_refused(store, proxy, stated, body):
    proxy.hook = lambda request: Reply(206, {"content-range": stated} if stated else {}, body)
    with pytest.raises(TransientStoreError):
        read(store, 2, 4)


@pytest.mark.parametrize(
    "reply",
    [
        Reply(200, {"content-length": "10"}, [b"01234"]),
        Reply(200, CHUNKED, [b"5\r\n01234\r\n"]),
        Reply(200, CHUNKED, [b"zz\r\n"]),
        Reply(200, {}, [b"01234"]),
        Reply(206, {"content-range": "bytes 0-4/10"}, b"01234"),
    ],
)
def test_part_of_an_object_never_passes_for_the_whole(store, proxy, reply):
    proxy.hook = lambda request: reply
    with pytest.raises(TransientStoreError):
        store.get("a")


def test_a_range_that_breaks_off_is_not_taken_for_the_end_of_the_object(store, proxy):
    headers = {"content-length": "4", "content-range": "bytes 2-5/10"}
    proxy.hook = lambda request: Reply(206, headers, [b"23"])
    with pytest.raises(TransientStoreError, match="broke off"):
        read(store, 2, 4)


def test_chunked_replies_are_read(store, proxy):
    body = [b"3\r\n234\r\n1\r\n5\r\n0\r\n\r\n"]
    proxy.hook = lambda request: Reply(200, CHUNKED, body)
    assert store.get("a") == b"2345"
    proxy.hook = lambda request: Reply(206, {**CHUNKED, "content-range": "bytes 2-5/*"}, body)
    assert read(store, 2, 4) == b"2345"


def test_a_huge_object_is_refused_unread(store, proxy):
    proxy.hook = lambda request: Reply(200, {"content-length": str(1 << 40)}, [])
    with pytest.raises(DamageError):
        store.get("a")


def test_data_is_not_copied_on_its_way(connect, minio, monkeypatch):
    minio.configure(monkeypatch)  # the proxy's copies would count
    store, data, buffer = connect(), memoryview(b"x" * 4 * MIB), bytearray(4 * MIB)
    store.put("warm-up", b"")
    tracemalloc.start()
    try:
        store.put("a", data)
        store.get_into("a", 0, memoryview(buffer))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert buffer == data
    assert peak < MIB // 2

import pytest

from blockhaul.runtime.errors import (
    BlockhaulError,
    DeniedError,
    NoRepositoryError,
    ObjectMissingError,
    StoreError,
    StoreFullError,
    ThrottledError,
    TransientStoreError,
    UsageError,
)
from blockhaul.runtime.job import Job
from blockhaul.stores.base import ArchivedError, Retention
from blockhaul.stores.retrying import RetryingStore, RetryPolicy
from blockhaul.stores.s3.refusals import RefusedError
from tests.support.s3_proxy import Reply, first, s3_error

REPLIES = [
    (s3_error(503, "SlowDown"), ThrottledError, "SlowDown"),
    (s3_error(503, "SlowDownWrite"), ThrottledError, "SlowDownWrite"),
    (s3_error(400, "KMS.ThrottlingException"), ThrottledError, "KMS"),
    (Reply(429), ThrottledError, "429"),
    (s3_error(500, "InternalError"), TransientStoreError, "InternalError"),
    (Reply(502, body=b"<html><hr>Bad Gateway</html>"), TransientStoreError, "502"),
    (s3_error(400, "RequestTimeout"), TransientStoreError, "RequestTimeout"),
    (s3_error(409, "ConditionalRequestConflict"), TransientStoreError, "Conflict"),
    (s3_error(403, "RequestTimeTooSkewed"), TransientStoreError, "Skewed"),
    (Reply(404, body=b"<Error><Code>NoSuchKey</Co"), TransientStoreError, "404"),
    (s3_error(403, "AccessDenied"), DeniedError, "AccessDenied.*put, get and list"),
    (s3_error(400, "InvalidRequest", "Object is WORM protected"), DeniedError, "has lapsed"),
    (s3_error(403, "InvalidObjectState"), ArchivedError, "archived"),
    (s3_error(507, "XMinioStorageFull"), StoreFullError, "free some space"),
    (s3_error(400, "XMinioAdminBucketQuotaExceeded"), StoreFullError, "raise the quota"),
    (s3_error(403, "QuotaExceeded"), StoreFullError, "raise the quota"),
    (s3_error(418, "Novel"), RefusedError, "Novel.*check the location"),
    (s3_error(400, "InvalidBucketName"), UsageError, "bucket's name"),
    (Reply(404), RefusedError, "not a reply from S3"),
    (Reply(404, body=b"\xff404 page not found"), RefusedError, "not a reply from S3"),
    (Reply(302, {"location": "/login"}), RefusedError, "not a reply from S3"),
]


def every_request(store):
    return [
        lambda: store.put("a", b"x", if_absent=True),
        lambda: store.get("a"),
        lambda: store.get_into("a", 0, memoryview(bytearray(1))),
        lambda: list(store.list("")),
        lambda: store.delete("a"),
    ]


def test_each_reply_is_raised_as_what_it_means(store, proxy):
    assert not store.is_versioned()  # asked once
    for reply, kind, message in REPLIES:
        proxy.hook = lambda request, reply=reply: reply
        proxy.requests.clear()
        for request in every_request(store):
            with pytest.raises(BlockhaulError, match=message) as caught:
                request()
            error = type(caught.value)
            assert error is kind or error.__bases__ == (RefusedError, kind), reply
        assert len(proxy.requests) == 5, reply


@pytest.mark.parametrize("body", [s3_error(200, "Novel").body, b" \n<Error><Code>Inter"])
def test_an_error_that_follows_a_200_is_no_success(store, proxy, body):
    store.put("a", b"first")
    assert not store.is_versioned()
    proxy.hook = lambda request: Reply(200, body=body)
    for request in (
        lambda: store.put("a", b"second", if_absent=True),
        lambda: store.delete("a"),
        lambda: store.retain("a", None, Retention("COMPLIANCE", 4e9)),
        lambda: store.retention("a"),
        lambda: list(store.list("")),
    ):
        proxy.requests.clear()
        with pytest.raises(TransientStoreError):
            request()
        assert len(proxy.requests) == 1  # a put is not sent again without its condition


def test_a_missing_bucket_is_no_repository_and_is_not_created(connect):
    for request in every_request(connect("s3://no-such-bucket/prefix")):
        with pytest.raises(NoRepositoryError, match="create the bucket"):
            request()


def test_only_an_object_that_is_read_can_be_missing(store, proxy):
    proxy.hook = lambda request: s3_error(404, "NoSuchKey")
    store.delete("a")
    for request in (lambda: store.put("a", b"x"), lambda: list(store.list(""))):
        with pytest.raises(StoreError) as caught:
            request()
        assert not isinstance(caught.value, ObjectMissingError)


def test_text_from_the_server_is_short_and_plain(store, proxy):
    proxy.hook = lambda request: s3_error(403, "AccessDenied", "one\n\x9b2Jtwo" + "x" * 30_000)
    with pytest.raises(StoreError, match="one 2Jtwo") as caught:
        store.get("a")
    assert len(str(caught.value)) < 500


def test_an_endless_error_is_not_read_to_its_end(store, proxy):
    proxy.hook = lambda request: Reply(500, body=iter(lambda: bytes(4096), None))
    with pytest.raises(TransientStoreError, match="500"):
        store.get("a")


def test_throttling_of_the_first_read_is_retried_and_never_called_missing(store, proxy):
    store.put("config", b"x")
    proxy.hook = first(1, lambda request: s3_error(503, "SlowDown"))
    assert RetryingStore(store, Job(), RetryPolicy(), reached=False).get("config") == b"x"

import itertools

import pytest

from blockhaul.runtime.errors import StoreError, TransientStoreError
from blockhaul.stores.s3 import listing
from tests.support.s3_proxy import Reply

KEYS = [f"snapshots/{number:04}" for number in range(1001)]


def page(keys, truncated=False, token=""):
    contents = "".join(
        f"<Contents><Key>{key}</Key><Size>1</Size>"
        "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
        for key in keys
    )
    more = f"<IsTruncated>{str(truncated).lower()}</IsTruncated>"
    more += f"<NextContinuationToken>{token}</NextContinuationToken>" if token else ""
    return Reply(200, body=f"<ListBucketResult>{more}{contents}</ListBucketResult>".encode())


def names(store, prefix=""):
    return [found.name for found in store.list_sorted(prefix)]


def in_turn(pages):
    pages = iter(pages)
    return lambda request: next(pages)


@pytest.fixture
def fake(connect):
    return connect("s3://bucket")


def test_minio_is_listed_page_by_page(store, proxy, monkeypatch):
    keys = ["a b", "a+b", "c", "d", "e"]
    for key in keys:
        store.put(key, b"")
    request = store._client.request
    with_short_pages = lambda method, query: request(method, query={**query, "max-keys": "2"})  # noqa: E731
    monkeypatch.setattr(store._client, "request", with_short_pages)
    proxy.requests.clear()
    assert names(store) == keys
    assert ["continuation-token" in r.query for r in proxy.requests] == [False, True, True]


def test_folders_and_neighbouring_prefixes_are_left_out(connect, minio, s3_location):
    bucket = s3_location.split("/")[2]
    for key in ("prefix/", "prefix/data/", "prefix/meta/a", "prefix2/b"):
        assert minio.request("PUT", f"/{bucket}/{key}")[0] == 200
    assert names(connect()) == ["meta/a"]
    assert names(connect(f"s3://{bucket}")) == ["prefix/meta/a", "prefix2/b"]


def test_a_prefix_need_not_be_ascii(connect, s3_location):
    store = connect(f"{s3_location}/größe 1")
    store.put("a", b"x")
    assert names(store) == ["a"]


@pytest.mark.parametrize("token", ["", "always-the-same"])
@pytest.mark.parametrize("size", [1000, 300])
def test_a_listing_with_no_usable_token_goes_on_after_the_last_key(fake, proxy, token, size):
    def serve(request):
        rest = [key for key in KEYS if key > request.query.get("start-after", "")]
        return page(rest[:size], len(rest) > size, token)

    proxy.hook = serve
    assert names(fake) == KEYS


@pytest.mark.parametrize(
    "pages",
    [
        [page(["a", "b"], True)],
        [page(["a", "b"], True, "same")],
        [page([], True)],
        [page([], True, "same")],
        [page([], True, token) for token in "xyz"],
        [page(["a"], True, "x"), page(["b"], True, "y")],
        [page(["b"], True, "x"), page(["a"])],
        [page(["b", "a"], True), page([])],
    ],
)
def test_a_listing_that_cannot_be_completed_fails_and_does_not_loop(fake, proxy, pages):
    proxy.hook = in_turn(itertools.cycle(pages))
    with pytest.raises(StoreError, match="cannot list all") as caught:
        names(fake)
    assert not isinstance(caught.value, TransientStoreError)
    assert len(proxy.requests) < 10


def test_empty_pages_are_passed_over_but_not_for_ever(fake, proxy, monkeypatch):
    monkeypatch.setattr(listing, "MOST_EMPTY_PAGES", 5)
    proxy.hook = in_turn([page([], True, "x"), page([], True, "y"), page(["a"])])
    assert names(fake) == ["a"]
    proxy.hook = in_turn(page([], True, f"token-{number}") for number in itertools.count())
    with pytest.raises(StoreError, match="one empty page after another"):
        names(fake)


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html><body>Welcome</body></html>",
        b"<Error><Code>InternalError</Code></Error>",
        page(["a"]).body[:-9],
        page(["a"]).body.replace(b"<Size>1", b"<Size>one"),
        b'<!DOCTYPE x [<!ENTITY e "a">]>' + page(["&e;"]).body,
        iter(lambda: b" " * 65536, None),
    ],
    ids=["empty", "web page", "error", "cut", "bad size", "entity", "endless"],
)
def test_a_garbled_listing_is_transient_and_never_empty(fake, proxy, body):
    proxy.hook = lambda request: Reply(200, body=body)
    with pytest.raises(TransientStoreError, match="garbled"):
        names(fake)


def test_a_directory_bucket_is_listed_by_folder_and_sorted_here(connect, proxy):
    store = connect("s3://bucket--use1-az4--x-s3")
    proxy.hook = in_turn([page(["d/a3", "d/b"], True, "x"), page(["d/a2", "d/a1"])])
    assert names(store, "d/a") == ["d/a1", "d/a2", "d/a3"]
    assert proxy.requests[0].query["prefix"] == "d/"
    proxy.hook = in_turn(itertools.cycle([page([token], True, token) for token in "xyz"]))
    with pytest.raises(StoreError, match="cannot list all"):
        names(store)

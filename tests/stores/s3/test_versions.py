"""Listing and deleting versions."""

import time

import pytest

from blockhaul.runtime.errors import DeniedError, StoreError, TransientStoreError
from blockhaul.stores.base import Placement
from blockhaul.stores.s3.client import Client
from tests.support.s3_proxy import Reply, s3_error


@pytest.fixture
def versioning(minio, s3_location):
    def switch(status):
        body = f"<VersioningConfiguration><Status>{status}</Status></VersioningConfiguration>"
        path = f"/{s3_location.split('/')[2]}?versioning"
        assert minio.request("PUT", path, body.encode()) == (200, b"")

    return switch


def sizes(store):
    return {name: [each.size for each in versions] for name, versions in store.histories("")}


def page(keys, following=None):
    entry = (
        "<Version><Key>prefix/{}</Key><VersionId>v</VersionId><IsLatest>true</IsLatest>"
        "<LastModified>2026-01-01T00:00:00Z</LastModified><Size>1</Size></Version>"
    )
    more = "false" if following is None else "true"
    body = f"<IsTruncated>{more}</IsTruncated><NextKeyMarker>{following or ''}</NextKeyMarker>"
    body += "".join(map(entry.format, keys))
    return Reply(200, body=f"<ListVersionsResult>{body}</ListVersionsResult>".encode())


def test_without_versioning_a_delete_is_one_request(store, proxy):
    for name in "abc":
        store.delete(name)
    assert [request.method for request in proxy.requests] == ["GET", "DELETE", "DELETE", "DELETE"]


@pytest.mark.parametrize("status", ["Enabled", "Suspended"])
def test_a_delete_removes_every_version_and_marker(connect, minio, versioning, status):
    store = connect()
    store.put("a", b"from before versioning")
    versioning("Enabled")
    store.put("a", b"second")
    assert minio.request("DELETE", f"{store.location[4:]}/a")[0] == 204
    store.put("a", b"third")
    versioning(status)
    connect().delete("a")
    assert sizes(store) == {}


def test_credentials_that_may_not_ask_about_versioning_leave_no_marker(connect, proxy, versioning):
    versioning("Enabled")
    proxy.hook = lambda r: s3_error(403, "AccessDenied") if "versioning" in r.query else None
    connect().put("a", b"x")
    connect().delete("a")
    assert sizes(connect()) == {}


def test_a_locked_version_is_denied_and_stays_visible(connect, minio):
    minio.client().create_bucket(Bucket="locked-version", ObjectLockEnabledForBucket=True)
    store = connect("s3://locked-version")
    store.place(lambda name: Placement(None, "COMPLIANCE", 3600))
    store.put("a", b"old and locked")
    assert store.retention("a") == ("COMPLIANCE", pytest.approx(time.time() + 3600, abs=600))
    store.place(lambda name: Placement())
    store.put("a", b"new")
    with pytest.raises(DeniedError, match="lock"):
        store.delete("a")
    assert store.get("a") == b"new"
    assert sizes(store) == {"a": [3, 14]}


def test_histories_come_whole_however_the_store_cuts_its_pages(
    store, minio, versioning, monkeypatch
):
    versioning("Enabled")
    expected = {"a": [1], "a b+c": [5, 4, 3, 2, 1], "b/c": [2, 1], "c": [1], "d": [3, 2, 1]}
    for name, history in expected.items():
        for size in reversed(history):
            store.put(name, bytes(size))
    minio.request("DELETE", f"{store.location[4:]}/c")
    expected["c"].insert(0, 0)
    request = Client.request
    for most in ("1", "2", "3", "1000"):

        def cut(self, method, *, query, most=most, **rest):
            return request(self, method, query=query | {"max-keys": most}, **rest)

        monkeypatch.setattr(Client, "request", cut)
        assert sizes(store) == expected


def test_a_listing_of_versions_that_cannot_be_finished_fails(store, proxy):
    for reply, fault in [
        (page("a", following=""), "gives no way"),
        (page("a", following="prefix/a"), "gives no way"),
        (page("abc", following="prefix/c"), "repeats keys"),
        (page("ba"), "out of order"),
    ]:
        proxy.hook = lambda request, reply=reply: reply
        with pytest.raises(StoreError, match=fault):
            sizes(store)
    proxy.hook = lambda request: Reply(200, body=page("ab").body[:-30])
    with pytest.raises(TransientStoreError, match="garbled"):
        sizes(store)

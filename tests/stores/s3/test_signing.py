"""Credentials, the clock and the region."""

import json
import os
import time
from datetime import UTC, datetime, timedelta
from email.utils import formatdate
from pathlib import Path

import pytest
from botocore.loaders import Loader

from blockhaul.runtime.errors import StoreError, TransientStoreError
from tests.support.minio import ACCESS_KEY, SECRET_KEY
from tests.support.s3_proxy import Reply, first, s3_error


@pytest.fixture
def issue(proxy, monkeypatch, tmp_path):
    """Sets what the profile's credential_process prints. Until then it fails."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    path = tmp_path / "hunter2.json"  # which `cat` names in its complaint
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(f"[default]\ncredential_process = cat {path}")

    def issue(key, minutes):
        expiry = (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat()
        keys = {"AccessKeyId": key, "SecretAccessKey": SECRET_KEY, "Expiration": expiry}
        path.write_text(json.dumps({"Version": 1, **keys}) if key else "hunter2")

    return issue


def fails_for_good(request, message):
    with pytest.raises(StoreError, match=message) as caught:
        request()
    assert not isinstance(caught.value, TransientStoreError)
    assert "hunter2" not in str(caught.value)


def test_credentials_are_refreshed_before_they_expire(issue, connect, proxy):
    store = connect()
    issue("old-key", minutes=5)
    fails_for_good(lambda: store.get("a"), "InvalidAccessKeyId")
    issue(ACCESS_KEY, minutes=60)
    store.put("a", b"x")


def test_credentials_that_the_server_calls_expired_are_replaced(issue, connect, proxy):
    store = connect()
    issue("old-key", minutes=60)
    proxy.hook = first(1, lambda request: s3_error(400, "ExpiredToken"))
    with pytest.raises(TransientStoreError, match="ExpiredToken"):
        store.put("a", b"x")
    issue(ACCESS_KEY, minutes=60)
    store.put("a", b"x")


def test_a_refresh_that_fails_is_transient(issue, connect):
    store = connect()
    issue(ACCESS_KEY, minutes=5)
    store.put("a", b"x")
    issue(None, minutes=0)
    with pytest.raises(TransientStoreError, match="cannot refresh"):
        store.get("a")
    issue(ACCESS_KEY, minutes=5)
    assert store.get("a") == b"x"


def test_a_provider_that_never_worked_is_named_and_not_quoted(issue, connect):
    fails_for_good(lambda: connect().get("a"), "custom-process provider failed")
    issue(None, minutes=0)
    fails_for_good(lambda: connect().get("a"), "JSONDecodeError")


def test_a_fixed_token_that_expired_is_permanent_and_is_not_echoed(connect, proxy, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2")
    proxy.hook = lambda r: s3_error(
        400, "ExpiredToken", f"{r.headers['x-amz-security-token']} ran out"
    )
    fails_for_good(lambda: connect().get("a"), "ran out.*get new credentials")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("AWS_ACCESS_KEY_ID", "", "Unable to locate credentials; set AWS_ACCESS_KEY_ID"),
        ("AWS_SECRET_ACCESS_KEY", "", "Partial credentials"),
        ("AWS_ACCESS_KEY_ID", "unknown", "InvalidAccessKeyId.*check AWS_ACCESS_KEY_ID"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "SignatureDoesNotMatch.*AWS_SECRET_ACCESS_KEY"),
        ("AWS_SESSION_TOKEN", "hunter2\n", "line break"),
    ],
)
def test_bad_credentials_are_explained(connect, monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    fails_for_good(lambda: connect().put("a", b"x"), message)


@pytest.mark.parametrize("told_in", ["body", "header"])
def test_requests_follow_a_server_clock_that_is_ahead(store, proxy, told_in):
    def twenty_minutes_ahead(request):
        now = datetime.now(UTC) + timedelta(minutes=20)
        if abs(now - datetime.fromisoformat(request.headers["x-amz-date"])) < timedelta(minutes=15):
            return Reply(204)
        if told_in == "body":
            return s3_error(403, "RequestTimeTooSkewed", ServerTime=now.isoformat())
        reply = s3_error(403, "RequestTimeTooSkewed")
        reply.headers["date"] = formatdate(now.timestamp(), usegmt=True)
        return reply

    proxy.hook = twenty_minutes_ahead
    with pytest.raises(TransientStoreError, match=r"clock is 1[12]\d\d s ahead of this machine's"):
        store.delete("a")
    store.delete("a")


def test_minio_accepts_the_retry_from_a_machine_whose_clock_is_wrong(store, monkeypatch):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 7200)
    with pytest.raises(TransientStoreError, match=r"7[12]\d\d s behind"):
        store.put("a", b"x")
    store.put("a", b"x")


def test_a_wrong_region_is_corrected_once(connect, proxy, monkeypatch):
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    store = connect()
    store.put("a", b"x")
    assert store.get("a") == b"x"
    regions = [request.headers["authorization"].split("/")[2] for request in proxy.requests]
    assert regions == ["eu-west-1", "us-east-1", "us-east-1"]


@pytest.mark.parametrize(
    "refusal", [(400, "IllegalLocationConstraintException"), (301, "PermanentRedirect")]
)
def test_a_redirect_that_names_no_region_is_followed_by_asking(
    connect, proxy, monkeypatch, refusal
):
    def from_the_wrong_region(request):
        if "/eu-west-1/" not in request.headers["authorization"]:
            return None
        where = Reply(400, {"x-amz-bucket-region": "us-east-1"})
        return where if request.method == "HEAD" else s3_error(*refusal)

    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    proxy.hook = from_the_wrong_region
    connect().put("a", b"x")
    assert [request.method for request in proxy.requests] == ["PUT", "HEAD", "PUT"]


def test_redirects_are_not_followed_for_ever(store, proxy):
    proxy.hook = lambda request: Reply(301, {"x-amz-bucket-region": f"r-{len(proxy.requests)}"})
    fails_for_good(lambda: store.get("a"), "301.*AWS_ENDPOINT_URL")
    assert len(proxy.requests) == 2


def test_no_service_model_is_loaded(connect, monkeypatch):
    loaded = []
    monkeypatch.setattr(Loader, "load_data_with_path", lambda self, name: loaded.append(name))
    connect().put("a", b"x")
    assert loaded == []

"""What `init` checks before it records a storage class or a lock."""

from pathlib import Path

import pytest

from blockhaul import NewerFormatError, Repository, UsageError
from blockhaul.repository import config
from tests.support.rig import new_secret
from tests.support.s3_proxy import S3Proxy, s3_error
from tests.support.stores import MemoryStore

LOCK = ("--object-lock", "30d", "--object-lock-mode", "Compliance")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"storage_class": "glacier"}, "has no storage classes"),
        ({"storage_class": "a\r\nb: c"}, "is not a storage class"),
        ({"object_lock": 60, "object_lock_mode": "governance"}, "has no Object Lock"),
        ({"object_lock": 60}, "give both"),
        ({"object_lock_mode": "governance"}, "give both"),
        ({"object_lock": 60, "object_lock_mode": "legal"}, "governance or compliance"),
        ({"object_lock": 0, "object_lock_mode": "governance"}, "from 1s"),
        ({"object_lock": 1e12, "object_lock_mode": "governance"}, "to 36500d"),
        ({"object_lock": float("nan"), "object_lock_mode": "governance"}, "from 1s"),
    ],
)
def test_wrong_options_are_refused_before_a_secret_is_asked_for(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        Repository.create(tmp_path / "repo", pytest.fail, **options)
    assert not list(tmp_path.iterdir())


def test_standard_means_no_class_and_any_other_is_a_required_feature(monkeypatch):
    secret, plain, cold = new_secret(), MemoryStore(), MemoryStore()
    Repository.create(plain, secret, storage_class="standard")
    Repository.create(cold, secret, storage_class="deep-archive")
    assert Repository.open(cold, secret).storage_class == "DEEP_ARCHIVE"
    monkeypatch.setattr(config, "KNOWN_FEATURES", frozenset())
    assert Repository.open(plain, secret).storage_class == "STANDARD"
    with pytest.raises(NewerFormatError, match="storage-class"):
        Repository.open(cold, secret)


def test_a_directory_cannot_be_opened_as_it_was(tmp_path):
    with pytest.raises(UsageError, match="keeps no versions"):
        Repository.open(tmp_path, pytest.fail, as_of="2026-03-01")
    with pytest.raises(UsageError, match="is not a time"):
        Repository.open(tmp_path, pytest.fail, as_of="yesterday")


@pytest.mark.slow
def test_what_the_bucket_lacks_is_named_and_nothing_is_left(make_site):
    site = make_site(versions=True)
    assert site.run("init", *LOCK).failed(1, "does not have Object Lock")
    assert site.run("init", "--storage-class", "glacier").failed(1, "does not take the storage")
    assert site.names() == site.markers() == []
    assert not Path("key").exists()
    assert site.ok("init", "--storage-class", "reduced_redundancy")["object_lock"] is None


@pytest.mark.slow
def test_a_store_that_ignores_the_class_is_found_out(make_site, monkeypatch):
    def forget_the_class(request):
        reply = request.forward()
        reply.headers.pop("x-amz-storage-class", None)
        return reply

    site = make_site()
    with S3Proxy(site.server.endpoint, forget_the_class) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        assert site.run("init", "--storage-class", "reduced_redundancy").failed(1, "ignores the")
    assert site.names() == []


@pytest.mark.slow
def test_an_init_that_fails_leaves_nothing_locked(make_site, monkeypatch):
    site = make_site(lock=True)
    site.act_as("maintain", without=["s3:PutObjectRetention"])
    assert site.run("init", *LOCK).failed(1, "no repository was made: cannot lock")
    assert site.names() == site.markers() == []

    def deny_the_config(request):
        if request.method == "PUT" and request.path.endswith("/config"):
            return s3_error(403, "AccessDenied")
        return None

    site.act_as("maintain")
    with S3Proxy(site.server.endpoint, deny_the_config) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        assert site.run("init", *LOCK).failed(1, "AccessDenied")
        assert not any(site.locks().values())
        proxy.hook = None
        assert site.ok("init", *LOCK)["object_lock_mode"] == "compliance"
    assert len(site.names("keys/")) == 1


@pytest.mark.slow
def test_a_default_retention_is_warned_of_and_never_weakened(make_site):
    site = make_site(lock=True)
    rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}
    site.s3.put_object_lock_configuration(
        Bucket=site.bucket, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    outcome = site.run("init", "--object-lock", "2d", "--object-lock-mode", "governance")
    assert (outcome.status, "default retention" in outcome.err) == (0, True)
    assert site.s3.head_object(**site.at("config"))["ObjectLockMode"] == "COMPLIANCE"
    assert site.restores(site.backup())
    assert site.ok("prune")["deferred"]

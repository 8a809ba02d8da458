"""The policies under deploy/iam, as session policies on MinIO."""

import contextlib
import json

import pytest

from blockhaul.runtime.errors import DeniedError
from blockhaul.stores.s3.store import S3Store
from tests.protection.site import POLICIES, moment
from tests.support.s3_proxy import S3Proxy


def test_the_policy_for_aws_is_that_for_minio_with_overwriting_denied():
    aws, minio = (json.loads((POLICIES / f"backup{x}.json").read_text()) for x in ("", "-minio"))
    for statement in aws["Statement"]:
        if "s3:PutObject" in statement["Action"]:
            assert statement.pop("Condition") == {"Null": {"s3:if-none-match": "false"}}
    assert aws == minio


@pytest.mark.slow
@pytest.mark.parametrize("lock", [False, True])
def test_each_role_can_do_its_work(make_site, monkeypatch, lock):
    site = make_site(lock=lock)
    site.act_as("maintain")
    site.init("1d") if lock else site.ok("init")
    site.act_as("backup-minio")
    with S3Proxy(site.server.endpoint) as proxy, monkeypatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        old, new = site.backup(), site.backup()
    assert {request.method for request in proxy.requests} == {"GET", "PUT"}
    puts = [request for request in proxy.requests if request.method == "PUT"]
    assert {put.headers.get("if-none-match") for put in puts} == {"*"}  # as the AWS policy demands
    with pytest.raises(DeniedError):
        site.mark(old, "forgotten")
    assert site.run("prune").failed(1, "AccessDenied")

    site.act_as("restore")
    assert site.restores(old, *["--as-of", moment()] * lock)
    assert site.run("verify", "--read-data").status == 0

    site.act_as("maintain")
    site.mark(old, "forgotten")
    assert site.ok("prune", "--grace", "0")["snapshots_removed"] == 1
    assert len(site.names("data/")) == 1 + lock
    assert site.restores(new)


@pytest.mark.slow
def test_backup_credentials_can_neither_delete_nor_write_what_steers_a_prune(make_site):
    site = make_site(lock=True)
    site.init("1d")
    site.backup()
    before = site.names()
    later_generation = site.names("data/")[0].replace(".0", ".1")
    site.act_as("backup-minio")
    with contextlib.closing(S3Store(site.location, timeout=30)) as store:
        for name in before:
            with pytest.raises(DeniedError):
                store.delete(name)
        for name in ("config", "keys/a", "marks/a/1", "prunes/a", "locks/a", later_generation):
            with pytest.raises(DeniedError):
                store.put(name, b"x")
    assert (site.names(), site.markers()) == (before, [])

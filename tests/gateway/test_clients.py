"""Clients that we did not write: boto3 with its defaults, and restic, which signs each chunk."""

import io
import os
import subprocess

import pytest
from botocore.exceptions import ClientError

from tests.support.programs import require
from tests.support.volumes import noise

pytestmark = [pytest.mark.xdist_group("gateway"), pytest.mark.slow]

BUCKET = {"Bucket": "backups"}


@pytest.fixture
def s3(any_gateway):
    return any_gateway.client("alice")


def code_of(call, **arguments):
    with pytest.raises(ClientError) as caught:
        call(**BUCKET, **arguments)
    return caught.value.response["Error"]["Code"]


@pytest.mark.parametrize("size", [0, 5, 1 << 20, (3 << 20) + 1])
def test_boto3_puts_gets_and_deletes(s3, key, size):
    data, key = noise(size), f"{key}/grüße +%&"
    put = s3.put_object(**BUCKET, Key=key, Body=data)
    head, got = s3.head_object(**BUCKET, Key=key), s3.get_object(**BUCKET, Key=key)
    assert (got["Body"].read(), head["ContentLength"]) == (data, size)
    assert put["ETag"] == head["ETag"] == got["ETag"]
    assert put["ChecksumCRC32"]
    assert code_of(s3.put_object, Key=key, Body=data, IfNoneMatch="*") == "PreconditionFailed"
    s3.delete_object(**BUCKET, Key=key)
    assert code_of(s3.get_object, Key=key) == "NoSuchKey"
    assert code_of(s3.head_object, Key=key) == "404"


@pytest.mark.parametrize("algorithm", ["CRC32", "SHA1", "SHA256"])
def test_boto3_has_its_checksum_confirmed(s3, key, algorithm):
    put = s3.put_object(**BUCKET, Key=key, Body=b"x" * 20_000, ChecksumAlgorithm=algorithm)
    assert put[f"Checksum{algorithm}"]


def test_ranges_and_conditions(s3, key):
    etag = s3.put_object(**BUCKET, Key=key, Body=b"0123456789")["ETag"]
    for asked, content in {"2-4": b"234", "7-": b"789", "-2": b"89", "8-99": b"89"}.items():
        got = s3.get_object(**BUCKET, Key=key, Range=f"bytes={asked}", IfMatch=etag)
        assert got["Body"].read() == content
    assert code_of(s3.get_object, Key=key, Range="bytes=10-") == "InvalidRange"
    assert code_of(s3.get_object, Key=key, IfNoneMatch=etag) == "304"
    s3.put_object(**BUCKET, Key=key, Body=b"9876543210")
    assert code_of(s3.get_object, Key=key, IfMatch=etag) == "PreconditionFailed"


def test_the_transfer_manager_works_but_for_multipart_uploads(s3, key):
    data, back = noise(9 << 20), io.BytesIO()
    with pytest.raises(ClientError, match="no multipart uploads"):
        s3.upload_fileobj(io.BytesIO(data), "backups", key)
    s3.put_object(**BUCKET, Key=key, Body=data)
    s3.download_fileobj("backups", key, back)  # in ranges, side by side
    assert back.getvalue() == data


@pytest.mark.parametrize("version", ["list_objects_v2", "list_objects"])
def test_listings_are_paged_and_grouped(s3, key, version):
    names = [f"{key}/{name}" for name in ("a b", "d/1", "d/2", "d/e/3", "d0", "f/1", "ü+")]
    for name in names:
        s3.put_object(**BUCKET, Key=name, Body=b"")

    def listed(**options):
        pages = s3.get_paginator(version).paginate(
            **BUCKET, Prefix=f"{key}/", PaginationConfig={"PageSize": 2}, **options
        )
        return [*filter(None, pages.search("[Contents[].Key, CommonPrefixes[].Prefix][]"))]

    assert listed() == names
    grouped = [f"{key}/{name}" for name in ("a b", "d/", "d0", "f/", "ü+")]
    assert sorted(listed(Delimiter="/")) == grouped


def test_the_bucket_describes_itself(s3):
    assert [each["Name"] for each in s3.list_buckets()["Buckets"]] == ["backups"]
    s3.head_bucket(**BUCKET)
    assert s3.get_bucket_location(**BUCKET)["LocationConstraint"] is None
    assert "Status" not in s3.get_bucket_versioning(**BUCKET)


def test_restic_backs_up_in_signed_chunks(gateway, key, tmp_path):
    require("restic")
    (tmp_path / "file").write_bytes(data := noise(300_000))
    environment = gateway.environment("alice") | {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "RESTIC_PASSWORD": "password",
        "RESTIC_REPOSITORY": f"s3:{gateway.endpoint}/backups/{key}",
    }

    def restic(*words):
        done = subprocess.run(["restic", *words], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    restic("init")
    restic("backup", tmp_path / "file")
    assert restic("dump", "latest", tmp_path / "file") == data

"""The recovery guide, through each of its mishaps, and what it needs of the product."""

import json
import os
import re
import time
from datetime import datetime
from urllib.parse import urlencode

import pytest

from blockhaul import DamageError, KeyFile, NoRepositoryError, Repository, find_repositories
from blockhaul.cli.main import main
from tests.manual.reader import following, on_s3
from tests.protection.site import moment
from tests.support.s3_proxy import Reply, S3Proxy
from tests.support.volumes import noise

MIB = 1 << 20
CONTENT = noise(2 * MIB)


class Bucket:
    """One that keeps versions, with a backup `db` in site-a."""

    def __init__(self, server, monkeypatch, folder, **layout):
        server.configure(monkeypatch)
        self.s3, self.name = server.client(), server.make_bucket()
        self.s3.put_bucket_versioning(
            Bucket=self.name, VersioningConfiguration={"Status": "Enabled"}
        )
        self.key = KeyFile.generate(folder / "site.key")
        self.location = f"s3://{self.name}/site-a"
        (folder / "disk.img").write_bytes(CONTENT)
        with Repository.create(self.location, self.key, **layout) as repository:
            repository.backup(folder / "disk.img", name="db")
            repository.repair()  # so small a backup may have written no index

    def keys(self, prefix=""):
        listed = self.s3.list_objects_v2(Bucket=self.name, Prefix=f"site-a/{prefix}")
        return [each["Key"] for each in listed["Contents"]]

    def spoil(self, prefix):
        for key in self.keys(prefix):
            body = bytearray(self.s3.get_object(Bucket=self.name, Key=key)["Body"].read())
            body[100] ^= 1
            self.s3.put_object(Bucket=self.name, Key=key, Body=bytes(body))

    def delete(self, prefix=""):
        for key in self.keys(prefix):
            self.s3.delete_object(Bucket=self.name, Key=key)


@pytest.mark.slow
def test_the_guide(minio, moto, tmp_path, monkeypatch):
    with monkeypatch.context() as settings:
        archive = Bucket(moto, settings, tmp_path, storage_class="DEEP_ARCHIVE")
        bucket, offsite = Bucket(minio, settings, tmp_path), f"s3://{minio.make_bucket()}"
        with (
            Repository.open(bucket.location, bucket.key) as repository,
            Repository.create(f"{offsite}/site-a", bucket.key) as copy,
        ):
            repository.copy(copy)
        read = {"Effect": "Allow", "Action": ["s3:ListBucket", "s3:GetObject"]}
        policy = {"Version": "2012-10-17", "Statement": [read | {"Resource": "arn:aws:s3:::*"}]}
        minio.restrict(settings, policy)
        names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
        only_reading = " ".join(f"{name}={os.environ[name]}" for name in names)
    replacements = on_s3(minio, bucket.name) | {"s3://offsite": offsite}
    replacements["2026-03-01T14:30"] = moment()

    def restored(folder):
        return (tmp_path / folder / "disk.img").read_bytes()

    with following("guides/recovery.md", tmp_path, replacements) as reader:
        assert reader.run("Find the repositories") == f"{bucket.location}\n"
        reader.type(f"mine=$(export -p); export {only_reading}")
        bucket.spoil("index/")
        reader.run("Find the snapshot", "Restore it")
        assert restored("restored") == CONTENT

        reader.type('unset AWS_SESSION_TOKEN; eval "$mine"\nblockhaul verify --read-data # exits 4')
        reader.run("If the index is damaged")
        reader.type("blockhaul verify --read-data")

        bucket.spoil("data/")
        assert "are lost, and hold zeros" in reader.run("If a pack is damaged or missing")
        assert restored("salvaged") == CONTENT

        bucket.delete()
        reader.run("If objects were deleted or overwritten")
        assert restored("earlier") == CONTENT

        reader.type(f"export AWS_ENDPOINT_URL={moto.endpoint}")
        reader.type(f"export BLOCKHAUL_REPOSITORY={archive.location}")
        assert "thaw" in reader.run("If the data is archived")
        assert restored("thawed") == CONTENT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("harm", "prefix", "error"),
    [
        (Bucket.delete, "", NoRepositoryError),
        (Bucket.delete, "config", DamageError),
        (Bucket.spoil, "config", DamageError),
    ],
)
def test_a_config_that_was_hit_says_when(minio, tmp_path, monkeypatch, harm, prefix, error):
    bucket, before = Bucket(minio, monkeypatch, tmp_path), int(time.time())
    harm(bucket, prefix)
    with pytest.raises(error, match="give --as-of an earlier time") as raised:
        Repository.open(bucket.location, bucket.key)
    said = datetime.fromisoformat(re.search(r"overwritten at (\S+),", str(raised.value))[1])
    assert before <= said.timestamp() <= time.time()


@pytest.mark.slow
def test_a_search_passes_over_packs(minio, tmp_path, monkeypatch):
    bucket = Bucket(minio, monkeypatch, tmp_path)
    for number in range(0, 256, 4):
        key = f"site-a/data/{number:02x}/{number:02x}{'0' * 62}.0"
        bucket.s3.put_object(Bucket=bucket.name, Key=key, Body=b"")
    others = [f"{bucket.location}/inner", f"{bucket.location}0", f"s3://{bucket.name}/z/data"]
    for location in others:
        Repository.create(location, bucket.key).close()

    def in_pages_of_five(request):
        path = f"/{bucket.name}?{urlencode(request.query | {'max-keys': 5})}"
        status, body = minio.request("GET", path)
        return Reply(status, {}, body)

    for as_of in None, moment():
        with S3Proxy(minio.endpoint, in_pages_of_five) as proxy:
            monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
            found = find_repositories(f"s3://{bucket.name}", as_of=as_of)
        assert found == [bucket.location, *others]
        assert 3 < len(proxy.requests) < 64 / 5


def test_repositories_are_found_in_a_directory_with_no_secret(tmp_path, capsys):
    key = KeyFile.generate(tmp_path / "key")
    made = [str(tmp_path / name) for name in ("cinder/check", "cinder/projects/é 1", "site")]
    for location in made:
        Repository.create(location, key).close()
    (tmp_path / "site/config").unlink()
    (restic := tmp_path / "restic/keys").mkdir(parents=True)
    (restic / ("0" * 64)).touch()
    (restic.parent / "config").touch()

    assert main(["repositories", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == [{"location": each} for each in made]
    assert main(["repositories", made[0]]) == 0
    assert capsys.readouterr().out == f"{made[0]}\n"
    assert main(["repositories", str(restic.parent)]) == 10
    assert "no repository at or below" in capsys.readouterr().err

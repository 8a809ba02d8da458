import subprocess
import sys

import pytest

from blockhaul.runtime.errors import UsageError
from blockhaul.stores.location import open_store


@pytest.fixture(autouse=True)
def unused_endpoint(isolated_environment, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "unused")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "unused")


@pytest.mark.parametrize("name", ["backups", "s3", "host:backups", "with space"])
def test_a_path_is_a_directory(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert open_store(name).location == open_store(tmp_path / name).location == str(tmp_path / name)


@pytest.mark.parametrize(
    ("typed", "location"),
    [
        ("s3://bucket", "s3://bucket"),
        ("s3://bucket/", "s3://bucket"),
        ("S3://bucket/A/b//", "s3://bucket/A/b"),
        ("s3://a.b/me@host", "s3://a.b/me@host"),
    ],
)
def test_an_s3_location_has_one_spelling(typed, location):
    assert open_store(typed).location == location


@pytest.mark.parametrize(
    "typed",
    [
        "",
        " ",
        "s3:bucket",
        "https://key:hunter2@host/bucket",
        "s3://",
        "s3:///prefix",
        "s3://ab",
        "s3://a..b",
        "s3://hunter2 bucket",
        "s3://host:9000/bucket",
        "s3://key:hunter2@bucket/prefix",
        "s3://key:hunter2/more@bucket",
        "s3://bucket/prefix?secret=hunter2",
        "s3://bucket//prefix",
        "s3://bucket/a/../b",
        "s3://bucket/a\nb",
        "s3://bucket/\udcff",
    ],
)
def test_a_bad_location_is_refused_without_being_quoted(typed):
    with pytest.raises(UsageError, match="s3://bucket/prefix") as caught:
        open_store(typed)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("timeout", [0, -1, float("nan")])
def test_a_time_out_must_be_positive(timeout):
    with pytest.raises(UsageError, match="time-out"):
        open_store("s3://bucket", timeout)


def test_a_directory_does_not_load_botocore(tmp_path):
    code = (
        "import sys; from blockhaul.stores.location import open_store;"
        "open_store('.'); sys.exit('botocore' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)

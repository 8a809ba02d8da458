"""Where requests are addressed. Nothing here sends one."""

import os
from pathlib import Path

import pytest

from blockhaul.runtime.errors import UsageError
from blockhaul.stores.s3.settings import Settings, new_session
from blockhaul.stores.s3.store import S3Store

CONFIG = """
[profile plain]
endpoint_url = http://profile.test
region = eu-north-1
[profile full]
endpoint_url = http://profile.test
services = mine
s3 =
  addressing_style = virtual
[services mine]
s3 =
  endpoint_url = http://services.test
[profile broken]
services = absent
"""
STYLE, URL, PROFILE = "BLOCKHAUL_S3_ADDRESSING", "AWS_ENDPOINT_URL", "AWS_PROFILE"


@pytest.fixture
def configure(monkeypatch):
    def configure(environment):
        Path(os.environ["AWS_CONFIG_FILE"]).write_text(CONFIG)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    return configure


@pytest.mark.parametrize(
    ("bucket", "environment", "url"),
    [
        ("abc", {}, "https://abc.s3.us-east-1.amazonaws.com"),
        ("a.b", {}, "https://s3.us-east-1.amazonaws.com/a.b"),
        ("Old_One", {}, "https://s3.us-east-1.amazonaws.com/Old_One"),
        ("abc", {STYLE: "path"}, "https://s3.us-east-1.amazonaws.com/abc"),
        ("abc", {"AWS_DEFAULT_REGION": "cn-north-1"}, "https://abc.s3.cn-north-1.amazonaws.com.cn"),
        (
            "abc",
            {"AWS_REGION": "eu-west-1", "AWS_DEFAULT_REGION": "eu-west-2"},
            "https://abc.s3.eu-west-1.amazonaws.com",
        ),
        (
            "abc",
            {"AWS_USE_FIPS_ENDPOINT": "true", "AWS_USE_DUALSTACK_ENDPOINT": "true"},
            "https://abc.s3-fips.dualstack.us-east-1.amazonaws.com",
        ),
        (
            "abc--use1-az4--x-s3",
            {},
            "https://abc--use1-az4--x-s3.s3express-use1-az4.us-east-1.amazonaws.com",
        ),
        (
            "point--use1-az4--xa-s3",
            {},
            "https://point--use1-az4--xa-s3.s3express-use1-az4.us-east-1.amazonaws.com",
        ),
        ("abc", {"AWS_REGION": "aws-global"}, "https://abc.s3.us-east-1.amazonaws.com"),
        ("a.b", {URL: "https://s3.test:443/"}, "https://s3.test/a.b"),
        ("a.b", {URL: "https://s3.test:9000", STYLE: "virtual"}, "https://a.b.s3.test:9000"),
        ("abc", {URL: "http://[::1]:9000/base/"}, "http://[::1]:9000/base/abc"),
        ("abc", {URL: "http://all.test", URL + "_S3": "http://s3.test"}, "http://s3.test/abc"),
        ("abc", {PROFILE: "plain"}, "http://profile.test/abc"),
        ("abc", {PROFILE: "full"}, "http://abc.services.test"),
        ("abc", {PROFILE: "full", URL: "http://all.test", STYLE: "auto"}, "http://all.test/abc"),
        (
            "abc",
            {PROFILE: "plain", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"},
            "https://abc.s3.eu-north-1.amazonaws.com",
        ),
    ],
)
def test_the_standard_settings_give_the_url(configure, bucket, environment, url):
    configure(environment)
    settings = Settings(new_session(), bucket)
    route = settings.route(settings.region)
    assert f"{route.origin}{route.path}" == url


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ({URL: "host:9000"}, "not a valid URL"),
        ({URL: "http://host:port"}, "not a valid URL"),
        ({URL: "http://a..b"}, "not a valid URL"),
        ({URL: "http://key:hunter2/x@host"}, "not a valid URL"),
        ({URL: "http://key:hunter2@host"}, "cannot hold credentials"),
        ({URL: "http://127.0.0.1", STYLE: "virtual"}, "cannot be a host name"),
        ({STYLE: "host"}, "auto, path or virtual"),
        ({PROFILE: "absent"}, r"\(absent\) could not be found"),
        ({PROFILE: "broken"}, r"\[services absent\]"),
        ({"AWS_REGION": "evil.test/"}, "AWS_REGION"),
        ({"AWS_CA_BUNDLE": "/no/such/file"}, "AWS_CA_BUNDLE"),
        ({"https_proxy": "socks5://me:hunter2@host"}, "https_proxy"),
        ({"https_proxy": "https://me:hunter2@host"}, "https_proxy"),
    ],
)
def test_a_bad_setting_is_named_and_no_secret_is(configure, environment, message):
    configure(environment)
    with pytest.raises(UsageError, match=message) as caught:
        S3Store("s3://bucket", timeout=30)
    assert "hunter2" not in str(caught.value)


def test_a_credentials_file_that_cannot_be_parsed_is_not_quoted():
    Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"]).write_text("aws_secret_access_key = hunter2")
    with pytest.raises(UsageError, match="Unable to parse") as caught:
        S3Store("s3://bucket", timeout=30)
    assert "hunter2" not in str(caught.value)

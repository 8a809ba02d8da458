"""The standard AWS settings, right and wrong. No message repeats a secret."""

import os
import socket
from pathlib import Path

import pytest

from blockhaul import BlockhaulError, VolumeError, open_source
from blockhaul.volumes.ebs import client
from tests.support.ebs import KEY_ID, REGION, SECRET


def use_config(monkeypatch, text):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(f"[default]\nregion = {REGION}\n{text}")


def test_aws_region_comes_before_the_default_region(aws, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    assert open_source(aws.add({}).locator).identity == "ebs:vol-0a1"


def test_a_profile_gives_the_region_and_the_keys(aws, monkeypatch):
    use_config(monkeypatch, f"aws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}")
    assert open_source(aws.add({}).locator).identity == "ebs:vol-0a1"


def test_a_role_that_cannot_be_assumed_is_not_taken_for_a_missing_right(aws, monkeypatch):
    use_config(
        monkeypatch,
        "role_arn = arn:aws:iam::123456789012:role/backup\nsource_profile = keys\n"
        f"[profile keys]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}",
    )
    with pytest.raises(VolumeError, match=r"cannot get AWS credentials \(AccessDenied"):
        _ = open_source(aws.add({}).locator).identity
    assert aws.calls == {"AssumeRole": 1}


def test_what_a_failed_credential_process_prints_is_not_repeated(aws, monkeypatch):
    use_config(monkeypatch, "credential_process = sh -c 'echo hush >&2; exit 1'")
    with pytest.raises(VolumeError, match="source of the AWS credentials failed") as caught:
        _ = open_source(aws.add({}).locator).identity
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("AWS_REGION", "", "set AWS_REGION"),
        ("AWS_REGION", "no region", "cannot use the AWS settings"),
        ("AWS_PROFILE", "absent", "absent.*could not be found"),
        ("AWS_ACCESS_KEY_ID", "", "there are no AWS credentials"),
        ("AWS_ACCESS_KEY_ID", "AKIAOTHER", "check the AWS credentials"),
        ("AWS_SESSION_TOKEN", "hush\nhush", "stray characters"),
        ("AWS_ENDPOINT_URL_EC2", "hush", "check the endpoint's URL"),
    ],
)
def test_a_wrong_setting_is_named(aws, rig, monkeypatch, name, value, message):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hush")
    monkeypatch.setenv(name, value)
    with pytest.raises(BlockhaulError, match=message) as caught:
        rig.repo.backup(aws.add({}).locator)
    assert "hush" not in str(caught.value)


def test_a_reply_with_text_for_a_number_is_not_blamed_on_the_settings(aws, monkeypatch):
    monkeypatch.setattr(client, "FAULT_PATIENCE", 0.01)
    snapshot = aws.add({}, gibibytes="many")
    with pytest.raises(VolumeError, match="reply to ec2:DescribeSnapshots cannot be read"):
        _ = open_source(snapshot.locator).identity


def test_an_endpoint_that_never_answered_is_soon_given_up(aws, rig, monkeypatch):
    monkeypatch.setattr(client, "FIRST_CONTACT_PATIENCE", 0.01)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL_EBS", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(VolumeError, match=r"cannot connect to 127\.0\.0\.1; gave up"):
            rig.repo.backup(aws.add({}).locator)

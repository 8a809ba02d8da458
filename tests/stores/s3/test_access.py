"""A repository's own S3 settings go before the process's."""

from blockhaul import S3Access
from blockhaul.stores.s3.settings import Settings, new_session


def test_each_setting_stands_in_for_the_environments(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", "http://127.0.0.1:1")
    monkeypatch.setenv("AWS_REGION", "ambient")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "ambient")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "ambient")
    keys = tmp_path / "keys"
    keys.write_text("[default]\naws_access_key_id = own\naws_secret_access_key = secret\n")
    own = S3Access(endpoint="http://127.0.0.1:2/", region="own", credentials_file=str(keys))

    for access, expected, port in (own, "own", 2), (S3Access(), "ambient", 1):
        session = new_session(access)
        assert session.get_credentials().access_key == expected
        assert Settings(session, "bucket", access).region == expected
        assert access.address_of("s3://bucket/a/") == f"s3://bucket/a at http://127.0.0.1:{port}"

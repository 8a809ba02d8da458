import pytest

from tests.protection.site import Site


@pytest.fixture
def make_site(request, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda server="minio", **bucket: Site(
        request.getfixturevalue(server), monkeypatch, capsys, **bucket
    )

import pytest

from tests.fleet.spoke.site import Site


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def repository(site):
    with site.create() as repository:
        yield repository

"""Shared with the tests of image files."""

import pytest

from tests.sources.contract import Site
from tests.sources.nbd.servers import Servers


@pytest.fixture
def servers(tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("s")) as servers:  # a socket's path must be short
        yield servers


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site")

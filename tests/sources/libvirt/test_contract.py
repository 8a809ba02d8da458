import pytest

from tests.sources.contract import SourceContract

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("libvirt")]


class TestDomain(SourceContract):
    rounds = 6

import pytest

from tests.sources.contract import SourceContract
from tests.sources.qmp.disks import DaemonDisk

pytestmark = pytest.mark.slow


class TestQcow2(SourceContract):
    pass


class TestRaw(SourceContract):
    rounds = 6

    @pytest.fixture
    def disk(self, start):
        return start(kind="raw")


class TestStorageDaemon(SourceContract):
    rounds = 6

    @pytest.fixture
    def disk(self, start):
        return start(DaemonDisk)

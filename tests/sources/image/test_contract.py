import pytest

from tests.sources.contract import SourceContract
from tests.sources.image.images import Qcow2, qemu

pytestmark = pytest.mark.slow


class TestQcow2(SourceContract):
    @pytest.fixture
    def disk(self, tmp_path):
        yield (disk := Qcow2(tmp_path / "disk.qcow2"))
        qemu("img", "check", disk.path)

import pytest

from blockhaul.runtime.job import Job
from tests.sources.contract import SourceContract

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("libvirt")]


class TestDomain(SourceContract):
    rounds = 4
    seeds = (2,)

    @pytest.fixture(autouse=True)
    def expect_no_agent(self, monkeypatch):
        """The contract wants no warnings, and a guest with no operating system earns this one."""
        warn = Job.warn
        monkeypatch.setattr(
            Job, "warn", lambda job, text: "no guest agent" in text or warn(job, text)
        )

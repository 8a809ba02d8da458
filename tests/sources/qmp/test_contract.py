import pytest

from tests.sources.contract import SourceContract
from tests.sources.qmp.disks import DaemonDisk

pytestmark = pytest.mark.slow


class TestQcow2(SourceContract):
    pass


class TestOtherDisks:
    """They differ only in how the disk is held and where its bitmap lives."""

    rounds = 8
    seeds = (1,)
    pytest_generate_tests = SourceContract.pytest_generate_tests
    test_after_any_changes_and_failures_a_backup_equals_a_full_read = (
        SourceContract.test_after_any_changes_and_failures_a_backup_equals_a_full_read
    )
    test_a_run_killed_at_its_commit_is_cleared_away_by_the_next = (
        SourceContract.test_a_run_killed_at_its_commit_is_cleared_away_by_the_next
    )
    test_a_range_that_was_cut_off_and_grew_back_is_zeros = (
        SourceContract.test_a_range_that_was_cut_off_and_grew_back_is_zeros
    )

    @pytest.fixture(params=[{"kind": "raw"}, {"make": DaemonDisk}], ids=["raw", "daemon"])
    def disk(self, start, request):
        return start(**request.param)

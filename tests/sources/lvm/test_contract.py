import random

import pytest

from blockhaul import VolumeError
from blockhaul.runtime.buffers import MIB
from tests.sources.contract import BLOCK, Mirrored, SourceContract
from tests.sources.lvm.rig import IN_GUEST, EmulatedSite
from tests.support.volumes import SparseVolume, noise

pytestmark = IN_GUEST


class TestThinVolume(SourceContract):
    rounds = 4
    seeds = (2,)
    # To LVM both are a base that is gone, which test_source.py has in several ways.
    test_a_commit_whose_reply_was_lost_leads_to_a_right_backup = None
    test_a_parent_that_is_gone_leads_to_a_right_backup = None

    @pytest.fixture
    def site(self, tmp_path):
        return EmulatedSite(tmp_path / "site")

    @pytest.fixture
    def volume(self, disk):
        """With less data than the suite's, since the guest hashes slowly."""
        volume = Mirrored(disk)
        volume.write(noise(MIB + 2 * BLOCK), MIB)
        return volume

    def test_a_rollback_after_any_changes_is_exact(self, site, volume, seed):
        """As in the suite, but like any device, a volume that is too small is refused."""
        rng, states, disk = random.Random(seed), [], volume.disk
        for _ in range(2):
            states.append((site.backup(volume).snapshot, volume.model.copy()))
            for _ in range(5):
                volume.change_at_random(rng)
            snapshot, model = rng.choice(states)
            if volume.model.size < model.size:
                with pytest.raises(VolumeError, match=f"lvextend --size {model.size}b"):
                    site.repo.restore(snapshot, disk.locator, overwrite=True)
                volume.resize(model.size)
            site.repo.restore(snapshot, disk.locator, overwrite=True)
            expected = model.bytes() + volume.model.bytes()[model.size :]
            assert disk.read() == expected
            volume.model = SparseVolume.of(expected)
            volume.change_at_random(rng)

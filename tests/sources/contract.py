"""What every source with change tracking does.

A kind joins with a subclass of `SourceContract`, and a `disk` fixture that gives a `Disk`.
"""

import random
import signal
import subprocess
import sys

import pytest

from blockhaul import CancelledError, KeyFile, Repository, StoreError, open_source
from blockhaul.runtime.buffers import KIB, MIB
from blockhaul.stores.directory import DirectoryStore
from tests.support.rig import NO_RETRIES
from tests.support.stores import FaultyStore
from tests.support.volumes import PlainSource, SparseVolume, noise

BLOCK = 64 * KIB
SPOT_CHECK = 8 * BLOCK

_KILLED_AT_COMMIT = """
import os, sys
from blockhaul.cli.main import main
from blockhaul.repository.leases import Lease
commit = Lease.commit
def die(lease, record):
    if sys.argv[1] == "after":
        commit(lease, record)
    os.kill(os.getpid(), 9)
Lease.commit = die
main(sys.argv[2:])
"""


class Disk:
    """A real volume of zeros, changed as its user would change it and never through blockhaul."""

    locator: str
    size = 16 * MIB
    size_step = MIB  # 0 if it cannot be resized
    can_shrink = True
    sector = 512  # writes are aligned to this
    discard_unit = 64 * KIB  # and discards to this
    granularity = 64 * KIB  # of its change tracking
    is_held = True  # writes during a backup are possible, and do not reach the snapshot
    is_target = True  # `restore --overwrite` takes the locator

    def write(self, data, offset):
        raise NotImplementedError

    def zero(self, offset, length):
        self.write(bytes(length), offset)

    def discard(self, offset, length):
        """The range reads as zeros afterwards."""
        raise NotImplementedError

    def resize(self, size):
        raise NotImplementedError

    def read(self, offset, length):
        """Needed only if `is_target`."""
        raise NotImplementedError

    def leftovers(self):
        """The names of all snapshots, bitmaps, jobs and files that blockhaul has on it."""
        raise NotImplementedError


class Mirrored:
    """A disk, and a model of what it must hold."""

    def __init__(self, disk):
        self.disk = disk
        self.model = SparseVolume(disk.size)

    def write(self, data, offset):
        self.disk.write(data, offset)
        self.model.write(data, offset)

    def zero(self, offset, length, how="zero"):
        getattr(self.disk, how)(offset, length)
        self.model.zero(offset, length)

    def resize(self, size):
        self.disk.resize(size)
        self.model.resize(size)

    def change_at_random(self, rng):
        disk, size = self.disk, self.model.size
        action = rng.choice(["write"] * 4 + ["zero", "discard", "resize"])
        if action == "resize":
            steps = rng.randint(-5, 5) if disk.can_shrink else rng.randint(0, 2)
            if disk.size_step and steps:
                self.resize(max(disk.size // 2, size + steps * disk.size_step))
            return
        unit = disk.discard_unit if action == "discard" else disk.sector
        length = unit * rng.randint(1, max(1, rng.choice([8 * KIB, 300 * KIB, 4 * MIB]) // unit))
        # The ends of a large disk, so that changes meet each other and resizing meets data.
        offset = rng.randrange(0, min(size - length, 12 * MIB) + 1, unit)
        offset = rng.choice([offset, (size - length - offset) // unit * unit])
        if action == "write":
            self.write(rng.randbytes(length), offset)
        else:
            self.zero(offset, length, action)


class Site:
    """A repository in a directory, which other processes can open too."""

    def __init__(self, folder):
        folder.mkdir()
        self.options = ["-r", str(folder / "repo"), "--key-file", str(folder / "key")]
        self.store = FaultyStore(DirectoryStore(folder / "repo"))
        key = KeyFile.generate(folder / "key")
        self.repo = Repository.create(self.store, key, block_size=BLOCK, retry=NO_RETRIES)

    def command(self, *arguments, python=("-m", "blockhaul")):
        argv = [sys.executable, *python, *arguments, *self.options]
        return subprocess.run(argv, capture_output=True, text=True)

    def backup(self, volume, **options):
        """Back the disk up, and check the snapshot against the model."""
        expected = volume.model.copy()
        result = self.repo.backup(volume.disk.locator, **options)
        (member,) = result.snapshot.members
        restored = SparseVolume(member.size)
        self.repo.restore(result.snapshot, restored, overwrite=True)
        assert restored.content() == expected.content()
        self.compare_maps(member, expected)
        return result

    def compare_maps(self, member, model):
        full = self.repo.backup(PlainSource(model, "model"), rescan=True)
        assert member.root == full.snapshot.members[0].root

    def fail_a_backup(self, volume, when, prefix, error):
        def fail(name):
            raise error("injected")

        self.store.once(when, "put", prefix, fail)
        with pytest.raises(error, match="injected"):
            self.repo.backup(volume.disk.locator)


def tracking(result):
    (state,) = result.tracking.values()
    return state


class SourceContract:
    rounds = 12
    seeds = (1, 2)

    def pytest_generate_tests(self, metafunc):
        if "seed" in metafunc.fixturenames:
            metafunc.parametrize("seed", self.seeds)

    @pytest.fixture
    def site(self, tmp_path):
        return Site(tmp_path / "site")

    @pytest.fixture
    def volume(self, disk):
        volume = Mirrored(disk)
        volume.write(noise(5 * MIB), MIB)
        return volume

    def test_after_any_changes_and_failures_a_backup_equals_a_full_read(self, site, volume, seed):
        rng, tracked = random.Random(seed), 0
        for _ in range(self.rounds):
            for _ in range(rng.randint(0, 4)):
                volume.change_at_random(rng)
            if rng.random() < 0.3:
                when, prefix = rng.choice([("before", "snapshots/"), ("after", "leases/")])
                site.fail_a_backup(volume, when, prefix, rng.choice([StoreError, CancelledError]))
                volume.change_at_random(rng)
            result = site.backup(volume)
            assert "said not to" not in tracking(result)  # the spot check had nothing to catch
            tracked += tracking(result) == "used"
        assert tracked >= self.rounds // 2

    def test_holes_are_not_read_and_an_incremental_reads_only_what_changed(self, site, volume):
        first = site.backup(volume)
        assert first.bytes_read <= 8 * MIB
        volume.write(noise(4 * KIB, 1), 2 * MIB)
        second = site.backup(volume)
        assert (tracking(second), second.warnings, second.bytes_new) == ("used", (), BLOCK)
        assert second.bytes_read <= max(BLOCK, volume.disk.granularity) + SPOT_CHECK
        third = site.backup(volume)
        assert (tracking(third), third.bytes_new) == ("used", 0)
        assert third.bytes_read <= SPOT_CHECK

    def test_a_discard_uploads_nothing(self, site, volume):
        site.backup(volume)
        volume.zero(0, 4 * MIB, "discard")
        result = site.backup(volume)
        assert (tracking(result), result.bytes_new) == ("used", 0)

    def test_a_range_that_was_cut_off_and_grew_back_is_zeros(self, site, volume):
        disk = volume.disk
        if not (disk.size_step and disk.can_shrink):
            pytest.skip("it cannot shrink")
        volume.write(noise(disk.size_step, 2), disk.size - disk.size_step)
        site.backup(volume)
        volume.resize(disk.size - disk.size_step)
        volume.resize(disk.size)
        assert "said not to" not in tracking(site.backup(volume))

    def test_a_write_during_a_backup_belongs_to_the_next(self, site, volume):
        if not volume.disk.is_held:
            pytest.skip("nothing can write to it meanwhile")
        site.backup(volume)
        volume.write(noise(BLOCK, 3), MIB)
        site.store.once("after", "put", "leases/", lambda _: volume.write(noise(MIB, 4), MIB))
        site.backup(volume)
        assert tracking(site.backup(volume)) == "used"

    def test_what_is_kept_on_the_source_does_not_pile_up(self, site, volume):
        site.backup(volume)
        kept = volume.disk.leftovers()
        site.fail_a_backup(volume, "before", "snapshots/", StoreError)
        assert volume.disk.leftovers() == kept
        assert tracking(site.backup(volume)) == "used"
        assert len(volume.disk.leftovers()) == len(kept)

    @pytest.mark.parametrize("moment", ["before", "after"])
    def test_a_run_killed_at_its_commit_is_cleared_away_by_the_next(self, site, volume, moment):
        site.backup(volume)
        kept = len(volume.disk.leftovers())
        volume.write(noise(BLOCK, 5), 2 * MIB)
        python = ("-c", _KILLED_AT_COMMIT, moment)
        killed = site.command("backup", volume.disk.locator, python=python)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        volume.write(noise(BLOCK, 6), 3 * MIB)
        assert tracking(site.backup(volume)) == "used"
        assert len(volume.disk.leftovers()) == kept

    def test_a_run_killed_after_a_checkpoint_is_resumed(self, site, volume):
        site.backup(volume)
        kept = len(volume.disk.leftovers())
        for seed, offset in enumerate([MIB, 9 * MIB]):  # in two leaves of the map
            volume.write(noise(4 * BLOCK, seed), offset)
        python = ("-c", _KILLED_AT_COMMIT, "after")
        killed = site.command("backup", volume.disk.locator, "--checkpoint-every=0", python=python)
        assert killed.returncode == -signal.SIGKILL, killed.stderr
        volume.zero(MIB, BLOCK, "discard" if volume.disk.discard_unit <= BLOCK else "zero")
        result = site.backup(volume)
        assert (result.resumed, tracking(result), result.bytes_new) == (True, "used", 4 * BLOCK)
        assert len(volume.disk.leftovers()) == kept

    def test_a_commit_whose_reply_was_lost_leads_to_a_right_backup(self, site, volume):
        site.backup(volume)
        volume.write(noise(BLOCK, 7), 2 * MIB)
        site.fail_a_backup(volume, "after", "snapshots/", StoreError)
        volume.write(noise(BLOCK, 8), 3 * MIB)
        assert "said not to" not in tracking(site.backup(volume))

    def test_a_parent_that_is_gone_leads_to_a_right_backup(self, site, volume):
        site.backup(volume)
        volume.write(noise(BLOCK, 9), 2 * MIB)
        gone = site.backup(volume).snapshot.id
        site.store.delete(next(o.name for o in site.store.list("snapshots/") if gone in o.name))
        volume.write(noise(BLOCK, 10), 3 * MIB)
        assert "said not to" not in tracking(site.backup(volume))
        assert tracking(site.backup(volume)) == "used"

    def test_two_repositories_do_not_disturb_each_other(self, site, volume, tmp_path):
        other = Site(tmp_path / "other")
        for turn, each in enumerate([site, other, site, site, other]):
            volume.write(noise(BLOCK, 20 + turn), (1 + turn) * MIB)
            assert (tracking(each.backup(volume)) == "used") == (turn >= 2)

    def test_a_second_run_touches_nothing_and_exits_11(self, site, volume, tmp_path):
        def overlap(name):
            before = volume.disk.leftovers(), sorted(site.store.list("leases/"))
            second = site.command(
                "backup", volume.disk.locator, "--pre-command", f"touch {tmp_path}/ran"
            )
            assert second.returncode == 11, second.stderr
            assert (volume.disk.leftovers(), sorted(site.store.list("leases/"))) == before
            overlaps.append(name)

        overlaps = []
        site.store.once("before", "put", "snapshots/", overlap)
        site.backup(volume)
        assert len(overlaps) == 1
        assert not (tmp_path / "ran").exists()
        assert tracking(site.backup(volume)) == "used"

    def test_untrack_removes_what_one_repository_or_all_keep(self, site, volume, tmp_path):
        disk, other = volume.disk, Site(tmp_path / "other")
        other.backup(volume)
        others = disk.leftovers()
        site.backup(volume)
        both = disk.leftovers()
        assert bool(site.repo.untrack(disk.locator, dry_run=True)) == (both != others)
        assert disk.leftovers() == both
        site.repo.untrack(disk.locator)
        assert disk.leftovers() == others
        volume.write(noise(BLOCK, 11), MIB)
        assert tracking(other.backup(volume)) == "used"
        site.backup(volume)
        open_source(disk.locator).untrack(None)
        assert not disk.leftovers()

    def test_a_comparison_sees_a_change_and_leaves_the_tracking_alone(self, site, volume):
        snapshot = site.backup(volume).snapshot
        kept = volume.disk.leftovers()
        assert site.repo.verify(snapshot, against=volume.disk.locator).ok
        volume.write(noise(4 * KIB, 12), 12 * MIB)
        (differing,) = site.repo.verify(snapshot, against=volume.disk.locator).differing
        assert differing.extents == ((12 * MIB, BLOCK),)
        assert volume.disk.leftovers() == kept
        assert tracking(site.backup(volume)) == "used"

    def test_a_rollback_touches_only_what_changed_on_either_side(self, site, volume):
        disk = volume.disk
        if not disk.is_target:
            pytest.skip("it is no target")
        wanted, old = site.backup(volume).snapshot, volume.model.copy()
        volume.write(noise(BLOCK, 13), 2 * MIB)
        site.backup(volume)
        volume.write(noise(BLOCK, 14), 10 * MIB)
        result = site.repo.restore(wanted, disk.locator, overwrite=True)
        assert (tracking(result), result.bytes_written, result.bytes_zeroed) == (
            "used",
            BLOCK,
            BLOCK,
        )
        assert result.bytes_read <= 2 * max(BLOCK, disk.granularity) + SPOT_CHECK
        assert disk.read(0, disk.size) == old.bytes()
        volume.model = old
        assert tracking(site.backup(volume)) == "used"

    def test_a_rollback_after_any_changes_is_exact(self, site, volume, seed):
        if not volume.disk.is_target:
            pytest.skip("it is no target")
        rng, states = random.Random(seed), []
        for _ in range(max(2, self.rounds // 3)):
            states.append((site.backup(volume).snapshot, volume.model.copy()))
            for _ in range(5):
                volume.change_at_random(rng)
            snapshot, model = rng.choice(states)
            result = site.repo.restore(snapshot, volume.disk.locator, overwrite=True)
            assert volume.disk.read(0, model.size) == model.bytes()
            tail = volume.model.bytes()[model.size :] if result.tail_kept else b""
            volume.model = SparseVolume.of(model.bytes() + tail)
            volume.change_at_random(rng)

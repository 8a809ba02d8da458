"""Restoring onto a volume that tracks its changes, with a back end in memory."""

import contextlib
import random

import pytest

from blockhaul.volumes.backend import Backend, Target
from tests.support.rig import BLOCK
from tests.support.volumes import SparseVolume, TrackingSource, noise


@pytest.fixture
def source(monkeypatch):
    source = TrackingSource(SparseVolume.numbered(400))
    volume = source.volumes["disk"]

    @contextlib.contextmanager
    def target(locator, size, rules, job):
        if not rules.dry_run:
            volume.resize(size)
        changes_since = source.captured("disk", volume).changes_since
        yield Target(volume, is_new=False, identity="disk", changes_since=changes_since)

    backend = Backend(lambda locator: source, target)
    monkeypatch.setattr("blockhaul.volumes.destination.backend_of", lambda locator: backend)
    return source


def roll_back(rig, snapshot, **options):
    return rig.repo.restore(snapshot, "memory:", overwrite=True, **options)


@pytest.mark.parametrize("seed", range(4))
def test_a_rollback_to_any_snapshot_is_exact_and_reads_little(rig, source, seed):
    rng, volume, states = random.Random(seed), source.volumes["disk"], []
    for _ in range(8):
        states.append((rig.backup(source).snapshot, volume.content()))
        volume.resize(volume.size + rng.randint(-3 * BLOCK, 3 * BLOCK))
        volume.write(rng.randbytes(100), rng.randrange(volume.size - 100))
        volume.zero(rng.randrange(volume.size - 2 * BLOCK), 2 * BLOCK)
        if rng.random() < 0.6:
            snapshot, content = rng.choice(states)
            result = roll_back(rig, snapshot)
            assert volume.content() == content
            assert result.tracking == {"disk": "used"}
            assert result.bytes_read < 80 * BLOCK


def test_a_snapshot_of_another_name_uses_the_tracking_of_the_target(rig, source):
    volume = source.volumes["disk"]
    other = volume.copy()
    other.write(noise(10), 5 * BLOCK)
    rig.backup(other, "other")
    rig.backup(source)
    result = roll_back(rig, "other")
    assert volume.content() == other.content()
    assert (result.tracking, result.bytes_written) == ({"disk": "used"}, BLOCK)


def test_a_tracker_that_is_caught_out_leads_to_a_full_comparison(rig, source):
    volume = source.volumes["disk"]
    content = volume.content()
    rig.backup(source)
    volume.write(noise(volume.size), 0)
    source.report = lambda changes: []
    result = roll_back(rig, "disk")
    assert volume.content() == content
    assert "said not to" in result.tracking["disk"]


def test_a_token_of_another_volume_leads_to_a_full_comparison(rig, source):
    other = SparseVolume.numbered(400, b"other")
    rig.backup(TrackingSource(other))
    assert roll_back(rig, "disk").tracking == {"disk": "the volume was made anew"}
    assert source.volumes["disk"].content() == other.content()


def test_a_dry_run_counts_and_changes_nothing(rig, source):
    volume = source.volumes["disk"]
    rig.backup(source)
    volume.write(b"changed", 0)
    volume.resize(volume.size - BLOCK)
    content = volume.content()
    assert roll_back(rig, "disk", dry_run=True).bytes_written == 2 * BLOCK
    assert volume.content() == content

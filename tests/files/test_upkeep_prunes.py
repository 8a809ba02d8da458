"""Prunes among snapshots of trees, and between the checkpoints of a backup that then crashes."""

import contextlib
import itertools

import pytest

from blockhaul import Repository, StoreError
from tests.files.upkeep_support import (
    MIB,
    held,
    many,
    noise,
    on_disk,
    plant,
    save,
    source_of,
    verified,
)
from tests.support.rig import NO_RETRIES, Rig

ALL = {"grace": 0, "max_unused": 0}


@pytest.mark.slow
@pytest.mark.parametrize("gone", range(3))
def test_a_prune_frees_just_what_only_a_forgotten_tree_held(tmp_path, gone):
    rig, saved = Rig(), {}
    plant(tmp_path, many(200) | {"shared": noise(MIB, 9)})
    for turn in range(3):
        snapshot = save(rig, plant(tmp_path, {"own": noise(MIB, turn)}))
        saved[snapshot.id] = on_disk(tmp_path)
    rig.repo.forget(forgotten := list(saved)[gone])
    del saved[forgotten]
    rig.repo.prune(**ALL)
    assert 3 * MIB < rig.memory.size("data/") < 3.1 * MIB
    assert {each: held(rig, each) for each in rig.ids()} == saved
    assert verified(rig).ok
    rig.repo.forget(rig.ids())
    rig.repo.prune(**ALL)
    assert rig.memory.names("data/") == rig.memory.names("meta/") == []


def crash_among_prunes(rig, what, after):
    """Around each checkpoint all snapshots are forgotten and pruned. Returns whether it died."""
    other = Repository.open(rig.memory, rig.secret, retry=NO_RETRIES)
    commits, is_dead = itertools.count(1), False

    def before(verb, name):
        if is_dead:
            raise StoreError("killed")
        if verb == "put" and name.startswith("snapshots/"):
            other.prune(**ALL)

    def landed(verb, name):
        nonlocal is_dead
        if verb == "put" and name.startswith("snapshots/"):
            other.forget([each for each in other.snapshots() if each.id in earlier])
            other.prune(**ALL)
            is_dead = next(commits) == after

    earlier = rig.ids()
    rig.store.before, rig.store.after = before, landed
    with contextlib.suppress(StoreError):
        save(rig, what, checkpoint_every=0)
    rig.store.before = rig.store.after = lambda verb, name: None
    other.prune(**ALL, dead_after=0)
    return is_dead


@pytest.mark.slow
@pytest.mark.parametrize("after", [1, 3, 6])
@pytest.mark.parametrize("kind", ["tree", "stream"])
def test_a_backup_that_crashes_among_prunes_resumes_and_ends_exact(tmp_path, kind, after):
    rig, old = Rig(), noise(12 * MIB)
    new = noise(3 * MIB, 1) + old[5 * MIB :] + old[: 4 * MIB]
    if kind == "tree":
        save(rig, plant(tmp_path, many(300) | {"a": b"1", "big": old, "z": noise(3 * MIB, 2)}))
        what = plant(tmp_path, many(40, "new") | {"a": b"2", "big": new})
    else:
        save(rig, old)
        what = new
    assert crash_among_prunes(rig, what, after)
    result = rig.backup(source_of(what), "files")
    assert result.resumed
    assert result.bytes_new < 8 * MIB
    rig.repo.prune(**ALL, dead_after=0)
    assert verified(rig).ok
    if kind == "tree":
        assert held(rig, result.snapshot) == on_disk(tmp_path)
    else:
        assert rig.streamed(result.snapshot) == new

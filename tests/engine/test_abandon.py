"""Giving up a name's unfinished backups."""

import pytest

from blockhaul import BlockhaulError
from tests.engine.test_resume import crash, spread


def test_a_prune_then_waits_for_no_dead_backup_and_drops_its_checkpoint(rig):
    rig.backup(kept := spread(2, b"kept"))
    packs = set(rig.memory.names("data/"))
    assert crash(rig, spread(6), after=2)

    rig.repo.abandon("another")
    rig.repo.prune(grace=0, max_unused=0)
    assert set(rig.memory.names("data/")) > packs

    rig.repo.abandon("disk")
    result = rig.repo.prune(grace=0, max_unused=0)
    assert not result.waiting_for
    assert set(rig.memory.names("data/")) == packs
    assert rig.restored("disk") == kept.content()
    assert rig.repo.verify(read_data=True).ok


@pytest.mark.parametrize(("name", "commits"), [("disk", False), ("another", True)])
def test_a_running_backup_of_that_name_alone_makes_no_snapshot(rig, name, commits):
    def abandon(verb, object_name):
        if verb == "put" and object_name.startswith("data/"):
            rig.repo.abandon(name)

    rig.store.after = abandon
    if commits:
        rig.backup(spread(1))
    else:
        with pytest.raises(BlockhaulError, match="made no snapshot"):
            rig.backup(spread(1))
    assert len(rig.ids()) == commits

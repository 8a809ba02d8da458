"""Backups that meet a prune at the worst moment."""

from tests.simulation.audit import require
from tests.simulation.scripts.stage import (
    COMMIT,
    HALF,
    LEASE,
    OLD,
    OTHER,
    PLAN,
    VERDICT,
    forgotten,
    newest,
    script,
    sweep,
    with_work_for_a_prune,
)
from tests.simulation.world import HOUR

# 1. A backup commits while a plan is open


@script(variants=[(False,), (True,)])
def a_backup_into_the_plans_packs_commits_before_the_verdict_and_is_forgotten(world, undone):
    forgotten(world)
    backup = world.backup("a", HALF).until(*COMMIT)
    prune = world.prune(wait=True).past(*PLAN)
    backup.finish()
    world.forget(late := newest(world)).finish()
    prune.until(*VERDICT)
    if undone:
        world.undo(late).finish()
    prune.finish()


@script(variants=[(0,), (HOUR,)])
def a_backup_commits_between_the_verdicts_listing_and_its_record(world, dead_after):
    backup = world.backup("a", OLD).until(*COMMIT)
    prune = world.prune(dead_after=dead_after).towards(*VERDICT)
    backup.finish()
    prune.finish()


@script
def a_backup_commits_just_before_its_fence(world):
    backup = world.backup("a", OLD).until(*COMMIT)
    prune = world.prune(dead_after=0).until(*COMMIT)
    backup.finish()
    prune.finish()


@script
def a_slow_backup_that_beats_is_not_fenced(world):
    backup = world.backup("a", OLD).until("put", "^meta/")
    world.elapsed += HOUR
    for beat in [each for each in world.running if each.owner]:
        beat.step().step().step()  # it starts, wakes and writes
    world.prune().finish()
    require(backup.finish().succeeded, "a live backup was taken for dead")


@script
def a_backup_that_gives_up_is_not_waited_for(world):
    backup = world.backup("a", OLD).until("put", "^meta/").time_out().until("put")
    world.elapsed += 400
    backup.time_out().finish()
    require(not world.prune().finish().result.waiting_for, "a prune waits for it")


# 2. A backup starts as a prune moves on


@script(variants=[("a",), ("clone",)])
def a_plan_is_written_between_a_backups_first_look_and_its_lease(world, name):
    forgotten(world)
    backup = world.backup(name, HALF).until(*LEASE)
    prune = world.prune().until(*VERDICT)
    backup.finish()
    prune.finish()


@script(variants=[("a",), ("clone",)])
def a_backup_starts_between_verdict_and_sweep(world, name):
    forgotten(world)
    prune = world.prune().past(*VERDICT)
    backup = world.backup(name, HALF).until(*COMMIT)
    prune.finish()
    following = world.prune().towards(*VERDICT)
    backup.finish()
    following.finish()


@sweep(pattern="^(?!probes/)")
def a_backup_and_its_marks_land_before_each_call_of_a_prune(world, stop):
    with_work_for_a_prune(world)
    prune = stop(world.prune(dead_after=0))
    world.pin(pinned := world.saved("b", OTHER)).finish()
    forgotten(world, "clone")
    prune.finish()
    world.forget(pinned).finish()


# 3. A fenced backup wakes


@script(variants=[(False,), (True,)])
def a_fenced_backup_commits_after_its_fence_is_swept_and_another_follows_it(world, is_done):
    backup = world.backup("a", OLD).until(*COMMIT)
    prune = world.prune(dead_after=0).past("delete", "^snapshots/")
    if is_done:
        prune.finish()
    backup.finish()
    world.snapshots().finish()
    world.backup("a", HALF).finish()
    prune.finish()


@script
def a_fenced_backup_commits_between_anothers_first_look_and_its_choice_of_parent(world):
    backup = world.backup("a", OLD).until(*COMMIT)
    prune = world.prune(dead_after=0).until(*VERDICT)
    follower = world.backup("a", HALF).until("list", "^snapshots/")
    prune.past("delete", "^snapshots/")
    backup.finish()
    follower.finish()
    prune.finish()


@script
def a_fenced_backup_commits_and_a_clone_finds_it_as_its_second_parent(world):
    world.saved("a", OLD)
    backup = world.backup("a", OLD | {257: 1}).until(*COMMIT)
    prune = world.prune(dead_after=0).until(*VERDICT)
    clone = world.backup("clone", OLD | {257: 1}).until("list", "^index/")
    prune.past("delete", "^snapshots/")
    backup.finish()
    clone.finish()
    prune.finish()


# 4. A commit's reply is lost


@script
def a_commits_reply_is_lost_and_the_retry_lands_at_once(world):
    world.backup("a", OLD).until(*COMMIT).lose_reply().finish()


@script
def a_commits_retry_lands_after_the_snapshot_was_forgotten_and_pruned(world):
    backup = world.backup("a", OLD).until(*COMMIT).lose_reply()
    world.forget(newest(world)).finish()
    world.prune().finish()
    require(not backup.finish().succeeded, "a snapshot that is pruned was reported as saved")
    world.backup("a", HALF).finish()


# 5. What was deleted comes back


@script(variants=[(False,), (True,)])
def a_deleted_pack_and_its_index_come_back_and_a_stalled_delete_lands(world, prune_again):
    backup = world.backup("a", OLD)
    pack = backup.until("put", "^data/").echo()
    index = backup.until("put", "^index/").echo()
    backup.finish()
    world.forget(newest(world)).finish()
    prune = world.prune().until("delete", "^data/")
    delete = prune.echo()
    prune.finish()
    index.land()
    if prune_again:
        world.prune().finish()
    pack.land()
    world.backup("clone", OLD).finish()
    delete.land()


@script
def a_stalled_shrink_brings_a_deleted_pack_back(world):
    forgotten(world)
    kept = world.saved("a", HALF)
    stalled = world.prune().until("put", "^data/")
    world.forget(kept).finish()
    prune = world.prune().until("delete", r"^data/.*\.1$")
    delete = prune.echo() if prune.call else None
    prune.finish()
    stalled.finish()
    world.backup("clone", OLD).finish()
    if delete:
        delete.land()


@script
def a_repair_rebuilds_the_index_while_a_plan_is_open(world):
    forgotten(world)
    world.saved("a", HALF)
    prune = world.prune().past(*PLAN)
    world.repair().finish()
    prune.finish()

"""Prunes that meet marks, other prunes, checkpoints, readers and crashes."""

from tests.simulation.audit import id_of, require
from tests.simulation.disks import BLOCKS
from tests.simulation.scripts.stage import (
    COMMIT,
    HALF,
    LESS,
    MARK,
    NEW,
    OLD,
    OTHER,
    PLAN,
    VERDICT,
    forgotten,
    script,
    sweep,
    with_work_for_a_prune,
)
from tests.simulation.world import HOUR

# 6. An undo or a pin meets a prune

_KEEPERS = [("undo",), ("pin",)]


@script(variants=[(*keeper, step) for keeper in _KEEPERS for step in (PLAN, VERDICT)])
def an_undo_or_pin_lands_just_before_the_plan_or_the_verdict(world, keeper, step):
    snapshot = forgotten(world)
    prune = world.prune().until(*step)
    kept = getattr(world, keeper)(snapshot).finish()
    prune.past(*VERDICT)
    world.backup("a", HALF).finish()
    prune.finish()
    require(kept.succeeded, "it was in time, and failed")
    require(world.backup("a", LESS).finish().succeeded, "the incremental failed")


@script(variants=_KEEPERS)
def an_undo_or_pin_comes_too_late(world, keeper):
    snapshot = forgotten(world)
    prune = world.prune().until(*VERDICT)
    late = getattr(world, keeper)(snapshot).past(*MARK)
    prune.step()
    late.finish()
    world.backup("a", HALF).finish()


@script(page_size=0)
def an_undos_look_misses_the_verdict_and_sees_the_prune_done(world):
    snapshot = forgotten(world)
    prune = world.prune().until(*VERDICT)
    undo = world.undo(snapshot).past(*MARK).past("list", "^prunes/")
    prune.finish()
    world.shows = lambda name: name.endswith("/done")
    undo.finish()


# 7. Marks race each other


@script
def a_forgets_put_lands_again_after_its_undo(world):
    snapshot = world.saved("a", OLD)
    forget = world.forget(snapshot).until(*MARK)
    echo = forget.echo()
    forget.finish()
    world.undo(snapshot).finish()
    echo.land()


@script(variants=[("forget", "pin"), ("pin", "forget")])
def a_forget_races_a_pin(world, slow, quick):
    snapshot = world.saved("a", OLD)
    overtaken = getattr(world, slow)(snapshot).until(*MARK)
    getattr(world, quick)(snapshot).finish()
    overtaken.finish()
    world.forget(snapshot).finish()


# 8. A prune stalls, or meets damage


@sweep("put|delete")
def a_prune_stalls_before_each_of_its_writes_and_wakes_two_prunes_later(world, stop):
    kept = with_work_for_a_prune(world)
    stalled = stop(world.prune(dead_after=0))
    world.prune(dead_after=0).finish()
    world.saved("a", LESS)
    world.forget(kept).finish()
    world.prune().finish()
    world.saved("clone", OLD)
    running = world.backup("b", OTHER).until(*COMMIT)
    stalled.finish()
    prune = world.prune().towards(*VERDICT)
    running.finish()
    prune.finish()


@script
def a_shrink_wakes_to_find_its_pack_gone(world):
    with_work_for_a_prune(world)
    stalled = world.prune(dead_after=0).past(*VERDICT).until("get", "^data/")
    world.prune(dead_after=0).finish()
    stalled.finish()


@script(variants=[(True,), (False,)])
def a_plan_or_a_verdict_meets_an_unreadable_map(world, is_planned):
    dropped = forgotten(world)
    before = world.names("meta/")
    backup = world.backup("a", HALF).until(*COMMIT)
    prune = world.prune(wait=True)
    if is_planned:
        prune.past(*PLAN)
    backup.finish()
    (name,) = set(world.names("meta/")).difference(before)
    sound = world.objects[name]
    world.rot(name)
    require(prune.finish().error, "the prune says nothing of the damage")
    world.objects[name], world.is_damaged = sound, False
    require(dropped in map(id_of, world.audit.counting()), "a snapshot was dropped")


# 9. Nodes and checkpoints


@script
def two_nodes_have_one_id_and_different_locations(world):
    first = world.backup("a", OLD).until("put", "^data/")
    world.saved("b", OLD)
    first.finish()
    world.prune().finish()


@script
def a_node_outlives_its_blocks_and_its_content_is_backed_up_again(world):
    world.forget(world.saved("a", OLD)).finish()
    world.forget(world.saved("a", HALF)).finish()
    world.saved("a", OLD | {0: 2, 128: 1})
    world.prune(max_unused=1000).finish()
    world.saved("a", HALF)
    world.saved("clone", OLD)


def _with_a_stale_checkpoint(world):
    world.saved("a", OLD)
    world.backup("a", NEW, checkpoint_every=0).past(*COMMIT).kill()
    world.elapsed += HOUR


@script
def a_resume_starts_while_a_plan_drops_its_checkpoint(world):
    _with_a_stale_checkpoint(world)
    prune = world.prune().past(*PLAN)
    world.backup("a", NEW).finish()
    prune.finish()


@sweep()
def a_resumes_checkpoint_is_pruned_before_each_of_its_calls(world, stop):
    _with_a_stale_checkpoint(world)
    resume = stop(world.backup("a", NEW | {1: 2}, checkpoint_every=0))
    world.prune().finish()
    resume.finish()


@sweep()
def a_prune_takes_what_a_clone_found_before_each_of_its_calls(world, stop):
    forgotten(world)
    clone = stop(world.backup("clone", OLD, checkpoint_every=0))
    world.prune().finish()
    require(clone.finish().succeeded, "a live backup lost its checkpoint")


# 10. Repairs and readers meet shrinks


def _shrinkable(world, times):
    """The first pack, whose first blob stays, and the snapshots. Each but the last frees a blob."""
    states = [OLD | dict.fromkeys(BLOCKS[1 : 1 + count], 1) for count in range(times + 1)]
    first = world.saved("a", states[0])
    (pack,) = world.names("data/")
    return pack, first, *(world.saved("a", state) for state in states[1:])


def _rot_and_notice(world, pack):
    world.rot(pack)
    world.verify().finish()


def _require_healed(world, repair, snapshot):
    require(repair.finish().succeeded, f"the repair fails: {repair.error}")
    require(world.restore(snapshot).finish().succeeded, "the repair has left damage")


@script(variants=[(False,), (True,)])
def a_repair_and_a_shrink_race_for_one_generation(world, repair_wins):
    pack, doomed, kept = _shrinkable(world, 1)
    world.forget(doomed).finish()
    prune = world.prune().until("put", "^data/")
    _rot_and_notice(world, pack)
    repair = world.repair().until("put", "^data/")
    if repair_wins:
        repair.step()
    prune.finish()
    if not repair_wins:  # a prune with a write-only key copies damage along
        world.rot(world.names(pack.removesuffix("0"))[-1])
    _require_healed(world, repair, kept)


@sweep(pattern="^data/.", page_size=0)
def a_repair_sleeps_through_two_shrinks_before_each_of_its_calls(world, stop):
    world.shows = lambda name: False
    pack, *doomed, kept = _shrinkable(world, 2)
    _rot_and_notice(world, pack)
    repair = stop(world.repair())
    world.repair().finish()  # or no prune would shrink the pack
    for snapshot in doomed:
        world.forget(snapshot).finish()
        world.prune().finish()
    _require_healed(world, repair, kept)


@sweep(page_size=0)
def a_reader_sleeps_through_two_shrinks_before_each_of_its_calls(world, stop):
    world.shows = lambda name: False
    steps = [OLD, HALF, LESS, LESS | {2: 1}]
    *doomed, kept = [world.saved("a", state) for state in steps]
    world.forget(doomed[0]).finish()
    world.prune().finish()
    reader = stop(world.restore(kept))
    for snapshot in doomed[1:]:
        world.forget(snapshot).finish()
        world.prune().finish()
    reader.finish()


@script
def a_snapshot_is_pruned_under_its_reader(world):
    snapshot = world.saved("a", OLD)
    readers = [each.until("get", "^data/") for each in (world.restore(snapshot), world.verify())]
    world.forget(snapshot).finish()
    world.prune().finish()
    for reader in readers:
        reader.finish()


# 11. Crashes, with paged and unordered listings


@sweep(page_size=3)
def a_prune_crashes_before_each_of_its_calls(world, stop):
    kept = with_work_for_a_prune(world)
    stop(world.prune(dead_after=0)).kill()
    world.prune(dead_after=0).finish()
    indexed = {row for name in world.names("index/") for row in world.audit.indexed(name)}
    needs = world.audit.needs(world.seen[kept][0]).items()
    blocks = {(pack, n) for pack, ordinals in needs if pack[0] == "data" for n in ordinals}
    require(blocks <= indexed, "live blocks have left the index")


@sweep(page_size=3)
def a_backup_crashes_before_each_of_its_calls(world, stop):
    forgotten(world)
    stop(world.backup("a", HALF | {256: 1}, checkpoint_every=0)).kill()
    world.prune().finish()
    world.saved("a", NEW)

"""Step 3: which snapshots stay, now that no backup from before the plan can add one."""

from blockhaul.engine.prune.losses import describe_lost, lost_between, refusal_of
from blockhaul.engine.prune.plan import mark_snapshots
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.marks import Mark, list_marks, read_marks
from blockhaul.repository.prunes import Live, Look, Plan, Verdict, look
from blockhaul.repository.reach import Reach, Used
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import SnapshotKey, read_snapshot, snapshot_keys, twins_among
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.pool import side_by_side


def judge(
    repo: Repo, planned: Look, reach: Reach | None, damage: DamageError | None
) -> tuple[Verdict, DamageError | None]:
    """`reach` is what the open plan marked, if this process made it.

    With damage, given or found, the verdict drops nothing. It goes on naming what is lost.
    """
    plan = planned.open_plan or Plan()
    marks = read_marks(repo, list_marks(repo))
    everything = list(snapshot_keys(repo))
    listed = [key for key in everything if key.number < planned.number]
    current = look(repo, planned)
    lost = lost_between(planned, marks, {key.id for key in everything}, current)
    keys = [key for key in listed if current.counts(key.id, key.number)]
    twins = twins_among(everything)  # what the plan saw of one, or a rule forgot, may be forged

    def goes(snapshot: str) -> bool:
        mark = marks.get(snapshot, Mark())
        is_forgotten = mark.state == "forgotten" and mark.time <= plan.forgotten_by
        is_given_up = snapshot in plan.checkpoints or (snapshot in plan.drop and is_forgotten)
        return is_given_up and snapshot not in twins

    if not (damage := damage or current.damage or refusal_of(describe_lost(lost))):
        reach = reach or _marked_by(repo, plan)
        stay = {key.id for key in keys if key.id in plan.marked}
        unmarked = [key for key in keys if key.id not in stay and not goes(key.id)]
        unmarked += [key for key in keys if key.id in stay and key.id in twins]
        try:
            mark_snapshots(repo, reach, unmarked, stay)
        except DamageError as error:
            damage = error
        else:
            revived = {
                pack: Live.of(used.ordinals, used.size)
                for pack, old in plan.packs.items()
                if (used := reach.packs[old.area].get(pack)) and used.ordinals != old.live.ordinals
            }
            transient = _transient(repo, plan, [key for key in keys if key.id in stay])
            return Verdict(frozenset(stay), revived, transient=transient), None
    named = frozenset(key.id for key in keys).union(lost)
    return Verdict(named, spares_packs=True, transient=_transient(repo, plan, keys)), damage


def _transient(repo: Repo, plan: Plan, keys: list[SnapshotKey]) -> frozenset[str]:
    """The checkpoints and fences, whose loss would be no damage."""

    def is_transient(key: SnapshotKey) -> bool:
        if key.id in plan.marked:
            return key.id in plan.transient
        try:
            return read_snapshot(repo, key) is None
        except DamageError:
            return False

    answers = side_by_side(repo.job, "snapshots", is_transient, keys)
    return frozenset(key.id for key, answer in zip(keys, answers, strict=True) if answer)


def _marked_by(repo: Repo, plan: Plan) -> Reach:
    reach = Reach(NodeReader(repo))
    for pack, planned in plan.packs.items():
        reach.packs[planned.area][pack] = Used(planned.live.ordinals, planned.live.size)
    return reach

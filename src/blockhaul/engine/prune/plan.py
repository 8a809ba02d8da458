"""Step 1: what would go, and what lives in the packs that would. Nothing is written here."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from blockhaul.engine.prune.losses import RefusalError, describe_lost, lost_between, refusal_of
from blockhaul.engine.prune.options import PruneOptions, cutoff
from blockhaul.repository.keyring import DATA, META, PackId
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.marks import list_marks, read_marks
from blockhaul.repository.packs import generations_in, most_table_size
from blockhaul.repository.prunes import Live, Look, Plan, PlannedPack, look
from blockhaul.repository.reach import Reach, Used
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import (
    Member,
    SnapshotKey,
    dated_keys,
    describe_twins,
    read_stored,
    twins_among,
)
from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import DamageError
from blockhaul.runtime.pool import Pool

MOST_PACKS = 500_000  # of one plan, which running backups read; the next prune takes the rest
_PRICE_OF_SHRINKING = MIB  # its requests, in bytes copied

_Generations = tuple[tuple[int, int, float], ...]  # the number, size and time of each


@dataclass(frozen=True)
class Draft:
    plan: Plan
    reach: Reach
    bytes_used: int
    bytes_unused: int  # that would remain
    snapshots_in_grace: int
    bytes_in_grace: int


def draft_plan(repo: Repo, earlier: Look, options: PruneOptions, now: float) -> Draft:
    """DamageError if a snapshot that stays, or its map, is lost or unreadable."""
    packs = {area: _list_packs(repo, area) for area in (META, DATA)}
    marks = read_marks(repo, list_marks(repo))
    listed = dict(dated_keys(repo))
    current = look(repo, earlier)
    lost = lost_between(earlier, marks, {key.id for key in listed}, current)
    if refusal := refusal_of(describe_lost(lost)):
        raise refusal
    keys = [key for key in listed if current.counts(key.id, key.number)]
    forgotten_by = cutoff(now, options.grace)
    forgotten = {id_: mark.time for id_, mark in marks.items() if mark.state == "forgotten"}
    for id_, twins in twins_among(listed).items():
        forgotten.pop(id_, None)
        repo.job.warn(f"{describe_twins(twins)}. Until then, a prune keeps them all")
    drop = {key.id for key in keys if key.id in forgotten and forgotten[key.id] <= forgotten_by}
    in_grace = [key for key in keys if key.id in forgotten and key.id not in drop]

    reach, marked = Reach(NodeReader(repo)), set[str]()
    checkpoints: list[SnapshotKey] = []
    mark_snapshots(repo, reach, [k for k in keys if k.id not in forgotten], marked, checkpoints)
    without_grace = reach.size
    _mark_forgotten(repo, reach, in_grace, marked)
    bytes_in_grace = reach.size - without_grace

    # A checkpoint serves until a later backup of its name commits, or its own is long dead.
    is_real = marked | drop | {key.id for key in checkpoints}
    newest = {key.tag: key for key in reversed(keys) if key.id in is_real}
    stale_by = cutoff(now, max(options.grace, options.silence))
    for key in checkpoints:
        if newest[key.tag] == key and listed[key] > stale_by:
            _mark_checkpoint(repo, reach, key, marked)
    spent = frozenset(key.id for key in checkpoints) - marked

    planned, unused = _choose_packs(repo, packs, reach, options.max_unused)
    kept = frozenset(key.id for key in checkpoints) - spent
    plan = Plan(frozenset(drop) | spent, planned, frozenset(marked), spent, forgotten_by, kept)
    return Draft(plan, reach, reach.size, unused, len(in_grace), bytes_in_grace)


def mark_snapshots(
    repo: Repo,
    reach: Reach,
    keys: list[SnapshotKey],
    marked: set[str],
    checkpoints: list[SnapshotKey] | None = None,
) -> None:
    """Fences are passed over. So are checkpoints, if there is a list to put them in."""
    damage: list[DamageError] = []  # raised in a pool, it would stop a job that has to go on

    def read(key: SnapshotKey) -> tuple[SnapshotKey, list[Member] | None]:
        try:
            found = read_stored(repo, key)
        except DamageError as error:
            damage.append(DamageError(f"snapshot {key.id} is unreadable: {error}"))
            return key, None
        if found and found.record.partial and checkpoints is not None:
            checkpoints.append(key)
            return key, None
        return key, found.record.members if found else None

    def members(pool: Pool) -> Iterator[Member]:
        for key, found in pool.map(read, keys):
            if found is not None:
                marked.add(key.id)
                yield from found

    with Pool(repo.job, repo.job.budget.fetchers, "snapshots") as pool:
        try:
            reach.mark(members(pool))
        except DamageError as error:
            damage.append(error)
    if damage:
        raise damage[0]


def _mark_forgotten(repo: Repo, reach: Reach, keys: list[SnapshotKey], marked: set[str]) -> None:
    """A verify passes these over, so only this can say which of them is damaged."""
    try:
        mark_snapshots(repo, reach, keys, marked)
    except DamageError:
        afresh = Reach(NodeReader(repo))  # the other has nodes that it never descended into
        for key in keys:
            try:
                mark_snapshots(repo, afresh, [key], set())
            except DamageError as error:
                raise RefusalError(
                    f"snapshot {key.id} is damaged ({error}), so the prune deletes no data. It is "
                    "forgotten already, and only its grace period keeps it: `blockhaul prune "
                    "--grace 0` removes it, and all else that is forgotten"
                ) from None
        raise


def _mark_checkpoint(repo: Repo, reach: Reach, key: SnapshotKey, marked: set[str]) -> None:
    """No user can forget a checkpoint, so one that is unreadable goes."""
    try:
        mark_snapshots(repo, reach.beyond(), [key], set())
    except DamageError:
        return
    mark_snapshots(repo, reach, [key], marked)


def _list_packs(repo: Repo, area: str) -> dict[PackId, _Generations]:
    packs: dict[PackId, _Generations] = {}
    for pack, (number, _, size, time) in generations_in(repo.store.list(f"{area}/")):
        others = (each for each in packs.get(pack, ()) if each[0] != number)  # if listed twice
        packs[pack] = tuple(sorted([*others, (number, size, time)]))
    return packs


def _choose_packs(
    repo: Repo, packs: Mapping[str, Mapping[PackId, _Generations]], reach: Reach, max_unused: float
) -> tuple[dict[PackId, PlannedPack], int]:
    """The packs to delete or shrink, and the unused bytes that will be left."""
    planned: dict[PackId, PlannedPack] = {}
    wasteful: list[tuple[float, int, str, PackId]] = []
    unused = left_cold = 0

    def add(area: str, pack: PackId, *, shrink: bool = False) -> bool:
        if len(planned) == MOST_PACKS and pack not in planned:
            repo.job.warn(f"one prune takes on {MOST_PACKS:,} packs; run it again for the rest")
            return False
        numbers, sizes, times = zip(*packs[area][pack], strict=True)
        used = reach.packs[area].get(pack) or Used()
        live = Live.of(used.ordinals, used.size)
        planned[pack] = PlannedPack(area, list(numbers), list(sizes), times[-1], live, shrink)
        return True

    for area, listed in packs.items():
        for pack, generations in listed.items():
            used = reach.packs[area].get(pack)
            if used is None and any(pack in others for others in reach.packs.values()):
                continue  # forged. To plan it would take the real one's locks and index entries
            if used is None or len(generations) > 1:
                add(area, pack)
            if used and (waste := waste_of(generations[-1][1], used.ordinals, used.size)):
                if area == DATA and repo.is_cold:
                    left_cold += waste
                    continue
                unused += waste
                wasteful.append((waste / (used.size + _PRICE_OF_SHRINKING), waste, area, pack))
    allowed = reach.size * max_unused / 100
    for _, waste, area, pack in sorted(wasteful, reverse=True):
        if unused <= allowed or not add(area, pack, shrink=True):
            break
        unused -= waste
    return planned, unused + left_cold


def waste_of(pack_size: int, ordinals: int, live_size: int) -> int:
    """What shrinking would free at the least. It takes no look at the pack."""
    return max(0, pack_size - live_size - most_table_size(ordinals))

"""Finding what is damaged in some snapshots. What a prune rightly took meanwhile is no damage."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

from blockhaul.engine.damage import DamageTracer
from blockhaul.engine.keys import list_keys
from blockhaul.engine.runs import cut
from blockhaul.engine.thaw import Thawing, thaw
from blockhaul.engine.verify_packs import Needs, Share, check_listed, check_packs
from blockhaul.repository.checks import Damage
from blockhaul.repository.index_files import IndexFile, list_index
from blockhaul.repository.keyring import DATA, META, PackId
from blockhaul.repository.keys import KEYS
from blockhaul.repository.map_reader import NodeReader
from blockhaul.repository.prunes import look
from blockhaul.repository.repo import Repo
from blockhaul.repository.snapshots import STREAM, TREE, Member, StoredSnapshot
from blockhaul.runtime.errors import DamageError, ObjectMissingError
from blockhaul.runtime.pool import side_by_side
from blockhaul.volumes.base import Extent

MAX_PROBLEMS = 1000
_MOST_PATHS = 10_000
_INDEX_PAGES_AT_ONCE = 32


@dataclass(frozen=True)
class Affected:
    """Ranges or paths of a member. Of a snapshot that is itself unreadable, only the id."""

    snapshot: str
    name: str | None
    member: str | None
    extents: tuple[Extent, ...]
    """Of a volume or a stream."""
    paths: tuple[str, ...] = ()
    """Of a tree: the first 10,000."""
    more_paths: int = 0
    """How many are left out of `paths`."""


def affected_paths(snapshot: StoredSnapshot, member: Member, paths: Iterator[str]) -> Affected:
    named, more = tuple(islice(paths, _MOST_PATHS)), sum(1 for _ in paths)
    return Affected(snapshot.key.id, snapshot.record.name, member.name, (), named, more)


class Survey:
    """What one pass over some snapshots found."""

    def __init__(self, repo: Repo, snapshots: Sequence[StoredSnapshot]) -> None:
        self._repo = repo
        self._lock = threading.Lock()
        self.snapshots = snapshots
        self.problems: set[str] = set()
        self.bad = Damage()
        self.read: set[PackId] = set()
        self.nodes = NodeReader(repo, lambda ref, why: self._note(ref.pack, 1 << ref.ordinal, why))
        self.needs = Needs(self.nodes)
        self.needs.mark(member for each in snapshots for member in each.record.members)

    @property
    def packs(self) -> int:
        return sum(map(len, self.needs.packs.values()))

    def suspects(self, area: str, known: Damage) -> dict[PackId, int]:
        """The needed blobs that `known` calls bad."""
        used = self.needs.packs[area]
        bad = known.by_pack()
        return {p: bits for p in bad if p in used and (bits := bad[p] & used[p].ordinals)}

    def check(
        self, area: str, packs: set[PackId], share: set[PackId], known: Damage, thawing: Thawing
    ) -> None:
        """Check `packs`, and read those of `share` back."""
        repo, is_cold = self._repo, area == DATA and self._repo.is_cold
        # A check that reads less than an earlier one must not pass for a clean bill of health.
        # Suspects may have been put back since. Needed nodes are read in any case.
        suspects = self.suspects(area, known) if area == DATA else {}
        to_read = share & packs
        if not repo.keyring.write_only and (share or not is_cold):
            to_read |= suspects.keys() & packs
        for pack in suspects.keys() & packs - to_read:
            advice = "use a full key" if repo.keyring.write_only else "--read-data reads it again"
            self._note(pack, suspects[pack], f"damage was found earlier in the data; {advice}")
        if is_cold:
            list_all = len(self.snapshots) > 1 and 2 * len(packs) > len(self.needs.packs[DATA])
            to_read -= check_listed(repo, self.needs, packs, known, self._note, list_all=list_all)
            packs = to_read
            if to_read:
                thaw(repo, to_read, thawing)
        check_packs(repo, area, self.needs, packs, to_read, known, self._note)
        self.read |= to_read

    def _note(self, pack: PackId, ordinals: int, problem: DamageError | str) -> None:
        with self._lock:
            self.bad.add(pack, ordinals)
            if len(self.problems) < MAX_PROBLEMS:
                self.problems.add(str(problem))


def survey(
    repo: Repo,
    snapshots: Sequence[StoredSnapshot],
    known: Damage,
    share: Share | None = None,
    thawing: Thawing | None = None,
) -> Survey:
    """Snapshots that were pruned meanwhile may be left out of the result's."""
    found, thawing = Survey(repo, snapshots), thawing or Thawing()
    for area, used in found.needs.packs.items():
        found.check(area, set(used), share.choose(used) if share else set(), known, thawing)
    while found.bad:
        now = look(repo)  # a prune records its verdict before it deletes
        staying = [each for each in found.snapshots if now.counts(each.key.id, each.key.number)]
        if len(staying) == len(found.snapshots):
            break
        # Only what failed is checked again, or hourly prunes would keep a long verify from ending.
        earlier, found = found, Survey(repo, staying)
        for area in (META, DATA):
            packs = set(found.needs.packs[area])
            found.check(area, packs & set(earlier.bad.by_pack()), earlier.read, known, thawing)
            found.read |= earlier.read & packs
    return found


def affected(repo: Repo, snapshots: Iterable[StoredSnapshot], bad: Damage) -> Iterator[Affected]:
    tracer = DamageTracer(repo, bad)
    for snapshot in snapshots if bad else ():
        for member in snapshot.record.members:
            if member.kind == TREE:
                labels = groupby(loss.label for loss in tracer.losses(member))
                if (found := affected_paths(snapshot, member, (each for each, _ in labels))).paths:
                    yield found
            # An empty stream has no range, and still a listing to lose.
            elif (extents := tuple(tracer.extents(member))) or (
                member.kind == STREAM and any(tracer.trace(member))
            ):
                yield Affected(snapshot.key.id, snapshot.record.name, member.name, extents)


def key_problems(repo: Repo) -> list[str]:
    return [
        f"{KEYS}{key.id} is damaged; add a key in its place, and remove it"
        for key in list_keys(repo)
        if key.kind == "damaged"
    ]


def damaged_index_files(repo: Repo, *, read: bool) -> list[str]:
    def check(listed: tuple[IndexFile, int]) -> str | None:
        file, size = listed
        try:
            with contextlib.suppress(ObjectMissingError):  # a prune merged it
                for pages in _page_runs(file.hint_pages if read else 0):
                    file.read_hints(repo, pages)
                for pages in _page_runs(file.table_pages if read else 0):
                    list(file.read_tables(repo, pages))
        except DamageError:
            return file.name
        return None if size == file.size else file.name

    return list(filter(None, side_by_side(repo.job, "index", check, list_index(repo))))


def _page_runs(count: int) -> Iterator[range]:
    return cut([range(count)], _INDEX_PAGES_AT_ONCE)

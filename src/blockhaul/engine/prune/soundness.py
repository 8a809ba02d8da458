"""Whether a pack's older generations may go. One of them may hold the only good copy of a blob."""

import functools
import threading

from blockhaul.engine.prune.holds import DAMAGED, UNSETTLED
from blockhaul.engine.verify_packs import BlobChecker
from blockhaul.repository.blobs import Ref
from blockhaul.repository.block_reader import block_spans
from blockhaul.repository.checks import ALL, Damage, bits_of, read_damage, record_damage
from blockhaul.repository.keyring import DATA, META, PackId
from blockhaul.repository.packs import pack_name
from blockhaul.repository.prunes import look
from blockhaul.repository.repo import Repo
from blockhaul.repository.reserve import with_room
from blockhaul.runtime.errors import DamageError, StoreError


class Soundness:
    """For one prune, and safe to call from many threads. `live` has a bit for each live blob."""

    def __init__(self, repo: Repo, number: int) -> None:
        self._repo = repo
        self._number = number
        self._unreadable: list[DamageError] = []
        self._known = read_damage(repo, self._unreadable.append)
        self._found = Damage()
        self._lock = threading.Lock()
        self._checker = functools.cache(functools.partial(BlobChecker, repo))
        self.damaged: set[str] = set()  # the names of packs, without a generation

    def can_check(self, area: str) -> bool:
        return area == META or not (self._repo.keyring.write_only or self._repo.is_cold)

    def is_on_record(self, area: str, pack: PackId, live: int) -> bool:
        """A record that is unreadable may name any pack."""
        if self._known.of(pack) & live or (self._unreadable and not self.can_check(area)):
            self._note(area, pack, 0)
            return True
        return False

    def objection(self, area: str, pack: PackId, live: int, successor: int) -> str | None:
        """The reason, if any, to keep the generations before `successor`."""
        if self.is_on_record(area, pack, live):
            return DAMAGED
        if area == DATA and self._repo.is_cold:
            return None
        try:
            newest, bad = self._examine(area, pack, live)
        except DamageError:
            newest, bad = successor, ALL
        if not bad:
            return None if newest >= successor else UNSETTLED
        if look(self._repo).verdict_number > self._number:  # less may live by now
            return UNSETTLED
        self._note(area, pack, bad)
        return DAMAGED

    def record(self) -> None:
        """Keep later backups off what was found."""
        repo = self._repo
        try:
            if self._found:
                with_room(repo, lambda: record_damage(repo, self._found))
        except StoreError as error:
            repo.job.warn(f"the damage is not recorded, so backups may still build on it: {error}")

    def _examine(self, area: str, pack: PackId, live: int) -> tuple[int, int]:
        """The newest generation's number, and the live blobs that it lacks or has wrong."""
        with self._lock:
            checker = self._checker(area)
        name, table = checker.packs.newest_layout(pack)
        held = (entry for entry in table.values() if live >> entry.ordinal & 1)
        refs = [e.ref(pack) for e in held]
        failed: dict[Ref, DamageError] = {}
        for span in block_spans(refs) if self.can_check(area) else ():
            checker.packs.fetch(span, checker.check, failed.__setitem__)
        bad = live & ~bits_of(table) | bits_of(ref.ordinal for ref in failed)
        return int(name.rpartition(".")[2]), bad

    def _note(self, area: str, pack: PackId, bad: int) -> None:
        with self._lock:
            self._found.add(pack, bad)
            self.damaged.add(pack_name(area, pack).removesuffix(".0"))

"""What must be true of the stored objects, read with no code of blockhaul's."""

import re

from tests.format.reader import ENTRY, HINT, SEAL_OVERHEAD, Reader, ReadError, unpack
from tests.simulation.disks import trimmed
from tests.simulation.machine import ViolationError

_ALWAYS = ("config", "keys/", "prunes/", "reserve/", "checks/")


def require(condition, message):
    if not condition:
        raise ViolationError(message)


def id_of(snapshot_name):
    return snapshot_name[-32:]


def number_of(name):
    """The prune number in the name of a snapshot, a lease, an index file or a prune's record."""
    area, second, *rest = name.split("/")
    if area == "snapshots":
        return int(rest[0].split("-")[1])
    return 9_999_999_999 - int(second) if area == "prunes" else int(second)


def place_of(pack_name):
    """The area and the id of a pack, and the generation."""
    stem, generation = pack_name.split(".")
    return (pack_name[:4], bytes.fromhex(stem[-64:])), int(generation)


class Audit(Reader):
    """Follows a store's objects. `on_put` and `on_delete` must hear of each change."""

    def __init__(self, objects, key_file):
        self.objects = objects
        super().__init__(".", key_file=key_file)
        self.planned = self.judged = 0
        self.stay = set()
        self.records = {}  # of the snapshots and checkpoints that exist, by object name
        self.tables = {}  # for each pack, the ordinals in each generation
        self._needs = {}
        self._blobs = {}
        self._keys = {}

    def names(self, area, pattern):
        found = (name for name in self.objects if name.startswith(area))
        return sorted(name for name in found if re.fullmatch(f"{area}/{pattern}", name))

    def get(self, name, offset=0, length=-1):
        if name not in self.objects:
            raise FileNotFoundError(name)
        return self.objects[name][offset : None if length < 0 else offset + length]

    def table(self, name):
        data = self.get(name)
        return unpack(self.unseal(data[-4 - int.from_bytes(data[-4:]) : -4], name))

    def pack_key(self, area, pack):
        if pack not in self._keys:
            self._keys[pack] = super().pack_key(area, pack)
        return self._keys[pack]

    def blob(self, area, reference):
        """Read once. After that, the tables say whether it is still there."""
        if (place := (area, *reference[1:3])) not in self._blobs:
            self._blobs[place] = super().blob(area, reference)
        return self._blobs[place]

    def on_put(self, name):
        self.records.pop(name, None)
        if name.startswith(("data/", "meta/")):
            pack, generation = place_of(name)
            self.tables.setdefault(pack, {})[generation] = {row[0] for row in self.table(name)}
        elif name.startswith("snapshots/"):
            if (record := self.record(name))["type"] == "snapshot":
                self.records[name] = record
        elif name.endswith("/plan"):
            self.planned = number_of(name)
        elif name.endswith("/verdict"):
            self.judged, self.stay = number_of(name), set(self.record(name)["stay"])

    def on_delete(self, name):
        self.records.pop(name, None)
        if name.startswith(("data/", "meta/")):
            pack, generation = place_of(name)
            del self.tables[pack][generation]

    def counts(self, name):
        return number_of(name) >= self.judged or id_of(name) in self.stay

    def counting(self):
        return {name: record for name, record in self.records.items() if self.counts(name)}

    def needs(self, name):
        """The ordinals that a snapshot refers to, by pack."""

        def descend(area, reference):
            needs.setdefault((area, reference[1]), set()).add(reference[2])
            if area == "meta":
                level, children = unpack(self.blob(area, reference))
                for child in children.values():
                    descend("data" if level == 1 else "meta", child)

        if (needs := self._needs.get(name)) is None:
            needs = self._needs[name] = {}
            try:
                for member in self.records[name]["members"]:
                    if member["top"]:
                        descend("meta", member["top"])
            except ReadError as error:
                raise ViolationError(f"{name} counts, and its map is lost: {error}") from None
        return needs

    def require_whole(self, name, only_pack=None):
        needs = self.needs(name)
        for pack in [only_pack] if only_pack else needs:
            generations = self.tables.get(pack) or {0: set()}
            lost = needs.get(pack, set()) - generations[max(generations)]
            require(not lost, f"{name} counts, and {pack[0]}/{pack[1].hex()} lacks blobs {lost}")

    def pages(self, name):
        """Of each member, as `SparseVolume` holds them."""
        try:
            return [
                {at // each["block_size"]: trimmed(block) for at, block in self.blocks(each)}
                for each in self.records[name]["members"]
            ]
        except ReadError as error:
            raise ViolationError(f"{name} does not read: {error}") from None

    def indexed(self, name):
        """The packs and ordinals in an index file of one page."""
        start = SEAL_OVERHEAD + HINT.size * int(name.split("-")[1])
        rows = ENTRY.iter_unpack(self.unseal(self.get(name, start), f"{name}#table0")[16:])
        return [(("data", pack), ordinal) for _, pack, ordinal, *_ in rows]

    def garbage(self):
        """All but the live blobs and their records, as sentences."""
        kept = {name for name, record in self.counting().items() if not record["partial"]}
        ids, live = {id_of(name) for name in kept}, {}
        for name in kept:
            for pack, ordinals in self.needs(name).items():
                live.setdefault(pack, set()).update(ordinals)
        for name in self.objects:
            if name.startswith(("data/", "meta/")):
                pack, generation = place_of(name)
                if self.tables[pack] != {generation: live.get(pack)}:
                    yield f"{name} has dead blobs, or is one of several generations"
            elif name.startswith("index/"):
                is_dead = any(n not in live.get(pack, ()) for pack, n in self.indexed(name))
                if is_dead or number_of(name) != self.planned:
                    yield f"{name} names dead blobs, or is of an earlier prune"
            elif name.startswith("marks/"):
                if name.split("/")[1] not in ids:
                    yield f"{name} marks no snapshot"
            elif not (name in kept or name.startswith(_ALWAYS)):
                yield f"{name} is left over"

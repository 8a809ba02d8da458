"""What a prune would leave in a repository, written by hand."""

from blockhaul.repository.packs import Generation, TableEntry, encode_table, read_table
from blockhaul.repository.prunes import Live, Plan, PlannedPack, Verdict, record_name
from blockhaul.repository.snapshots import Fence


def pack_id(name):
    return bytes.fromhex(name.rpartition("/")[2].partition(".")[0])


class HandPrune:
    def __init__(self, rig):
        self._memory = rig.memory
        self._repo = rig.inside()

    def plan(self, number, drop=(), packs=()):
        planned = {
            pack_id(name): PlannedPack(name[:4], [0], [0], 0, Live(), False) for name in packs
        }
        plan = Plan(frozenset(each.id for each in drop), planned)
        self._repo.write_record(record_name(number, "plan"), plan)

    def verdict(self, number, stay=()):
        verdict = Verdict(frozenset(each.id for each in stay))
        self._repo.write_record(record_name(number, "verdict"), verdict)

    def done(self, number):
        self._repo.write_record(record_name(number, "done"), {})

    def whole(self, number, stay=(), drop=(), packs=()):
        self.plan(number, drop, packs)
        self.verdict(number, stay)
        self.sweep(drop, packs)
        self.done(number)

    def sweep(self, drop=(), packs=()):
        for name in self._memory.names("snapshots/"):
            if name.endswith(tuple(each.id for each in drop)):
                self._memory.delete(name)
        for name in packs:
            self._memory.delete(name)

    def fence(self, lease):
        """Returns the name of the fence."""
        name = self._repo.read_record(lease, dict)["snapshot"]
        assert self._repo.claim(name, Fence())
        return name

    def shrink(self, name, dead=()):
        """Copy all but the `dead` ordinals to the next generation. Returns its name."""
        stem, _, number = name.rpartition(".")
        old, new_name = self._memory.objects[name], f"{stem}.{int(number) + 1}"
        blobs, entries = b"", []
        for entry in read_table(self._repo, Generation(int(number), name, len(old))):
            if entry.ordinal not in dead:
                moved = TableEntry(entry.ordinal, entry.kind, entry.id, len(blobs), entry.length)
                entries.append(moved)
                blobs += old[entry.offset :][: entry.length]
        self._memory.put(new_name, blobs + encode_table(self._repo.sealer, new_name, entries))
        self._memory.delete(name)
        return new_name

"""Commands as processes on one simulated repository, and the promises that their results make."""

import contextlib
import functools
import random
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from blockhaul import (
    Budget,
    DamageError,
    KeyFile,
    NoSnapshotError,
    Repository,
    StoreError,
)
from blockhaul.repository import pack_writer
from tests.simulation.audit import Audit, id_of, number_of, place_of, require
from tests.simulation.disks import SIZE, Disks, Target, donor, pages_of
from tests.simulation.machine import Client, Machine, Process
from tests.simulation.patches import deterministic
from tests.support.volumes import PAGE

HOUR = 3600.0
_REFUSALS = {
    "backup": ("took this backup for dead", "dropped this backup's checkpoint", "got in the way"),
    "prune": ("got in the way",),
    "forget": ("is pinned",),
}


@functools.cache
def _origin():
    """An empty repository: the handle that all processes use, its objects and its key."""
    folder = tempfile.TemporaryDirectory()
    key, client = Path(folder.name, "key"), Client()
    key.write_text("5e" * 32)
    machine = Machine(0, {}, 100, in_order=True)
    create = functools.partial(Repository.create, client, KeyFile(key), block_size=PAGE)
    with deterministic("origin"):
        repository = Process(machine, "init", create).start().finish().result
    objects = {name: b"" if "reserve" in name else data for name, data in machine.objects.items()}
    return repository, client, objects, key, folder


@contextlib.contextmanager
def simulated(seed=0, *, page_size=100, in_order=False, pack_blobs=100):
    world = World(seed, page_size, in_order)
    with deterministic(seed, [(pack_writer, "_MOST_BLOBS", pack_blobs)]):
        try:
            yield world
        except Exception as error:
            error.add_note(f"seed {seed}")
            error.trace = world.trace
            raise
        finally:
            while world.running:
                world.running[0].kill()


class World(Machine):
    """Each command returns its process, which waits before its first store call.

    Every change to the store and every result is held against the invariants at once.
    """

    def __init__(self, seed, page_size, in_order):
        self.repository, client, objects, key, _ = _origin()
        super().__init__(seed, objects, page_size, in_order)
        client.lists_in_order = in_order
        self.audit = Audit(self.objects, key)
        self.reached = Counter()
        self.client_skew = 0.0  # of the processes that start from now on
        self.is_damaged = False  # on purpose, so commands may say so
        self.seen = {}  # the object name of every snapshot that ever landed, by id
        self.history = []  # of the volumes
        self._backups = {}  # by label, which is also their snapshot's tag
        self._commands = defaultdict(list)  # by the id of the snapshot that they are about
        self._deleted = set()
        self._probes = {}
        self._started = 0
        self.prune_records = 0

    def reach(self, event, count=1):
        if count:
            self.reached[event] += count

    # Commands

    def backup(self, name, *states, tracks=True, **options):
        def work():
            source = Disks(name, states, self.history, tracks=tracks)
            return self.repository.backup(source, tags=process.label, budget=_budget(), **options)

        process = self._process("backup", work)
        process.pages, process.checkpoint = [pages_of(state) for state in states], None
        self._backups[process.label] = process
        return process.start()

    def saved(self, name, *states, **options):
        """The id of a backup that nothing disturbs."""
        return self.backup(name, *states, **options).finish().result.snapshot.id

    def prune(self, **options):
        options = {"grace": 0, "max_unused": 0, "budget": _budget()} | options
        return self._process("prune", lambda: self.repository.prune(**options)).start()

    def forget(self, snapshot):
        return self._marking("forget", self.repository.forget, snapshot)

    def undo(self, snapshot):
        return self._marking("undo", self.repository.undo_forget, snapshot)

    def pin(self, snapshot):
        return self._marking("pin", self.repository.pin, snapshot)

    def unpin(self, snapshot):
        return self._marking("unpin", self.repository.unpin, snapshot)

    def restore(self, snapshot):
        def work():
            targets = [Target(SIZE) for _ in self._pages(snapshot)]
            for number, target in enumerate(targets):
                options = {"member": f"disk{number}", "overwrite": True, "budget": _budget()}
                self.repository.restore(snapshot, target, **options)
            return [target.content()[1] for target in targets]

        return self._process("restore", work, snapshot).start()

    def snapshots(self):
        return self._process("snapshots", self.repository.snapshots).start()

    def verify(self):
        work = functools.partial(self.repository.verify, read_data=True, budget=_budget())
        return self._process("verify", work).start()

    def repair(self):
        work = functools.partial(self.repository.repair, sources=donor(), budget=_budget())
        return self._process("repair", work).start()

    def rot(self, name):
        """Flip a bit in the first blob of a pack."""
        data, self.is_damaged = self.objects[name], True
        self.objects[name] = data[:20] + bytes([data[20] ^ random.randint(1, 255)]) + data[21:]
        self.trace.append(("rot", "flip", name, ""))

    def _marking(self, kind, method, snapshot):
        process = self._process(kind, lambda: method(snapshot), snapshot)
        self._commands[snapshot].append(process)
        return process.start()

    def _process(self, kind, work, snapshot=None):
        self._started += 1
        process = Process(self, f"{kind}{self._started}", work, skew=self.client_skew)
        process.kind, process.snapshot, process.plans = kind, snapshot, set()
        process.owed = {each for each in self.seen if self.is_owed(each)}
        process.may_list = set(map(id_of, self.audit.counting()))
        process.lost_its_probe = False
        return process

    def _pages(self, snapshot):
        return self.seen[snapshot][1].pages

    # Promises

    def is_owed(self, snapshot):
        """Whether some command has promised it, and no forget can have come after that."""
        by_kind = defaultdict(list)
        for process in self._commands[snapshot]:
            by_kind[process.kind].append(process)
        keepers = [each for each in by_kind["pin"] + by_kind["undo"] if each.succeeded]
        for keeper in keepers:
            rivals = [by_kind["forget"], *[by_kind["unpin"]] * (keeper.kind == "pin")]
            if any(all(each.is_over_before(keeper) for each in some) for some in rivals):
                return True
        return self.seen[snapshot][1].succeeded and not by_kind["forget"]

    def _must_go(self, snapshot):
        commands = self._commands[snapshot]
        keepers = [each for each in commands if each.kind in ("pin", "undo")]
        forgets = (each for each in commands if each.kind == "forget" and each.succeeded)
        return any(all(keeper.is_over_before(each) for keeper in keepers) for each in forgets)

    def _require_owed(self):
        for snapshot, (name, _) in self.seen.items():
            if not (name in self.audit.records and self.audit.counts(name)):
                require(not self.is_owed(snapshot), f"{name} was promised, and is lost")

    def changed(self, process, verb, name):
        audit = self.audit
        (audit.on_put if verb == "put" else audit.on_delete)(name)
        if name.startswith(("data/", "meta/")):
            if verb == "delete" or not name.endswith(".0"):
                for snapshot in audit.counting():
                    audit.require_whole(snapshot, place_of(name)[0])
        elif name in audit.records:
            self._on_snapshot(process, name)
        elif name.startswith("snapshots/"):
            self._require_owed()
        elif name.startswith("checks/damage/") and verb == "put":
            require(self.is_damaged, f"{process.label} records false damage")
        elif name.endswith("/verdict"):
            self._require_owed()
            for snapshot in audit.counting():
                audit.require_whole(snapshot)
        if verb == "delete":
            self._deleted.add(name)
        if name.startswith("probes/"):
            owner = self._probes.setdefault(name, process)
            owner.lost_its_probe |= owner is not process
        self.prune_records += name.startswith("prunes/")
        self._note(process, verb, name)

    def _on_snapshot(self, process, name):
        audit, record = self.audit, self.audit.records[name]
        if not record["partial"]:
            self.seen[id_of(name)] = name, self._backups[record["tags"][0]]
        if audit.counts(name):
            audit.require_whole(name)
            for each in self.running:
                (each.owner or each).may_list.add(id_of(name))
            if not (record["partial"] or self.is_damaged):
                require(audit.pages(name) == self._pages(id_of(name)), f"{name} has wrong bytes")

    def ended(self, process):
        kind, result, error = process.kind, process.result, process.error
        self.trace.append((process.label, "ends", "", str(error or "")))
        self._require_owed()
        still_owed = {each for each in process.owed if self._was_always_owed(each, process)}
        if isinstance(error, DamageError):
            require(self.is_damaged, f"{process.label} reports false damage: {error}")
        elif isinstance(error, NoSnapshotError):
            require(process.snapshot not in still_owed, f"{process.label} fails: {error}")
            self.reach("undo or pin too late", "too late" in str(error))
            self.reach("snapshot pruned under a reader", "while it was read" in str(error))
        elif error and process.lost_its_probe:
            pass  # another prune took a probe that was an hour old for abandoned
        elif isinstance(error, StoreError):
            require("gave up after" in str(error), f"{process.label} fails: {error}")
            self.reach("retries given up")
        elif error:
            reasons = [each for each in _REFUSALS.get(kind, ()) if each in str(error)]
            require(reasons, f"{process.label} fails: {error}")
            made = (self.seen.get(id_of(name)) for name in self.audit.counting())
            require(all(each[1] is not process for each in made if each), f"untrue: {error}")
            self.reach(f"refusal: {reasons[0]}")
        elif kind == "backup":
            require(result.snapshot.id in self.seen, f"{process.label} made no snapshot")
        elif kind == "restore":
            require(result == self._pages(process.snapshot), f"{process.label} has wrong bytes")
        elif kind == "snapshots":
            listed = {each.id for each in result}
            require(still_owed <= listed <= process.may_list, f"{process.label} lists wrongly")
        elif kind in ("verify", "repair"):
            require(result.ok or self.is_damaged, f"{process.label} finds false damage: {result}")
        if process.succeeded:
            alarms = [each for each in getattr(result, "warnings", ()) if "`blockhaul " in each]
            require(self.is_damaged or not alarms, f"{process.label} warns: {alarms}")
            self._note_success(kind, result)

    def _was_always_owed(self, snapshot, process):
        """It was at the start of the process."""
        later = (each for each in self._commands[snapshot] if each.began >= process.began)
        return not any(each.kind in ("forget", "unpin") for each in later)

    def settle(self):
        """Let everything end and land. Then two prunes must leave all that is owed, and no more."""
        for process in list(self.running):
            if not process.owner:
                self.elapsed += HOUR
                process.finish()
        while self.late:
            self.late[0].land()
        self.elapsed += max(self.times.values()) - self.store_time + 2 * HOUR
        if self.is_damaged:
            self.verify().finish()
            require(self.repair().finish().result.ok, "a repair with every block at hand fails")
            self.is_damaged = False
        garbage = self._last_prune() and self._last_prune()
        require(not garbage, garbage)
        listed = {each.id for each in self.snapshots().finish().result}
        require(listed == set(map(id_of, self.audit.counting())), "a forgotten snapshot is left")
        for snapshot in sorted(listed):
            require(not self._must_go(snapshot), f"{snapshot} was forgotten, and is back")
            require(self.restore(snapshot).finish().succeeded, f"{snapshot} does not restore")
        return listed

    def _last_prune(self):
        last = self.prune(dead_after=0).finish()
        require(last.succeeded, f"the last prune fails: {last.error}")
        return next(self.audit.garbage(), None)

    # What was reached

    def _note(self, process, verb, name):
        audit, area, reach = self.audit, name.partition("/")[0], self.reach
        kind, is_late = (process.owner or process).kind, self.trace[-1][3] == "late"
        if verb == "delete":
            reach("delete landed late", is_late and area != "probes")
            reach("pack deleted", area in ("data", "meta"))
            return
        if area != "probes":
            reach("write by a prune two prunes on", self._is_far_behind(process))
        if area in ("data", "meta"):
            reach("deleted pack came back", name in self._deleted)
            reach("pack shrunk", kind == "prune" and not name.endswith(".0"))
            reach("pack healed", kind == "repair")
        elif area == "leases" and process.owner:
            reach("beat")
        elif area == "leases":
            if process.checkpoint and number_of(process.checkpoint) < number_of(name):
                reach("handover to a new prune number")
        elif area == "snapshots" and name not in audit.records:
            reach("backup fenced itself" if kind == "backup" else "backup fenced by a prune")
        elif area == "snapshots":
            reach("commit that does not count", not audit.counts(name))
            reach("pruned snapshot came back", name in self._deleted and is_late)
            if audit.records[name]["partial"]:
                process.checkpoint = name
                reach("checkpoint")
        elif name.endswith("/plan"):
            process.plans.add(number_of(name))
        elif name.endswith("/verdict"):
            plan, verdict = audit.record(name.replace("verdict", "plan")), audit.record(name)
            reach("pack revived by a verdict", len(verdict["revived"]))
            reach("drop overruled by a verdict", len(audit.stay.intersection(plan["drop"])))
            reach("snapshot dropped", len({*plan["drop"]} - {*plan["checkpoints"]} - audit.stay))
            reach("verdict by another prune", kind == "prune" and audit.judged not in process.plans)
            reach("verdict by an undo or a pin", kind in ("undo", "pin"))

    def _is_far_behind(self, process):
        return not process.owner and process.plans and self.audit.planned >= max(process.plans) + 2

    def _note_success(self, kind, result):
        self.reach(f"{kind} succeeded")
        if kind == "backup":
            self.reach("tracked incremental", "used" in result.tracking.values())
            self.reach("resume", result.resumed)
        elif kind == "prune":
            self.reach("prune left waiting", bool(result.waiting_for))
            self.reach("snapshot left in grace", bool(result.snapshots_in_grace))


def _budget():
    """Each job has its own, as separate processes do."""
    return Budget(cpus=1, memory=128 << 20)

"""Random schedules. A seed picks the commands, their interleaving, and every fault."""

import random

from tests.simulation.disks import BLOCKS, VALUES
from tests.simulation.world import HOUR, simulated

_COMMANDS = {
    "backup": 30,
    "prune": 26,
    "forget": 18,
    "undo": 6,
    "pin": 3,
    "unpin": 1,
    "restore": 6,
    "verify": 2,
    "repair": 3,
    "snapshots": 1,
}
_DISKS = {"a": 1, "b": 1, "pair": 2}
_DECISIVE = ("prunes/", "snapshots/", "leases/", "marks/")
_MOST_STEPS = 100_000

COMMON = """
backup fenced by a prune, backup fenced itself, beat, block found in a second parent,
block found in the index, checkpoint, commit that does not count, crash, delete landed late,
handover to a new prune number, jump of the store's clock, pack deleted, pack revived by a verdict,
pack shrunk, pin succeeded, prune left waiting, repair succeeded, reply lost, request delayed,
request lost, request made twice, restore succeeded, retries given up, snapshot dropped, stall,
tracked incremental, undo succeeded, verdict by another prune, wrong clock on a client
"""
RARE = """
drop overruled by a verdict, pack healed, refusal: dropped this backup's checkpoint,
refusal: is pinned, refusal: took this backup for dead, resume, snapshot left in grace,
unpin succeeded, verdict by an undo or a pin
"""
RAREST = """
deleted pack came back, pruned snapshot came back, snapshot pruned under a reader,
undo or pin too late, write by a prune two prunes on
"""


def missed(reached, *lists):
    return [each.strip() for text in lists for each in text.split(",") if not reached[each.strip()]]


def run_schedule(seed):
    """Returns the world as it ended, or raises ViolationError."""
    choice = random.Random(seed)
    page_size, blobs = choice.choice([2, 5, 100, 100, 100]), choice.choice([3, 100, 100])
    in_order = choice.random() < 0.3
    with simulated(seed, page_size=page_size, in_order=in_order, pack_blobs=blobs) as world:
        _Schedule(world, choice).run()
        world.settle()
    return world


class _Schedule:
    def __init__(self, world, choice):
        self._world, self._choice = world, choice
        self._left = choice.randint(5, 11)
        self._width = choice.randint(2, 4)
        self._burst = choice.choice([1, 4, 16])
        # Each schedule leaves out some kinds of fault, which lets the others reach further.
        self._crashes, self._losses, self._stalls, self._jumps = (
            choice.choice([0, rate, 3 * rate]) for rate in (0.01, 0.03, 0.04, 0.03)
        )
        self._stalls += 0.02
        self._rots = choice.random() < 0.1
        self._states = {}
        self._forgotten = []
        self._held = {}  # processes and late requests, each with the test that lets it go

    def run(self):
        world, choice = self._world, self._choice
        self._backup().finish()
        for _ in range(_MOST_STEPS):
            self._held = {each: is_due for each, is_due in self._held.items() if not is_due()}
            for request in [each for each in world.late if each not in self._held]:
                request.land()
            awake = [each for each in world.running if self._is_awake(each)]
            busy = sum(not each.owner for each in awake)
            if self._left and busy < self._width and (not busy or choice.random() < 0.15):
                self._start()
            elif awake:
                self._advance(choice.choice(awake))
            elif not self._pass_time():
                return
        raise AssertionError("the schedule does not end")

    def _is_awake(self, process):
        is_asleep = process.call.verb == "sleep" and process.call.detail > self._world.elapsed
        return not (is_asleep or process in self._held or process.owner in self._held)

    def _pass_time(self):
        """Nothing can run. False once everything has ended."""
        waiting = [each for each in self._world.running if not each.owner]
        if self._held and (self._choice.random() < 0.5 or self._held.keys() >= {*waiting}):
            del self._held[self._choice.choice(list(self._held))]
        elif waiting:
            self._world.elapsed += self._choice.choice([1, 60, HOUR, 24 * HOUR])
        return bool(waiting or self._world.late)

    def _advance(self, process):
        world, chance = self._world, self._choice.random
        while process.call and self._is_awake(process):
            verb, name, *_ = process.call
            is_write = verb in ("put", "delete") and not name.startswith("probes/")
            # Most calls are reads, and most of what can go wrong lies just before a write.
            draw = chance() * (1 if is_write else 8) / (1 + name.startswith(_DECISIVE))
            if verb == "sleep":
                process.step()
            elif (draw := draw - self._crashes) < 0:
                if is_write and chance() < 0.3:
                    self._hold(process.echo())
                world.reach("crash")
                (process.owner or process).kill()
            elif (draw := draw - self._losses) < 0:
                self._lose(process, is_write=is_write)
            elif draw < self._stalls:
                world.reach("stall")
                self._hold(process)
            else:
                process.step()
            if chance() * self._burst < 1:
                return

    def _lose(self, process, *, is_write):
        kinds = ["request lost", "reply lost", "request delayed", "request made twice"]
        kind = self._choice.choice(kinds) if is_write else kinds[0]
        self._world.reach(kind)
        if kind in kinds[2:]:
            self._hold(process.echo())
        (process.lose_reply if kind in kinds[1::2] else process.time_out)()

    def _hold(self, what, records=0):
        """For a few calls of others, or until prunes have written some more records."""
        world, choice = self._world, self._choice
        if not records and choice.random() < 0.3:
            end = len(world.trace) + choice.randint(1, 80)
            self._held[what] = lambda: len(world.trace) >= end
        else:
            end = world.prune_records + (records or choice.choice([1, 1, 2, 2, 3, 3, 4, 5, 6, 7]))
            self._held[what] = lambda: world.prune_records >= end

    def _start(self):
        world, choice = self._world, self._choice
        self._left -= 1
        world.elapsed += choice.choice([0, 0, 0, 400, HOUR])
        if choice.random() < self._jumps * 3:
            world.reach("jump of the store's clock")
            world.store_skew += choice.choice([-30, -2, -0.1, 0.1, 2, 100]) * HOUR
        world.client_skew = choice.choice([-9000, -1, 1, 9000]) * HOUR * (choice.random() < 0.15)
        world.reach("wrong clock on a client", bool(world.client_skew))
        if self._rots and choice.random() < 0.2 and (packs := world.names("data/")):
            world.rot(choice.choice(packs))
            world.verify().finish()
            world.repair()
        (kind,) = choice.choices(list(_COMMANDS), list(_COMMANDS.values()))
        if kind == "backup":
            self._backup()
        elif kind == "prune":
            prune = world.prune(
                max_unused=choice.choice([0, 0, 0, 5, 50]),
                grace=choice.choice([0, 0, 0, 0, HOUR, 72 * HOUR]),
                dead_after=choice.choice([0, 0, 600, 2400]),
                wait=choice.random() < 0.2,
            )
            if choice.random() < 0.1:  # into the sweep, or a sleep, and then for two prunes
                self._hold(prune.towards("put|sleep", "^(data/|meta/|index/|$)"), records=6)
        elif kind == "restore":
            reader = world.restore(self._snapshot(kind))
            if choice.random() < 0.4:
                self._hold(reader.towards("get", "^data/"), records=choice.choice([3, 6]))
        elif kind in ("verify", "repair", "snapshots"):
            getattr(world, kind)()
        else:
            getattr(world, kind)(self._snapshot(kind))

    def _snapshot(self, kind):
        choice, known = self._choice, list(self._world.seen)
        if kind == "forget":
            known = [each for each in known if each not in self._forgotten] or known
            self._forgotten.append(choice.choice([*known, known[-1]]))
            return self._forgotten[-1]
        likely = (
            self._forgotten[-2:] if choice.random() < (0.3 if kind == "restore" else 0.8) else []
        )
        return choice.choice(likely or known)

    def _backup(self):
        world, choice = self._world, self._choice
        name = choice.choices(list(_DISKS), [5, 3, 1])[0]
        states = [self._changed(each) for each in self._states.get(name, [None] * _DISKS[name])]
        self._states[name] = states
        return world.backup(
            name,
            *states,
            tracks=choice.random() < 0.8,
            checkpoint_every=0 if choice.random() < 0.35 else 1e9,
        )

    def _changed(self, state):
        choice, history = self._choice, self._world.history
        if history and choice.random() < (0.25 if state else 0.8):
            state = choice.choice(history)  # a clone, or a return to an earlier state
        if state is None:
            return {number: choice.choice(VALUES) for number in BLOCKS}
        changes = choice.sample(BLOCKS, choice.choice([0, 1, 1, 2, 3, 7]))
        state = state | {number: choice.choice([*VALUES, None]) for number in changes}
        return {number: value for number, value in state.items() if value is not None}

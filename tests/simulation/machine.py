"""Processes that stop before each store call, a store that answers them, and the time.

A process is a greenlet that hands its request to whoever steps it. So nothing happens unless a
schedule says so, and a request can be lost, kept for later or made twice.
"""

import bisect
import random
import re
from typing import NamedTuple

import greenlet

from blockhaul.runtime.errors import (
    BlockhaulError,
    ObjectExistsError,
    ObjectMissingError,
    StoreError,
    TransientStoreError,
)
from blockhaul.stores.base import ObjectInfo, Page, Store

START = 1_800_000_000.0
_CALL_SECONDS = 0.01
_MOST_STEPS = 20_000


class ViolationError(Exception):
    """An invariant is broken. Any other exception means that a test is."""


class Killed(BaseException):
    """Unwinds a dead process, whose store calls all raise it again."""


class Call(NamedTuple):
    verb: str  # put, get, list, delete or sleep
    name: str
    detail: object = None  # the bytes, the token of a page, or when to wake
    if_absent: bool = False


class Client(Store):
    """The store as every process sees it."""

    location = "simulation"

    def put(self, name, data, *, if_absent=False):
        ask(Call("put", name, bytes(data), if_absent))

    def get(self, name):
        return ask(Call("get", name))

    def get_into(self, name, offset, buffer):
        part = self.get(name)[offset : offset + len(buffer)]
        buffer[: len(part)] = part
        return len(part)

    def list_page(self, prefix, token):
        return ask(Call("list", prefix, token))

    def delete(self, name):
        ask(Call("delete", name))


def current():
    return greenlet.getcurrent().process


def ask(call):
    running = greenlet.getcurrent()
    if running.process.is_killed:
        raise Killed
    return running.parent.switch(call)


def sleep(seconds):
    ask(Call("sleep", "", current().machine.elapsed + seconds))


class Machine:
    """Listings keep only their promise: to show what exists from their start to their end."""

    def __init__(self, seed, objects, page_size, in_order):
        self.objects = dict(objects)
        self.times = dict.fromkeys(objects, START)
        self.elapsed = 0.0
        self.store_skew = 0.0
        self.trace = []
        self.running = []
        self.late = []
        self.missed_stops = []  # where a process was to stop, and ended first
        self.page_size = page_size  # with 0, an empty page and then the rest
        self.in_order = in_order
        self._names = sorted(objects)
        self._random = random.Random(f"listings {seed}")
        self.shows = lambda name: self._random.random() < 0.5  # if written during the listing

    @property
    def store_time(self):
        return START + self.elapsed + self.store_skew

    def changed(self, process, verb, name):
        """Hears of each put and delete that had an effect."""

    def ended(self, process):
        """Hears of each process that ended by itself."""

    def perform(self, process, call, note=""):
        verb, name, detail, if_absent = call
        self.elapsed += _CALL_SECONDS
        self.trace.append((process.label, verb, name, note))
        if verb == "list":
            return self._list(name, detail)
        if verb == "get":
            if name not in self.objects:
                raise ObjectMissingError(f"{name} is missing")
            return self.objects[name]
        if verb == "put":
            if name not in self.objects:
                bisect.insort(self._names, name)
            elif if_absent:
                raise ObjectExistsError(f"{name} exists")
            self.objects[name], self.times[name] = detail, self.store_time
            self.changed(process, verb, name)
        elif self.objects.pop(name, None) is not None:
            self._names.remove(name)
            self.changed(process, verb, name)
        return None

    def names(self, prefix):
        first, end = (bisect.bisect_left(self._names, each) for each in (prefix, prefix + "~"))
        return self._names[first:end]

    def _list(self, prefix, token):
        names, size = self.names(prefix), self.page_size
        if self.in_order:
            names = [name for name in names if name > (token or "")]
            page, token = names[:size], names[size - 1] if len(names) > size else None
        elif size >= 100 > len(names) and token is None:
            page = sorted(names, key=lambda _: self._random.random())
        else:
            known, left = token or (names, self._random.sample(names, len(names)))
            left = left + [name for name in names if name not in known and self.shows(name)]
            count = self._random.randint(bool(token), size) if size else len(left) * bool(token)
            page = [name for name in left[:count] if name in self.objects]
            token = ({*known, *names}, left[count:]) if len(left) > count else None
        return Page([ObjectInfo(n, len(self.objects[n]), self.times[n]) for n in page], token)


class Late:
    """A request that is still on its way."""

    def __init__(self, process):
        self.process, self.call = process, process.call
        process.machine.late.append(self)
        process.on_the_way += 1

    def land(self):
        machine, process = self.process.machine, self.process
        machine.late.remove(self)
        try:
            machine.perform(process, self.call, "late")
        except ObjectExistsError:
            pass
        finally:
            process.on_the_way -= 1
            process.last_landing = len(machine.trace)


class Process:
    """It waits before `call`, which is None once it has ended."""

    def __init__(self, machine, label, work, *, skew=0.0, owner=None):
        self.machine, self.label, self.skew = machine, label, skew
        self.owner = owner  # if this is a thread of another process
        self.result = self.error = self.call = None
        self.is_killed = self.succeeded = False
        self.began, self.ended = len(machine.trace), None
        self.on_the_way = self.last_landing = 0
        self._work = work
        self._greenlet = None

    def start(self):
        self._greenlet = greenlet.greenlet(self._run, _root())
        self._greenlet.process = self
        self.machine.running.append(self)
        if self.owner:  # only the schedule may switch to it
            self.call = Call("sleep", "", 0.0)
        else:
            self._resume(self._greenlet.switch)
        return self

    def _run(self, _=None):
        try:
            self.result = self._work()
            self.succeeded = not self.is_killed
        except BlockhaulError as error:
            self.error = error
        except Killed:
            pass

    def _resume(self, switch, *arguments):
        self.call = None
        try:
            self.call = switch(*arguments)
        finally:
            if self.call is None:
                self.machine.running.remove(self)
        if self.call is None:
            self.ended = len(self.machine.trace)
            for thread in [each for each in self.machine.running if each.owner is self]:
                thread.kill()
            if not (self.is_killed or self.owner):
                self.machine.ended(self)

    def step(self):
        machine, call = self.machine, self.call
        if call.verb == "sleep":
            machine.elapsed = max(machine.elapsed, call.detail)
            self._resume(self._greenlet.switch, None)
            return self
        try:
            reply = machine.perform(self, call)
        except StoreError as error:
            self._resume(self._greenlet.throw, error)
        else:
            self._resume(self._greenlet.switch, reply)
        return self

    def time_out(self):
        self.machine.trace.append((self.label, self.call.verb, self.call.name, "timed out"))
        self._resume(self._greenlet.throw, TransientStoreError("the request timed out"))
        return self

    def lose_reply(self):
        self.echo().land()
        return self.time_out()

    def echo(self):
        """A copy of the waiting request, to land whenever the caller likes."""
        return Late(self)

    def kill(self):
        if self.call:
            self.is_killed = True
            self.machine.trace.append((self.label, self.call.verb, self.call.name, "killed"))
            self._resume(self._greenlet.throw if self._greenlet else lambda _: None, Killed())
        return self

    def until(self, verb, pattern="", nth=1):
        """Run up to its `nth` such call from here, and not into it. To end first is a miss."""
        if self.towards(verb, pattern, nth).call is None:
            self.machine.missed_stops.append((self.label, verb, pattern))
        return self

    def towards(self, verb, pattern="", nth=1):
        """The same for a call that it need not make."""
        for _ in range(_MOST_STEPS):
            if self.call is None:
                return self
            nth -= bool(re.fullmatch(verb, self.call.verb) and re.search(pattern, self.call.name))
            if not nth:
                return self
            self.step()
        raise ViolationError(f"{self.label} does not end")

    def past(self, verb, pattern="", nth=1):
        return self.step() if self.until(verb, pattern, nth).call else self

    def finish(self):
        return self.towards("nothing")

    def is_over_before(self, other):
        """One that succeeded has had its effect, so its stray requests must have none."""
        if self.ended is None or self.ended > other.began:
            return False
        return self.succeeded or (not self.on_the_way and self.last_landing <= other.began)


def _root():
    running = greenlet.getcurrent()
    return running.parent if hasattr(running, "process") else running

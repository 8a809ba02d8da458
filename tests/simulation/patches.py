"""Taking chance, time and threads out of the real code, so that a seed decides everything.

Pools work in the caller, so one process has one request under way, besides its beats and those that
timed out. A few thresholds are lowered, so that ten tiny blocks meet what terabytes would.
"""

import contextlib
import functools
import mmap
import os
import random
import sys
import threading
import time
from types import SimpleNamespace

import zstandard
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

import blockhaul.api  # noqa: F401  the modules to patch
from blockhaul.engine import dedupe, second_parents
from blockhaul.repository import checks, keyring, repo, sealing
from blockhaul.runtime import job, pool, repeating
from blockhaul.stores.retrying import RetryingStore
from tests.simulation.machine import START, Process, current, sleep


class _Done:
    """A future."""

    def __init__(self, work, *arguments):
        self._value = self._error = None
        try:
            self._value = work(*arguments)
        except Exception as error:
            self._error = error

    def result(self):
        if self._error:
            raise self._error
        return self._value

    def exception(self):
        return self._error

    def add_done_callback(self, callback):
        callback(self)


class _InlineExecutor:
    submit = staticmethod(_Done)

    def __init__(self, *_, **__):
        pass

    def shutdown(self, *_, **__):
        pass


class _Event(threading.Event):
    def wait(self, timeout):
        sleep(timeout)
        return self.is_set()


def _thread(target, **_):
    owner = current()
    thread = Process(owner.machine, f"{owner.label}'s beat", target, skew=owner.skew, owner=owner)
    return SimpleNamespace(start=thread.start, join=lambda timeout: None)


def _monotonic():
    return current().machine.elapsed


def _time():
    return START + _monotonic() + current().skew


def _sleep(self, seconds):
    sleep(seconds)
    self.check()


def _only_retrying(backend, job, retry, *, reached, **_):
    """The other wrappers count, pace and queue requests by the real clock, and change none."""
    return RetryingStore(backend, job, retry, reached=reached, clock=_monotonic)


def _given_in_order(method):
    """The order of a set differs from one interpreter to the next."""

    def in_order(*arguments, **options):
        ordered = (sorted(each) if isinstance(each, set) else each for each in arguments)
        return method(*ordered, **options)

    return in_order


def _giving_in_order(method):
    return lambda self: dict(sorted(method(self).items()))


def _counting(method, event):
    @functools.wraps(method)
    def counted(*arguments):
        if found := method(*arguments):
            current().machine.reach(event)
        return found

    return counted


@functools.cache
def _patches():
    clock = SimpleNamespace(
        time=_time,
        time_ns=lambda: int(_time() * 1e9),
        monotonic=_monotonic,
        perf_counter=time.perf_counter,
    )
    keys = SimpleNamespace(
        generate=lambda: X25519PrivateKey.from_private_bytes(random.randbytes(32)),
        from_private_bytes=functools.lru_cache(1)(X25519PrivateKey.from_private_bytes),
    )
    layers = ("blockhaul.engine.", "blockhaul.repository.")
    modules = [module for name, module in sys.modules.items() if name.startswith(layers)]
    ring, finder, others = keyring.Keyring, dedupe.Dedupe, second_parents.SecondParents
    return [
        *((module, "time", clock) for module in modules if vars(module).get("time") is time),
        (repo, "_wrap", _only_retrying),
        (job.Job, "pace_cpu", lambda *_: None),
        (job.Job, "sleep", _sleep),
        (job.Job, "seated", lambda _: contextlib.nullcontext()),  # processes share no budget
        (os, "urandom", random.randbytes),
        (keyring, "X25519PrivateKey", keys),
        (pool, "ThreadPoolExecutor", _InlineExecutor),
        (repeating, "threading", SimpleNamespace(Event=_Event, Thread=_thread)),
        (finder, "check_packs", _given_in_order(finder.check_packs)),
        (pool.Pool, "map", _given_in_order(pool.Pool.map)),
        (checks.Damage, "by_pack", _giving_in_order(checks.Damage.by_pack)),
        # Thresholds:
        (dedupe, "_PRICE_OF_LISTING", 0),
        (dedupe, "_PRICE_PER_FILE", 0),
        (dedupe, "_PRICE_PER_HINT", 0),
        (second_parents, "_HITS_TO_ADOPT", 1),
        # What cannot be seen from the store:
        (finder, "find_indexed", _counting(finder.find_indexed, "block found in the index")),
        (others, "find", _counting(others.find, "block found in a second parent")),
        # Only for speed:
        (mmap, "MADV_HUGEPAGE", mmap.MADV_NOHUGEPAGE),
        (ring, "pack_cipher", functools.lru_cache(256)(ring.pack_cipher)),
        (sealing.Sealer, "_cipher", functools.lru_cache(256)(sealing.Sealer._cipher)),
        (zstandard, "ZstdCompressor", functools.cache(zstandard.ZstdCompressor)),
        (zstandard, "ZstdDecompressor", functools.cache(zstandard.ZstdDecompressor)),
    ]


@contextlib.contextmanager
def deterministic(seed, more=()):
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(f"processes {seed}")
        for owner, name, value in (*_patches(), *more):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield

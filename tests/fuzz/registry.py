"""The targets. Each is a function from bytes that drives one parser, and what uses its result."""

import functools
import importlib
import pkgutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from blockhaul.runtime.buffers import MIB
from blockhaul.runtime.errors import BlockhaulError

HERE = Path(__file__).parent
_TARGETS = {}


@dataclass(frozen=True)
class Target:
    name: str
    run: Callable[[bytes], object]
    make_seeds: Callable[[], Iterable[bytes | str]]
    rounds: int = 20
    """How many mutations the test suite tries."""
    slow: bool = False
    memory: int = 8 * MIB
    """The most that an input may take. More than the default needs a stated limit behind it."""

    def seeds(self):
        return [each.encode() if isinstance(each, str) else each for each in self.make_seeds()]

    def once_failed(self):
        return [path.read_bytes() for path in sorted(HERE.glob(f"failed/{self.name}.*"))]


def target(*seeds, name=None, **options):
    """Enters a function. The seeds are valid inputs, or one function that makes them."""

    def enter(run):
        own = name or run.__name__.replace("_", "-")
        assert own not in _TARGETS
        _TARGETS[own] = Target(
            own, run, seeds[0] if callable(seeds[0]) else lambda: seeds, **options
        )
        return run

    return enter


def all_targets():
    for module in pkgutil.iter_modules([str(HERE / "targets")]):
        importlib.import_module(f"tests.fuzz.targets.{module.name}")
    return dict(sorted(_TARGETS.items()))


def typed(data):
    """As an argument or a header arrives."""
    return data.decode(errors="surrogateescape")


def each_of(*steps):
    """Runs every step although one refuses, and then raises the first refusal."""
    refusals = []
    for step in steps:
        try:
            step()
        except BlockhaulError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="fuzz-")


def scratch():
    return Path(_scratch().name)


def saved(data, name="input"):
    (path := scratch() / name).parent.mkdir(0o700, exist_ok=True)
    path.touch(0o600)
    path.write_bytes(data)
    return path

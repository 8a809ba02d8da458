"""The protocol with one step or rule taken out, and the script that must then fail.

A mutant replaces text in one function. When that text changes, so must mutants.toml.
"""

import contextlib
import inspect
import pkgutil
import sys
import tomllib
from pathlib import Path
from types import CodeType
from typing import NamedTuple


class Mutant(NamedTuple):
    script: str
    function: str
    old: str
    new: str


MUTANTS = {
    step: Mutant(script, *change)
    for script, steps in tomllib.loads(Path(__file__).with_suffix(".toml").read_text()).items()
    for step, change in steps.items()
}


@contextlib.contextmanager
def mutated(mutant):
    function = inspect.unwrap(pkgutil.resolve_name(f"blockhaul.{mutant.function}"))
    original, (lines, first) = function.__code__, inspect.getsourcelines(function)
    module = list(inspect.getsourcelines(sys.modules[function.__module__])[0])
    assert mutant.old in "".join(lines), f"{mutant.function} no longer has {mutant.old!r}"
    module[first - 1 : first - 1 + len(lines)] = ["".join(lines).replace(mutant.old, mutant.new)]
    codes = _codes(compile("".join(module), original.co_filename, "exec"))
    function.__code__ = next(code for code in codes if code.co_qualname == original.co_qualname)
    try:
        yield
    finally:
        function.__code__ = original


def _codes(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)

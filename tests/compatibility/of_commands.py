"""Both programs' commands and flags, the exit statuses and the environment variables."""

import functools
import re
from pathlib import Path

import blockhaul
from blockhaul.cinder import command as cinder_command
from blockhaul.cli import statuses
from blockhaul.cli.flags import COMMANDS
from tests.compatibility.record import entry

SOURCE = Path(blockhaul.__file__).parent
_INTERNAL_VARIABLES = {"BLOCKHAUL_MOVE"}  # from the operator to its movers


def surface():
    found = {f"{name} takes": _flags(command.flags) for name, command in COMMANDS.items()}
    return found | {
        "blockhaul-cinder takes": _cinder_flags(),
        "the exit status gives": _statuses(),
        "the environment takes": {name: entry(optional=True) for name in variables()},
    }


def of_flag(flag):
    if flag.choices:
        kinds = map(repr, flag.choices)
    else:
        kinds = [" ".join("text" if flag.reader is str else each for each in flag.values)]
    return entry(
        *filter(None, kinds),
        *["repeated"] * flag.repeats,
        optional=not flag.required,
        default=None if flag.default in (None, False, []) else str(flag.default),
    )


def _flags(flags):
    operands = [flag for flag in flags if not flag.names]
    found = {f"#{number}": of_flag(flag) for number, flag in enumerate(operands, 1)}
    return found | {name: of_flag(flag) for flag in flags for name in flag.names}


def _cinder_flags():
    found, operands = {}, 0
    for action in cinder_command.parser()._actions:
        operands += not action.option_strings
        kinds = map(repr, action.choices) if action.choices else ["text"] * (action.nargs != 0)
        optional = action.nargs == "*" or not action.required
        found |= dict.fromkeys(
            action.option_strings or [f"#{operands}"], entry(*kinds, optional=optional)
        )
    return found


def _statuses():
    named = {name: value for name, value in vars(statuses).items() if type(value) is int}
    for name in blockhaul.__all__:
        if name.endswith("Error"):
            kind = getattr(blockhaul, name)
            named[name] = statuses.status_of(kind.__new__(kind))
    return {name: entry(default=str(value)) for name, value in named.items()}


@functools.cache
def variables():
    source = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    return sorted(set(re.findall(r"BLOCKHAUL_[A-Z0-9_]+", source)) - _INTERNAL_VARIABLES)

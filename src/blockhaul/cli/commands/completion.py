"""`blockhaul completion`: a script for the shell, made from the table of commands."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

import shtab

from blockhaul.cli.flags import COMMANDS, GROUPS, commands_of, shared
from blockhaul.cli.flags.kinds import Command, Group
from blockhaul.cli.output import print_lines
from blockhaul.cli.parser import add_group
from blockhaul.cli.statuses import DONE

_PATHS = {"FILE", "DIR", "REPO", "SOURCE", "SOCKET", "TARGET", "LOCATION", "OVERLAY", "STORE"}


def completion(arguments: Namespace) -> int:
    root = ArgumentParser("blockhaul")
    root.add_argument("--version", action="store_true", help="show the version")
    _add_flags(root, Command("", "", *shared.repository()).groups)  # often before the command
    _add_commands(root, "")
    script = shtab.complete(root, arguments.shell)
    script = re.sub(r'"\(\*\)::?', '"*:', script)  # or zsh completes only the first of several
    print_lines(*script.expandtabs().splitlines())
    return DONE


def _add_commands(parent: ArgumentParser, group: str) -> None:
    below = parent.add_subparsers()
    for word, summary in commands_of(group).items():
        parser, name = below.add_parser(word, help=summary), f"{group} {word}".strip()
        if name in GROUPS:
            _add_commands(parser, name)
        else:
            _add_flags(parser, COMMANDS[name].groups)


def _add_flags(parser: ArgumentParser, groups: Iterable[Group]) -> None:
    for group in groups:
        for flag, action in zip(group.flags, add_group(parser, group), strict=True):
            action.choices = flag.choices or None
            if _PATHS.intersection("|".join(flag.values).split("|")):
                action.complete = shtab.FILE  # type: ignore[attr-defined]

"""`blockhaul completion`: a script for the shell, made from the parsers themselves."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping

import shtab

from blockhaul.cli.admin.options import ACTIONS, add_action_options
from blockhaul.cli.options import COMMANDS, add_options
from blockhaul.cli.output import print_lines
from blockhaul.cli.statuses import DONE

_PATHS = {"FILE", "PATH", "DIR", "REPO", "SOURCE", "TARGET", "LOCATION", "OVERLAY", "STORE"}


def completion(arguments: Namespace) -> int:
    root = ArgumentParser("blockhaul")
    root.add_argument("--version", action="store_true", help="show the version")
    fleet = _add_commands(root, COMMANDS, add_options)["fleet"]
    _add_commands(fleet, ACTIONS, add_action_options)
    print_lines(*shtab.complete(root, arguments.shell).expandtabs().splitlines())
    return DONE


def _add_commands(
    parent: ArgumentParser,
    commands: Mapping[str, tuple[str, str]],
    fill: Callable[[ArgumentParser, str], None],
) -> dict[str, ArgumentParser]:
    """A command of two words, such as `key add`, is nested under its first."""
    parsers, below = {}, {"": parent.add_subparsers()}
    for command, (summary, _) in commands.items():
        noun, _, word = command.rpartition(" ")
        if noun not in below:
            below[noun] = below[""].add_parser(noun, help=f"{word} and more").add_subparsers()
        parser = parsers[command] = below[noun].add_parser(word, help=summary)
        fill(parser, command)
        for action in parser._actions:
            if action.metavar in _PATHS:
                action.complete = shtab.FILE  # type: ignore[attr-defined]
    return parsers

"""Finding the command among the words, and parsing the rest. It imports next to nothing."""

import re
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn

from blockhaul.cli.flags import COMMANDS, GROUPS, commands_of
from blockhaul.cli.parser import LITERAL, command_parser, group_parser
from blockhaul.runtime.errors import UsageError

_NEVER_ARGUMENTS = {
    "password": "BLOCKHAUL_PASSWORD, --password-file or --password-command",
    "token": "BLOCKHAUL_HUB_TOKEN or --token-file",
}


def parse(argv: Sequence[str]) -> Namespace:
    """Options may stand before or after the command, whose words end up in `command`."""
    words = _spelled_out(argv)
    name = _take_command(words)
    parser = command_parser(name)
    arguments = parser.parse_intermixed_args(words)
    arguments.command = name
    for option in "--command", "--pre-command", "--post-command":  # only the last would be run
        if sum(word.partition("=")[0] == option for word in words) > 1:
            parser.error(f"{option} is given twice; give it once")
    try:
        COMMANDS[name].check(arguments)
    except UsageError as error:
        parser.error(str(error))
    return arguments


def _spelled_out(argv: Sequence[str]) -> list[str]:
    words = list(argv)
    for position, word in enumerate(words):
        if word == "--":
            return words[:position] + [LITERAL + rest for rest in words[position + 1 :]]
        if secret := re.match(r"--(?:[a-z]+-)?(password|token)(=|$)", word):
            raise UsageError(
                f"a {secret[1]} is never an argument, where other users could see it; "
                f"use {_NEVER_ARGUMENTS[secret[1]]}"
            )
        following = "".join(words[position + 1 : position + 2])
        if word == "--read-data" and not re.fullmatch(r"[\d.]+%|\d+/\d+", following):
            words[position] = "--read-data=100%"  # or it would take a snapshot for its value
    return words


def _take_command(words: list[str]) -> str:
    flags = {flag for command in COMMANDS.values() for flag in command.flags}
    value_counts = {name: len(flag.values) for flag in flags for name in flag.names} | {"-qr": 1}
    name = ""
    while name in GROUPS:
        word = _take_operand(words, value_counts)
        if word == "help":
            words.insert(0, "--help")
            continue
        if not word and name.startswith("fleet ") and {"-h", "--help"}.isdisjoint(words):
            word = "list"
        if word not in commands_of(name):
            _refuse(name, word, words)
        name = f"{name} {word}".strip()
    return name


def _take_operand(words: list[str], value_counts: dict[str, int]) -> str:
    position = 0
    while position < len(words):
        if not words[position].startswith("-"):
            return words.pop(position).removeprefix(LITERAL)
        position += 1 + value_counts.get(words[position], 0)
    return ""


def _refuse(group: str, word: str, words: list[str]) -> NoReturn:
    parser = group_parser(group)
    parser.parse_known_args(words)  # --help and --version end here
    import difflib

    known = list(commands_of(group))
    problem = f"there is no command '{word}'" if word else "give a command"
    if close := difflib.get_close_matches(word, known, 1):
        parser.error(f"{problem} (did you mean {close[0]}?)")
    parser.error(problem + f"; {group} takes one of: {', '.join(known)}" * bool(group))

"""Parsing the command line. It imports next to nothing, so that --help is quick."""

import argparse
import re
from collections.abc import Sequence

from blockhaul import __version__
from blockhaul.cli.options import COMMANDS, add_options
from blockhaul.runtime.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# Marks the words after `--`, which intermixed parsing would lose. No argument can contain it.
_LITERAL = "\0"


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, epilog: str, usage: str | None = None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, usage, description, epilog, [], formatter, allow_abbrev=False)
        self.register("type", None, _word)

    def error(self, message: str) -> "NoReturn":
        raise UsageError(f"{message.replace(_LITERAL, '')}; see `{self.prog} --help`")

    def options_with_values(self) -> set[str]:
        return {
            name for action in self._actions if action.nargs != 0 for name in action.option_strings
        }


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Options may stand before or after the command, which ends up in `command`."""
    words = list(_spell_out(argv))
    parsers = {command: _command_parser(command) for command in COMMANDS}
    takes_value = set().union(*(parser.options_with_values() for parser in parsers.values()))
    command = take_word(words, takes_value)
    if command == "fleet":
        from blockhaul.cli.admin.arguments import parse_fleet  # its actions are many

        return parse_fleet(words)
    if command == "key":
        command = f"key {take_word(words, takes_value)}".strip()
    if command not in parsers:
        overview = _overview()
        overview.parse_known_args(words)  # --help and --version end here
        if command.startswith("key"):
            overview.error("key needs one of add, list, passwd and remove")
        overview.error(f"there is no command '{command}'" if command else "give a command")
    arguments = parsers[command].parse_intermixed_args(words)
    for option in "--command", "--pre-command", "--post-command":  # only the last would be run
        if sum(word.partition("=")[0] == option for word in words) > 1:
            parsers[command].error(f"{option} is given twice; give it once")
    if command == "verify" and arguments.member and not arguments.against:
        parsers[command].error("--member says what --against is compared with, so give both")
    if command == "doctor" and arguments.config and not arguments.profile:
        parsers[command].error("--config says where --profile is found, so give both")
    if command == "backup":
        _check_backup(parsers[command], arguments)
    if command == "export":
        _check_export(parsers[command], arguments)
    arguments.command = command
    return arguments


def _check_backup(parser: Parser, arguments: argparse.Namespace) -> None:
    if not (arguments.sources or arguments.each or arguments.stream_command):
        parser.error("give a SOURCE, --command COMMAND or --each PATTERN")
    if arguments.each and (arguments.stream_command or "-" in arguments.sources):
        parser.error("a stream is for one snapshot, and --each makes many")
    if arguments.each and (arguments.name or arguments.parent or arguments.changed):
        parser.error("--name, --parent and --changed are for one snapshot, and --each makes many")
    if arguments.jobs is not None and not arguments.each:
        parser.error("--jobs says how many of --each run at a time, so give both")


def _check_export(parser: Parser, arguments: argparse.Namespace) -> None:
    def refuse(names: str, reason: str) -> None:
        for name in names.split():
            if (value := getattr(arguments, name)) is not False and value not in (None, []):
                parser.error(f"--{name.replace('_', '-')} {reason}")

    if bool(arguments.nbd) == bool(arguments.nvme):
        parser.error("give either --nbd HOST:PORT|SOCKET or --nvme HOST:PORT")
    if arguments.nbd:
        refuse("nqn block_size allow_host subsystems", "is for --nvme")
    else:
        refuse("export_name tls_certificates", "is for --nbd")
    if bool(arguments.source) == bool(arguments.subsystems):
        parser.error("give either a SNAPSHOT, a SOURCE or --subsystems FILE")
    if arguments.subsystems:
        one_disk = "member writable overlay restore_to nqn block_size allow_host"
        refuse(one_disk, "is for one disk; with --subsystems, say that in the file")


def _spell_out(argv: Sequence[str]) -> list[str]:
    words = list(argv)
    for position, word in enumerate(words):
        if word == "--":
            return words[:position] + [_LITERAL + rest for rest in words[position + 1 :]]
        if re.match(r"--(new-|to-|from-|import-)?password(=|$)", word):
            raise UsageError(
                "a password is never an argument, where other users could see it; "
                "use BLOCKHAUL_PASSWORD, --password-file or --password-command"
            )
        following = "".join(words[position + 1 : position + 2])
        if word == "--read-data" and not re.fullmatch(r"[\d.]+%|\d+/\d+", following):
            words[position] = "--read-data=100%"  # or it would take a snapshot for its value
    return words


def take_word(words: list[str], takes_value: set[str]) -> str:
    position = 0
    while position < len(words):
        if not words[position].startswith("-"):
            return words.pop(position).removeprefix(_LITERAL)
        position += 1 + (words[position] in takes_value or words[position] == "-qr")
    return ""


def _word(text: str) -> str:
    """An unset shell variable must not pass for an option that was left out."""
    if not (word := text.removeprefix(_LITERAL)):
        raise argparse.ArgumentTypeError("it is empty")
    return word


def _overview() -> Parser:
    commands = "\n".join(f"  {name:12}{summary}" for name, (summary, _) in COMMANDS.items())
    parser = Parser(
        "blockhaul",
        f"Fast, encrypted, deduplicating backup of large volumes.\n\ncommands:\n{commands}",
        "`blockhaul COMMAND --help` shows a command's options and an example.",
        "blockhaul COMMAND [OPTIONS]",
    )
    parser.add_argument("--version", action="version", version=f"blockhaul {__version__}")
    return parser


def _command_parser(command: str) -> Parser:
    parser = command_parser(command, *COMMANDS[command])
    add_options(parser, command)
    return parser


def command_parser(command: str, summary: str, example: str) -> Parser:
    description = f"{summary[0].upper()}{summary[1:]}."
    return Parser(f"blockhaul {command}", description, f"example:\n  blockhaul {command} {example}")

"""argparse's parsers, made from the table of commands. It imports next to nothing."""

import argparse
from typing import Any, NoReturn

from blockhaul import __version__
from blockhaul.cli.flags import COMMANDS, GROUPS, commands_of
from blockhaul.cli.flags.kinds import Flag, Group
from blockhaul.runtime.errors import UsageError

# Marks the words after `--`, which intermixed parsing would lose. No argument can contain it.
LITERAL = "\0"
_FIRST_STEPS = ("init -r /mnt/backups", "backup disk.img --name db -r /mnt/backups")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message.replace(LITERAL, '')}; see `{self.prog} --help`")


def command_parser(name: str) -> Parser:
    command = COMMANDS[name]
    parser = _parser(name, _sentence(command.summary), f"{name} {command.example}")
    needed = [flag.spelling for flag in command.flags if flag.required or not flag.names]
    parser.usage = " ".join(["%(prog)s [OPTIONS]", *needed])
    for group in command.groups:
        add_group(parser, group)
    return parser


def group_parser(name: str) -> Parser:
    """It only lists the group's commands, and tells the version."""
    commands = commands_of(name)
    width = max(map(len, commands)) + 2
    listing = "\n".join(f"  {word:{width}}{summary}" for word, summary in commands.items())
    first = next(each for each in COMMANDS if each.startswith(name))
    examples = [f"{first} {COMMANDS[first].example}"] if name else _FIRST_STEPS
    parser = _parser(name, f"{_sentence(GROUPS[name])}\n\ncommands:\n{listing}", *examples)
    parser.usage = "%(prog)s COMMAND [OPTIONS]"
    parser.epilog = f"`{parser.prog} COMMAND --help` shows a command's options.\n\n{parser.epilog}"
    parser.add_argument("--version", action="version", version=f"blockhaul {__version__}")
    return parser


def add_group(parser: argparse.ArgumentParser, group: Group) -> list[argparse.Action]:
    titled = parser.add_argument_group(group.title) if group.title else parser
    holder = titled.add_mutually_exclusive_group() if group.exclusive else titled
    return [holder.add_argument(*flag.names, **_settings(flag)) for flag in group.flags]


def _parser(name: str, description: str, *examples: str) -> Parser:
    return Parser(
        f"blockhaul {name}".strip(),
        description=description,
        epilog="example:\n" + "\n".join(f"  blockhaul {each}" for each in examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def _sentence(summary: str) -> str:
    return f"{summary[0].upper()}{summary[1:]}."


def _settings(flag: Flag) -> dict[str, Any]:
    def read(text: str) -> Any:
        try:
            return flag.read(text.removeprefix(LITERAL))
        except UsageError as error:  # argparse names the flag only for its own kind of error
            raise argparse.ArgumentTypeError(str(error)) from None

    meaning = flag.meaning + "; may be repeated" * bool(flag.names and flag.repeats)
    settings = {"dest": flag.dest, "help": meaning.replace("%", "%%"), "default": flag.default}
    if not flag.values:
        return settings | {"action": "store_true"}
    settings |= {"type": read, "metavar": flag.values[0]}
    if not flag.names:
        one, many = (None, "+") if flag.required else ("?", "*")
        return settings | {"nargs": many if flag.repeats else one}
    if len(flag.values) > 1:
        settings |= {"nargs": len(flag.values), "metavar": tuple(flag.values)}
    return settings | {"action": "append" if flag.repeats else "store", "required": flag.required}

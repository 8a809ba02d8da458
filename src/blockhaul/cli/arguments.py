"""The commands and their options. It imports next to nothing, so that --help is quick."""

import argparse
import re
from collections.abc import Sequence

from blockhaul import __version__
from blockhaul.cli.units import parse_compression, parse_duration, parse_size
from blockhaul.runtime.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

# For each command: what it does, and an example.
_COMMANDS = {
    "init": ("create a repository", "-r s3://backups/site-a"),
    "backup": ("make a snapshot of volumes", "rbd:vms/db -r s3://backups/site-a"),
    "restore": ("write a snapshot to a volume or stdout", "db@2026-03-01 db.img"),
    "snapshots": ("list snapshots", "--stale 26h"),
    "diff": ("show where two snapshots differ", "db@2026-03-01 db"),
    "stats": ("show what the repository holds", "--json"),
    "verify": ("check that snapshots can be restored", "--read-data=10%"),
    "untrack": ("remove blockhaul's snapshots and bitmaps from a source", "libvirt:db --all"),
    "key add": ("add a password or key file", "--write-only --new-key-file agent.key"),
    "key list": ("list the keys", "--json"),
    "key passwd": ("replace the secret in use", "--new-password-file new.txt"),
    "key remove": ("remove a key", "3fa4c2d1"),
}
_SNAPSHOT_HELP = "an id or its prefix, a name (its newest snapshot), NAME@TIME, or latest"
_SOURCE_HELP = (
    "a file or device, qcow2:PATH (or vmdk:, vhdx:), an NBD URI, rbd:POOL/IMAGE[@SNAP], "
    "qmp:SOCKET#NODE, libvirt:DOMAIN, lvm:VG/LV or ebs:SNAPSHOT-ID"
)
_TARGET_HELP = (
    "a file, device or directory, - for stdout, qcow2:PATH, an NBD URI, rbd:POOL/IMAGE, "
    "lvm:VG/LV or ebs:new"
)
# Marks the words after `--`, which intermixed parsing would lose. No argument can contain it.
_LITERAL = "\0"


class _Parser(argparse.ArgumentParser):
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
    parsers = {command: _command_parser(command) for command in _COMMANDS}
    takes_value = set().union(*(parser.options_with_values() for parser in parsers.values()))
    command = _take_word(words, takes_value)
    if command == "key":
        command = f"key {_take_word(words, takes_value)}".strip()
    if command not in parsers:
        overview = _overview()
        overview.parse_known_args(words)  # --help and --version end here
        if command.startswith("key"):
            overview.error("key needs one of add, list, passwd and remove")
        overview.error(f"there is no command '{command}'" if command else "give a command")
    arguments = parsers[command].parse_intermixed_args(words)
    if command == "verify" and arguments.member and not arguments.against:
        parsers[command].error("--member says what --against is compared with, so give both")
    if command == "backup":
        _check_backup(parsers[command], arguments)
    arguments.command = command
    return arguments


def _check_backup(parser: _Parser, arguments: argparse.Namespace) -> None:
    if not (arguments.sources or arguments.each):
        parser.error("give a SOURCE, or --each PATTERN")
    if arguments.each and (arguments.name or arguments.parent or arguments.changed):
        parser.error("--name, --parent and --changed are for one snapshot, and --each makes many")
    if arguments.jobs is not None and not arguments.each:
        parser.error("--jobs says how many of --each run at a time, so give both")


def _spell_out(argv: Sequence[str]) -> list[str]:
    words = list(argv)
    for position, word in enumerate(words):
        if word == "--":
            return words[:position] + [_LITERAL + rest for rest in words[position + 1 :]]
        if re.match(r"--(new-)?password(=|$)", word):
            raise UsageError(
                "a password is never an argument, where other users could see it; "
                "use BLOCKHAUL_PASSWORD, --password-file or --password-command"
            )
        following = "".join(words[position + 1 : position + 2])
        if word == "--read-data" and not re.fullmatch(r"[\d.]+%|\d+/\d+", following):
            words[position] = "--read-data=100%"  # or it would take a snapshot for its value
    return words


def _take_word(words: list[str], takes_value: set[str]) -> str:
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


def _overview() -> _Parser:
    commands = "\n".join(f"  {name:12}{summary}" for name, (summary, _) in _COMMANDS.items())
    parser = _Parser(
        "blockhaul",
        f"Fast, encrypted, deduplicating backup of large volumes.\n\ncommands:\n{commands}",
        "`blockhaul COMMAND --help` shows a command's options and an example.",
        "blockhaul COMMAND [OPTIONS]",
    )
    parser.add_argument("--version", action="version", version=f"blockhaul {__version__}")
    return parser


def _command_parser(command: str) -> _Parser:
    summary, example = _COMMANDS[command]
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = _Parser(
        f"blockhaul {command}", description, f"example:\n  blockhaul {command} {example}"
    )
    add = parser.add_argument
    match command:
        case "init":
            add("--block-size", type=parse_size, metavar="SIZE", help="16K to 4M (default 256K)")
        case "backup":
            _add_backup(parser)
        case "restore":
            add("snapshot", metavar="SNAPSHOT", help=_SNAPSHOT_HELP)
            add("target", metavar="TARGET", help=_TARGET_HELP)
            add("--overwrite", action="store_true", help="change an existing target in place")
            add("--force-in-use", action="store_true", help="even if it is mounted or locked")
        case "snapshots":
            add("name", metavar="NAME", nargs="?", help="only those with this name")
            stale = "list the names with no snapshot this recent, and exit 1 if there is one"
            add("--stale", type=parse_duration, metavar="DURATION", help=stale)
        case "diff":
            add("old", metavar="SNAPSHOT", help=_SNAPSHOT_HELP)
            add("new", metavar="SNAPSHOT", help="the one to compare it with")
        case "verify":
            add("snapshot", metavar="SNAPSHOT", nargs="?", help=f"{_SNAPSHOT_HELP} (default: all)")
            share = "read the packs back: all with no value, or a share such as 10%% or 2/7"
            add("--read-data", metavar="SHARE", default=False, help=share)
            add("--against", metavar="SOURCE", help="compare with this source")
        case "untrack":
            add("source", metavar="SOURCE", help=_SOURCE_HELP)
            everyone = "those of every repository; the default if no repository is given"
            add("--all", action="store_true", help=everyone)
        case "key add":
            add("--write-only", action="store_true", help="it can back up, and cannot read data")
            add("--label", type=str, default="", help="shown by `key list`")
        case "key remove":
            add("key", metavar="ID", help="the key's id or its prefix")
    if command in ("key add", "key passwd"):
        _add_secret(parser, "new-", "new secret (or BLOCKHAUL_NEW_PASSWORD, or a prompt)")
    if command in ("restore", "diff", "verify"):
        add("--member", metavar="NAME", help="one of the snapshot's members")
    if command in ("restore", "untrack", "key remove"):
        add("--dry-run", action="store_true", help="say what would be done, and change nothing")
    if command in ("backup", "restore", "verify"):
        add("--cpus", type=int, metavar="N", help="cores to use (default: all)")
        memory = "memory to use, at least 128M (default: 256M, and more past two cores)"
        add("--memory", type=parse_size, metavar="SIZE", help=memory)
    add("--json", action="store_true", help="print the result as one JSON document")
    add("-q", "--quiet", action="store_true", help="show no progress")
    _add_repository(parser)
    _add_secret(parser, "", "secret (or BLOCKHAUL_PASSWORD, or a prompt)")
    return parser


def _add_backup(parser: _Parser) -> None:
    add = parser.add_argument
    add("sources", metavar="SOURCE", nargs="*", help=f"{_SOURCE_HELP}. Several make one snapshot")
    each = "make a snapshot of each match, as of 'rbd:POOL/*', 'libvirt:*' or '*.img'"
    add("--each", action="append", default=[], metavar="PATTERN", help=each)
    add("--jobs", type=int, metavar="N", help="with --each, how many at a time (default 1)")
    add("--pre-command", metavar="COMMAND", help="run before the snapshot's instant; may abort it")
    add("--post-command", metavar="COMMAND", help="run after it, whatever happens")
    add("--name", help="what the snapshot is a backup of (default: HOST:ABSOLUTE-PATH)")
    add("--tag", action="append", default=[], help="may be given more than once")
    add("--parent", metavar="SNAPSHOT", help="build on this one (default: the name's newest)")
    changed = 'read only these ranges: a JSON list of {"offset", "length"}, counted from --parent'
    add("--changed", metavar="EXTENTS.json", help=changed)
    add("--rescan", action="store_true", help="read everything, whatever is said to have changed")
    level = "auto (the default), off, or a zstd level from -7 to 19"
    add("--compression", type=parse_compression, default="auto", metavar="LEVEL", help=level)
    size = "16K to 4M (default: the parent's, or the repository's)"
    add("--block-size", type=parse_size, metavar="SIZE", help=size)


def _add_repository(parser: _Parser) -> None:
    add = parser.add_argument_group("repository").add_argument
    where = "a directory or s3://bucket/prefix (or BLOCKHAUL_REPOSITORY)"
    add("-r", "--repository", metavar="REPO", help=where)
    silence = "how long a connection may be silent (default 30s)"
    add("--timeout", type=parse_duration, metavar="DURATION", help=silence)
    patience = "how long to retry a request (default 5m, and 15m when throttled)"
    add("--retry-for", type=parse_duration, metavar="DURATION", help=patience)


def _add_secret(parser: _Parser, prefix: str, title: str) -> None:
    add = parser.add_argument_group(title).add_mutually_exclusive_group().add_argument
    add(f"--{prefix}password-file", metavar="PATH", help="its first line is the password")
    add(f"--{prefix}password-command", metavar="COMMAND", help="it prints the password")
    made = "; generated if it does not exist" if prefix or parser.prog.endswith("init") else ""
    add(f"--{prefix}key-file", metavar="PATH", help=f"a file of random content{made}")

import shlex

import pytest

from blockhaul import __version__
from blockhaul.cinder import command as cinder_command
from blockhaul.cli.arguments import parse
from blockhaul.cli.flags import COMMANDS, GROUPS
from blockhaul.cli.main import main


def printed(capsys, program, *argv):
    with pytest.raises(SystemExit, match="0"):
        program(argv)
    return capsys.readouterr().out


def examples(text):
    return [shlex.split(line) for line in text.partition("\nexample:\n")[2].splitlines()]


@pytest.mark.parametrize("name", [*GROUPS, *COMMANDS])
def test_each_help_ends_in_an_example_that_parses(capsys, name):
    lines = examples(printed(capsys, main, *name.split(), "--help"))
    assert lines
    for program, *words in lines:
        assert program == "blockhaul"
        assert parse(words).command.split()[: len(name.split())] == name.split()


def test_help_is_a_command_too_and_the_usage_is_one_line(capsys):
    text = printed(capsys, main, "help", "copy")
    assert text.startswith("usage: blockhaul copy [OPTIONS] [SNAPSHOT...] --to REPO\n")
    assert printed(capsys, main, "help") == printed(capsys, main, "--help")


def test_each_command_is_in_the_help_of_its_group(capsys):
    helps = {group: printed(capsys, main, *group.split(), "--help") for group in GROUPS}
    for name in {*GROUPS, *COMMANDS} - {""}:
        group, _, word = name.rpartition(" ")
        assert f"\n  {word} " in helps[group]


def test_the_help_of_blockhaul_cinder_ends_in_an_example_that_parses(capsys):
    [[program, *words]] = examples(printed(capsys, cinder_command.main, "--help"))
    assert program == "blockhaul-cinder"
    assert cinder_command.parser().parse_intermixed_args(words).dry_run


def test_both_programs_tell_their_version(capsys):
    assert printed(capsys, main, "--version") == f"blockhaul {__version__}\n"
    assert printed(capsys, cinder_command.main, "--version") == f"blockhaul-cinder {__version__}\n"


def test_a_flag_has_as_many_values_in_every_command():
    """Or else the command could not be told from the value of a flag before it."""
    flags = [flag for command in COMMANDS.values() for flag in command.flags]
    counts = {(name, len(flag.values)) for flag in flags for name in flag.names}
    assert len(counts) == len(dict(counts))

"""What holds for the whole surface, and what the reference says of it."""

import importlib
import json
import re
from pathlib import Path

import pytest

import blockhaul
from blockhaul.cli.flags import COMMANDS
from blockhaul.cli.main import main
from tests.compatibility import areas
from tests.compatibility.of_commands import variables

DOCS = Path(__file__).parents[2] / "docs"


def words_of(page):
    return set(re.findall(r"[\w-]+", (DOCS / page).read_text()))


def test_options_are_given_by_keyword():
    """All but one operand that may be left out, such as the snapshot of `verify`."""
    for heading, entries in areas.promised("api").items():
        assert sum(name[0] == "#" and each.optional for name, each in entries.items()) <= 1, heading


def test_type_checkers_see_the_names_that_are_loaded_on_demand():
    for part, names in blockhaul._ON_DEMAND.items():
        assert importlib.import_module(f"blockhaul.api.{part}").__all__ == names.split()


def test_the_reference_has_every_name_and_parameter():
    words = set()
    for heading, entries in areas.promised("api").items():
        if heading in ("blockhaul gives", "Repository gives") or heading.endswith(" takes"):
            words |= {re.sub(r"^#\d |\(.*", "", name) for name in entries}
    assert words - {"__enter__", "__exit__"} - words_of("api.md") == set()


def test_the_reference_has_every_command_flag_variable_and_status():
    flags = {name for command in COMMANDS.values() for flag in command.flags for name in flag.names}
    assert {*flags, *variables()} - words_of("cli.md") == set()
    statuses = areas.promised("commands")["the exit status gives"].values()
    texts = [*(f"`{name}" for name in COMMANDS), *(f"\n| {each.default} |" for each in statuses)]
    page = (DOCS / "cli.md").read_text()
    assert [text for text in texts if text not in page] == []


def test_the_reference_names_no_other_flag():
    flags = {name for entries in areas.promised("commands").values() for name in entries}
    named = re.findall(r"(?<=[` \[])--[a-z][a-z-]*[a-z](?=[` =\]])", (DOCS / "cli.md").read_text())
    assert set(named) - flags - {"--format"} == set()  # that one is rbd's


def kinds_in(value, path, record):
    """Each path of a document, with its type and the types that the record allows there."""
    for key, each in value.items():
        allowed = record[f"{path} gives"][key].types
        if "object" in allowed and isinstance(each, dict):
            yield from kinds_in(each, f"{path}.{key}", record)
        elif "list[object]" in allowed:
            for item in each:
                yield from kinds_in(item, f"{path}.{key}[]", record)
        else:
            yield f"{path}.{key}", type(each), allowed


@pytest.mark.slow
def test_real_documents_are_as_recorded(tmp_path, monkeypatch, capsys):
    patterns = {
        bool: "boolean",
        int: "integer|number",
        float: "number",
        str: "string|time|'.*",
        list: "list.*",
        dict: "map.*",
        type(None): "null",
    }
    monkeypatch.chdir(tmp_path)
    Path("disk").write_bytes(b"content")
    record = areas.promised("documents")
    for name, operands in {
        "init": "",
        "backup": "disk",
        "restore": "latest out",
        "diff": "latest latest",
        "verify": "--read-data",
        "stats --cost": "",
        "forget": "--all --keep-last 1",
        "prune": "",
        "repair": "",
    }.items():
        assert main(f"{name} {operands} -r repo --key-file key --json".split()) == 0
        document = json.loads(capsys.readouterr().out)
        assert document.keys() == record[f"{name} gives"].keys()
        for path, kind, allowed in kinds_in(document, name, record):
            assert any(re.fullmatch(patterns[kind], each) for each in allowed), path
